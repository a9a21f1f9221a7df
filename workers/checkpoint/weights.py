"""Where a model's parameters come from. It takes each by name, and nothing may be missing or left over."""

import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..core.errors import StartupError
from .stacked_experts import ExpertView, is_stack, unstack

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_DUMMY_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix are alike


class Weights(Protocol):
    checksums: list[int]  # of all that was taken: outside the routed experts, and in them
    quant_config: Any  # the `QuantConfig` that they are stored in, or None

    def __contains__(self, name: str) -> bool: ...

    def has_module(self, name: str) -> bool:
        """Whether any tensor's name starts with `name` and a dot."""

    def are_copies(self, first: str, second: str) -> bool:
        """Whether both modules are stored, with equal tensors. It takes neither."""

    def shape_of(self, name: str) -> tuple[int, ...]:
        """Of a tensor that must be stored. It is not taken."""

    def take(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        part: range | None = None,
        dim: int = 0,
        dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES,
    ) -> Tensor:
        """A tensor that has `shape` (None: any) and one of `dtypes`, or only the `part` of it along `dim`."""

    def take_ids(self, name: str, size: int) -> Tensor: ...

    def leave(self, *prefixes: str) -> None:
        """Tensors whose names start so are not this rank's to take."""

    def check_all_taken(self, prefix: str = "") -> None: ...


class StoredWeights:
    def __init__(
        self, files: list[Path], quant_config: Any, rename: Callable[[str], str] = str, alternating: bool = False
    ) -> None:
        """`alternating` is for stacked experts, as in `unstack`."""
        self.checksums = [0, 0]
        self.quant_config = quant_config
        # Older checkpoints store the frequencies, which the config implies.
        unused = ("rotary_emb.inv_freq", *(quant_config.unused_suffixes if quant_config else ()))
        self._files: dict[str, tuple[Path, str]] = {}  # and the name that a tensor has there
        self._unpickled: dict[str, Tensor] = {}
        for file in files:
            for stored in self._unpickle(file) if file.suffix == ".bin" else _names_in(file):
                if (name := rename(stored)) in self._files:
                    raise StartupError(f"{name} is stored twice: in {self._files[name][0].name} and in {file.name}")
                if not name.endswith(unused):
                    self._files[name] = file, stored
        self._views: dict[str, ExpertView] = {}  # of the tensors that are part of a stack
        self._unstack_experts(alternating)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def has_module(self, name: str) -> bool:
        return bool(self._suffixes_of(name))

    def are_copies(self, first: str, second: str) -> bool:
        suffixes = self._suffixes_of(first)
        if not suffixes or suffixes != self._suffixes_of(second):
            return False
        return all(_are_equal(self._read(first + suffix), self._read(second + suffix)) for suffix in suffixes)

    def shape_of(self, name: str) -> tuple[int, ...]:
        file, stored_name = self._find(name)
        if view := self._views.get(name):
            return view.shape
        if (tensor := self._unpickled.get(stored_name)) is not None:
            return tuple(tensor.shape)
        with safe_open(file, "pt") as tensors:
            return tuple(tensors.get_slice(stored_name).get_shape())

    def take(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        part: range | None = None,
        dim: int = 0,
        dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES,
    ) -> Tensor:
        tensor = self._read(name, shape, part, dim)
        self._forget(name)
        if tensor.dtype not in dtypes:
            why = "which is not supported" if self.quant_config else "but config.json declares no quantization"
            raise StartupError(f"{name} is stored as {tensor.dtype}, {why}")
        kind = ".experts." in name
        self.checksums[kind] = zlib.crc32(_bytes_of(tensor).numpy().data, self.checksums[kind])
        return tensor

    def take_ids(self, name: str, size: int) -> Tensor:
        ids = self._read(name, (size,)).long()
        self._forget(name)
        return ids

    def leave(self, *prefixes: str) -> None:
        for name in [name for name in self._files if name.startswith(prefixes)]:
            self._forget(name)

    def check_all_taken(self, prefix: str = "") -> None:
        if left := sorted(name for name in self._files if name.startswith(prefix)):
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise StartupError(f"config.json has no place for the checkpoint's {', '.join(left[:3])}{more}")

    def _unstack_experts(self, alternating: bool) -> None:
        stacks = [name for name in self._files if is_stack(name)]
        for name, stack, view in unstack(stacks, self.shape_of, alternating):
            if name in self._files:
                raise StartupError(f"{name} is stored twice: alone, and in {stack}")
            self._files[name] = self._files[stack]
            self._views[name] = view
        for stack in stacks:
            del self._files[stack]

    def _suffixes_of(self, module: str) -> set[str]:
        return {name.removeprefix(module) for name in self._files if name.startswith(f"{module}.")}

    def _find(self, name: str) -> tuple[Path, str]:
        if name not in self._files:
            raise StartupError(f"the checkpoint has no tensor {name}")
        return self._files[name]

    def _read(self, name: str, shape: tuple[int, ...] | None = None, part: range | None = None, dim: int = 0) -> Tensor:
        file, stored_name = self._find(name)
        index = _index_of(part, dim) if shape else ()  # a scale may have no dimension to index
        if view := self._views.get(name):
            _check_shape(name, list(view.shape), shape)
            if stored_name in self._unpickled:
                return view.read(self._unpickled[stored_name])[index].detach().contiguous()
            with safe_open(file, "pt") as tensors:
                return view.read(tensors.get_slice(stored_name))[index].contiguous()
        if (tensor := self._unpickled.get(stored_name)) is not None:
            _check_shape(stored_name, list(tensor.shape), shape)
            return tensor[index].detach().contiguous()
        # A file is mapped anew for each tensor, so that the pages already read do not stay resident.
        with safe_open(file, "pt") as tensors:
            stored = tensors.get_slice(stored_name)
            _check_shape(stored_name, stored.get_shape(), shape)
            return stored[index].contiguous() if index else tensors.get_tensor(stored_name)

    def _forget(self, name: str) -> None:
        _, stored_name = self._files.pop(name)
        if self._views.pop(name, None) is None:
            self._unpickled.pop(stored_name, None)

    def _unpickle(self, file: Path) -> list[str]:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
            self._unpickled = {name: value for name, value in content.items() if isinstance(value, Tensor)}
        except Exception as error:  # torch raises many kinds
            raise StartupError(f"cannot read {file} as plain tensors ({type(error).__name__})") from None
        return list(self._unpickled)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.flatten().view(torch.uint8)


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.dtype in FLOAT_TYPES and second.dtype in FLOAT_TYPES:
        return torch.equal(first, second)
    return first.dtype == second.dtype and torch.equal(_bytes_of(first), _bytes_of(second))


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
        self.quant_config = None
        self._draw = (0.02 * torch.randn(_DUMMY_PERIOD, generator=torch.Generator().manual_seed(0))).bfloat16()

    def __contains__(self, name: str) -> bool:
        return False

    def has_module(self, name: str) -> bool:
        return False

    def are_copies(self, first: str, second: str) -> bool:
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        raise StartupError(f"the checkpoint has no tensor {name}")

    def take(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        part: range | None = None,
        dim: int = 0,
        dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES,
    ) -> Tensor:
        assert shape is not None, "only a quantized checkpoint has tensors of unknown shape"
        if "norm" in name:
            return torch.ones(shape)
        size = torch.Size(shape).numel()
        start = zlib.crc32(name.encode()) % _DUMMY_PERIOD
        whole = self._draw.repeat((start + size) // _DUMMY_PERIOD + 1)[start : start + size].view(shape)
        return whole[_index_of(part, dim)]

    def take_ids(self, name: str, size: int) -> Tensor:
        return torch.zeros(size, dtype=torch.int64)

    def leave(self, *prefixes: str) -> None:
        pass

    def check_all_taken(self, prefix: str = "") -> None:
        pass


def _index_of(part: range | None, dim: int) -> tuple[slice, ...]:
    return (*[slice(None)] * dim, slice(None) if part is None else slice(part.start, part.stop))
