"""A GGUF model's tensors as `Weights`. Each is read when it is taken, so no copy of the file stays in memory."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....kernels.block_quantized import BlockQuantized
from ...core.errors import StartupError
from ..weights import FLOAT_TYPES
from .blocks import BLOCK_TYPES, Bytes, decode
from .header import FLOAT_DTYPES, TensorEntry


class GGUFWeights:
    def __init__(self, parts: list[Path], tensors: dict[str, TensorEntry], quant_config: Any) -> None:
        self.checksums = [0, 0]
        self.quant_config = quant_config
        self._parts = parts
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def has_module(self, name: str) -> bool:
        return any(stored.startswith(f"{name}.") for stored in self._tensors)

    def are_copies(self, first: str, second: str) -> bool:
        """A tied model's file has no head, so there is nothing to compare."""
        return False

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._find(name).shape

    def take(
        self,
        name: str,
        shape: tuple[int, ...] | None,
        part: range | None = None,
        dim: int = 0,
        dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES,
    ) -> Tensor:
        entry = self._pop(name, shape)
        if entry.type not in FLOAT_DTYPES or getattr(torch, FLOAT_DTYPES[entry.type]) not in dtypes:
            raise StartupError(f"{name} is stored as {entry.type}, which is not supported for such a tensor")
        whole = _floats(entry, self._read_rows(name, entry, range(entry.shape[0]))).view(entry.shape)
        if entry.is_negated_exp:
            whole = (-whole.float()).log()
        return whole if part is None else whole.narrow(dim, part.start, len(part)).contiguous()

    def take_matrix(
        self, name: str, shape: tuple[int, int], rows: range, columns: range, dtype: torch.dtype
    ) -> Tensor | BlockQuantized:
        """With nothing rounded. `dtype` is the model's."""
        entry = self._pop(name, shape)
        data = self._read_rows(name, entry, rows)
        if entry.tiling and entry.tiling.dim == 1:
            order = torch.from_numpy(entry.tiling.order()[columns.start : columns.stop])
            if entry.type in FLOAT_DTYPES:
                return _floats(entry, data)[:, order]
            return decode(entry.type, data, dtype).take_columns(order, entry.tiling.size)
        if entry.type in FLOAT_DTYPES:
            return _floats(entry, data)[:, columns.start : columns.stop].contiguous()
        if len(columns) == shape[1]:
            return decode(entry.type, data, dtype)
        length, layout, _ = BLOCK_TYPES[entry.type]
        first_block = columns.start // length
        end_block = -(-columns.stop // length)
        touched = decode(entry.type, data[:, first_block * layout.itemsize : end_block * layout.itemsize], dtype)
        return touched.columns(columns.start - first_block * length, columns.stop - first_block * length)

    def take_ids(self, name: str, size: int) -> Tensor:
        return self.take(name, (size,)).long()

    def leave(self, *prefixes: str) -> None:
        self._tensors = {name: entry for name, entry in self._tensors.items() if not name.startswith(prefixes)}

    def check_all_taken(self, prefix: str = "") -> None:
        if left := sorted(name for name in self._tensors if name.startswith(prefix)):
            more = f" and {len(left) - 3} more" if len(left) > 3 else ""
            raise StartupError(f"the keys of {self._parts[0].name} leave no place for its {', '.join(left[:3])}{more}")

    def _find(self, name: str) -> TensorEntry:
        if name not in self._tensors:
            raise StartupError(f"{self._parts[0].name} has no tensor for {name}")
        return self._tensors[name]

    def _pop(self, name: str, shape: tuple[int, ...] | None) -> TensorEntry:
        entry = self._find(name)
        del self._tensors[name]
        if shape is not None and entry.shape != tuple(shape):
            implied = f"the keys of {self._parts[0].name} imply {list(shape)}"
            raise StartupError(f"{name} has the shape {list(entry.shape)}, but {implied}")
        return entry

    def _read_rows(self, name: str, entry: TensorEntry, rows: range) -> Bytes:
        """In the order that transformers has them. `rows` holds whole heads."""
        if entry.tiling and entry.tiling.dim == 0:
            as_stored = self._read_rows(name, entry._replace(tiling=None), range(entry.shape[0]))
            return as_stored[entry.tiling.order()[rows.start : rows.stop]]
        wanted = entry.rows(rows.start, len(rows))
        path = self._parts[entry.part]
        try:
            data = np.fromfile(path, np.uint8, count=wanted.size, offset=wanted.start)
        except OSError as error:
            raise StartupError(f"cannot read {path}: {error.strerror}") from None
        if len(data) < wanted.size:
            raise StartupError(f"{path} was cut off while it was being loaded")
        kind = ".experts." in name
        self.checksums[kind] = zlib.crc32(data.data, zlib.crc32(entry.type.encode(), self.checksums[kind]))
        row_size = entry.size // entry.shape[0]
        if entry.interleaved_head:
            data = data.reshape(-1, entry.interleaved_head // 2, 2, row_size).swapaxes(1, 2)
        return data.reshape(len(rows), row_size)


def _floats(entry: TensorEntry, rows: Bytes) -> Tensor:
    return torch.from_numpy(rows).view(getattr(torch, FLOAT_DTYPES[entry.type]))
