"""Where the decoder's parameters come from. It takes each by name, and nothing may be missing or left over."""

import zlib
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..errors import StartupError

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are alike


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shape: int) -> Tensor: ...

    def check_all_taken(self) -> None: ...


class StoredWeights:
    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
            except (SafetensorError, OSError) as error:
                raise StartupError(f"cannot read {file}, which may be cut short: {error}") from None
            for name in names:
                if name in self._files:
                    raise StartupError(f"{name} is stored twice: in {self._files[name].name} and in {file.name}")
                if not name.endswith("rotary_emb.inv_freq"):  # older checkpoints store what the config implies
                    self._files[name] = file

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        # A file is mapped anew for each tensor, so that the pages already read do not stay resident.
        with safe_open(self._files.pop(name), "pt") as tensors:
            tensor = tensors.get_tensor(name)
        if tensor.dtype not in _FLOAT_TYPES:
            raise StartupError(f"{name} is stored as {tensor.dtype}; quantized checkpoints are not supported")
        if tensor.shape != shape:
            raise StartupError(f"{name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        return tensor

    def check_all_taken(self) -> None:
        if left := sorted(self._files):
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise StartupError(f"config.json has no place for the checkpoint's {', '.join(left[:3])}{more}")


class DummyWeights:
    """Random, but the same on every start. Repeating one draw keeps a large model quick to fill."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._draw = (0.02 * torch.randn(_DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))).to(dtype)

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)
        size, start = torch.Size(shape).numel(), zlib.crc32(name.encode()) % _DUMMY_PERIOD
        return self._draw.repeat((start + size) // _DUMMY_PERIOD + 1)[start : start + size].view(shape)

    def check_all_taken(self) -> None:
        pass
