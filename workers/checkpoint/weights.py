"""Where the decoder's parameters come from. It takes each by name, and nothing may be missing or left over."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ...kernels.interface import Quantized, Weight
from ..core.errors import StartupError
from .files import ModelFiles
from .fp8_format import SCALE_SUFFIXES, UNUSED_SUFFIXES, Fp8Format

_FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SCALE_TYPES = (*_FLOAT_TYPES, torch.float8_e8m0fnu)
_DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are alike


class Weights(Protocol):
    checksums: list[int]  # of all that was taken: outside the routed experts, and in them

    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        """A tensor that has `shape`, or only the `part` of it along `dim`."""

    def take_matrix(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, part: range | None = None, dim: int = 0
    ) -> Weight:
        """As `take`, but FP8 comes with its scales, for a model of `dtype`. Their group may be of any size."""

    def take_ids(self, name: str, size: int) -> Tensor: ...

    def leave(self, *block_hasher: str) -> None:
        """Tensors whose names start so are not this rank's to take."""

    def check_all_taken(self, prefix: str = "") -> None: ...


def open_weights(files: ModelFiles, load_format: str, allow_pickle: bool = False) -> Weights:
    fp8 = files.fp8  # first, so that nothing is fetched for a format that is refused
    if load_format == "dummy":
        return DummyWeights()
    return StoredWeights(files.weight_files(allow_pickle), fp8, files.tensor_name)


class StoredWeights:
    def __init__(self, files: list[Path], fp8: Fp8Format | None, rename: Callable[[str], str] = str) -> None:
        self.checksums = [0, 0]
        self._fp8 = fp8
        # Older checkpoints store the frequencies, which the config implies.
        unused = ("rotary_emb.inv_freq", *(UNUSED_SUFFIXES if fp8 else ()))
        self._files: dict[str, tuple[Path, str]] = {}  # and the name that a tensor has there
        self._unpickled: dict[str, Tensor] = {}
        for file in files:
            for stored in self._unpickle(file) if file.suffix == ".bin" else _names_in(file):
                if (name := rename(stored)) in self._files:
                    raise StartupError(f"{name} is stored twice: in {self._files[name][0].name} and in {file.name}")
                if not name.endswith(unused):
                    self._files[name] = file, stored

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        return self._counted(name, self._read(name, shape, _index_of(part, dim)), _FLOAT_TYPES)

    def take_matrix(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, part: range | None = None, dim: int = 0
    ) -> Weight:
        values = self._read(name, shape, _index_of(part, dim))
        if self._fp8 is None or values.dtype != torch.float8_e4m3fn:
            return self._counted(name, values, _FLOAT_TYPES)
        self._counted(name, values, (values.dtype,))
        scale_name = next((name + suffix for suffix in SCALE_SUFFIXES if name + suffix in self), None)
        if scale_name is None:
            raise StartupError(f"{name} is stored in FP8, but the checkpoint has no {name}_scale or _scale_inv")
        stored = self._counted(scale_name, self._read(scale_name, None, ()), _SCALE_TYPES).float()
        height, width = self._fp8.block_of(scale_name, list(stored.shape), *shape)
        rows, columns = (part if part is not None and at == dim else range(size) for at, size in enumerate(shape))
        # Groups start at the slice's first column, and none may straddle two blocks.
        in_one_block = columns.start // width == (columns.stop - 1) // width
        group = len(columns) if in_one_block else math.gcd(columns.start, width)
        grid = stored.view(-(-shape[0] // height), -1)[torch.arange(rows.start, rows.stop) // height]
        return Quantized(values, grid[:, torch.arange(columns.start, columns.stop, group) // width], group, dtype)

    def take_ids(self, name: str, size: int) -> Tensor:
        return self._read(name, (size,), _index_of(None, 0)).long()

    def leave(self, *block_hasher: str) -> None:
        for name in [name for name in self._files if name.startswith(block_hasher)]:
            del self._files[name]

    def check_all_taken(self, prefix: str = "") -> None:
        if left := sorted(name for name in self._files if name.startswith(prefix)):
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise StartupError(f"config.json has no place for the checkpoint's {', '.join(left[:3])}{more}")

    def _counted(self, name: str, tensor: Tensor, types: tuple[torch.dtype, ...]) -> Tensor:
        if tensor.dtype not in types:
            why = "which is not supported" if self._fp8 else "but config.json declares no quantization"
            raise StartupError(f"{name} is stored as {tensor.dtype}, {why}")
        kind = ".experts." in name
        self.checksums[kind] = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, self.checksums[kind])
        return tensor

    def _read(self, name: str, shape: tuple[int, ...] | None, index: tuple[slice, ...]) -> Tensor:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        file, name = self._files.pop(name)
        if (tensor := self._unpickled.pop(name, None)) is not None:
            _check_shape(name, list(tensor.shape), shape)
            return tensor[index].detach().contiguous()
        # A file is mapped anew for each tensor, so that the pages already read do not stay resident.
        with safe_open(file, "pt") as tensors:
            stored = tensors.get_slice(name)
            _check_shape(name, stored.get_shape(), shape)
            return stored[index].contiguous() if index else tensors.get_tensor(name)

    def _unpickle(self, file: Path) -> list[str]:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            self._unpickled = {name: value for name, value in content.items() if isinstance(value, Tensor)}
        except Exception as error:  # torch raises many kinds
            raise StartupError(f"cannot read {file} as plain tensors ({type(error).__name__})") from None
        return list(self._unpickled)


def _names_in(file: Path) -> list[str]:
    try:
        with safe_open(file, "pt") as tensors:
            return tensors.keys()
    except (SafetensorError, OSError) as error:
        raise StartupError(f"cannot read {file}, which may be cut short: {error}") from None


def _check_shape(name: str, found: list[int], shape: tuple[int, ...] | None) -> None:
    if shape is not None and found != list(shape):
        raise StartupError(f"{name} has the shape {found}, but config.json implies {list(shape)}")


class DummyWeights:
    """Random, but the same on every start. Repeating one draw keeps a large model quick to fill."""

    def __init__(self) -> None:
        self.checksums = [0, 0]
        self._draw = (0.02 * torch.randn(_DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))).bfloat16()

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, shape: tuple[int, ...], part: range | None = None, dim: int = 0) -> Tensor:
        if "norm" in name:
            return torch.ones(shape)
        size = torch.Size(shape).numel()
        start = zlib.crc32(name.encode()) % _DUMMY_PERIOD
        whole = self._draw.repeat((start + size) // _DUMMY_PERIOD + 1)[start : start + size].view(shape)
        return whole[_index_of(part, dim)]

    def take_matrix(
        self, name: str, shape: tuple[int, int], dtype: torch.dtype, part: range | None = None, dim: int = 0
    ) -> Weight:
        return self.take(name, shape, part, dim)

    def take_ids(self, name: str, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64)

    def leave(self, *block_hasher: str) -> None:
        pass

    def check_all_taken(self, prefix: str = "") -> None:
        pass


def _index_of(part: range | None, dim: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(None) if part is None else slice(part.start, part.stop))
