"""Parses the headers of a model's parts with the `gguf` package, and refuses files that cannot be loaded."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ...core.errors import StartupError
from .header import FLOAT_DTYPES, QUANTIZED_TYPES, GGUFHeader, HeaderKeys, TensorEntry

# Several times what the largest real models have.
_MAX_HEADER_BYTES = 128 << 20
_MAX_KEYS = 1 << 12
_MAX_TENSORS = 1 << 16
_MAX_ARRAY_ITEMS = 1 << 22  # in all of a file's arrays
_MAX_DIMENSIONS = 4

_TYPE_NAMES = {kind.value: kind.name for kind in gguf.GGMLQuantizationType}
_SUPPORTED_TYPES = (*FLOAT_DTYPES, *QUANTIZED_TYPES)


def read_header(parts: list[Path]) -> GGUFHeader:
    """The first part has the model's keys."""
    headers = [_read_part(path, index, len(parts)) for index, path in enumerate(parts)]
    tensors: dict[str, TensorEntry] = {}
    for path, header in zip(parts, headers, strict=True):
        if repeated := tensors.keys() & header.tensors.keys():
            raise StartupError(f"cannot load {path}: an earlier part has {min(repeated)} too")
        tensors |= header.tensors
    keys = headers[0].keys
    if (expected := keys.values.get("split.tensors.count", len(tensors))) != len(tensors):
        raise StartupError(f"cannot load {parts[0]}: its parts have {len(tensors)} tensors, and should have {expected}")
    return GGUFHeader(keys, tensors)


def _read_part(path: Path, index: int, num_parts: int) -> GGUFHeader:
    try:
        _check_preamble(path)
        reader = _CheckingReader(path, index)
        keys = HeaderKeys({name: _contents(field) for name, field in reader.fields.items()})
        _check_place(keys, index, num_parts)
        if keys.under("prism.hadamard").as_dict():
            raise StartupError("its weights are rotated (prism.hadamard), which is not supported")
    except StartupError as error:
        raise StartupError(f"cannot load {path}: {error}") from None
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError) as error:
        raise StartupError(f"cannot load {path}: its header is damaged: {error}") from None
    return GGUFHeader(keys, reader.entries)


def _check_preamble(path: Path) -> None:
    with path.open("rb") as stream:
        magic = stream.read(4)
        version = stream.read(4)
    if magic != b"GGUF":
        raise StartupError("it is not a GGUF file. A model of safetensors is named by its folder")
    if 0 < int.from_bytes(version, "big") < 1 << 16 and len(version) == 4:
        raise StartupError("it is big-endian, which is not supported")


def _check_place(keys: HeaderKeys, index: int, num_parts: int) -> None:
    number = keys.integer("split.no", 0, lowest=0) + 1
    count = keys.integer("split.count", 1, lowest=0) or 1  # merging parts leaves 0
    if (number, count) != (index + 1, num_parts):
        raise StartupError(f"it is part {number} of {count}, so its name must end in -{number:05}-of-{count:05}.gguf")


def _contents(field: gguf.ReaderField) -> Any:
    if field.types == [gguf.GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.7 as it was written, and not 0.699999988
    return field.contents()


class _CheckingReader(gguf.GGUFReader):
    """The package's reader believes every count and length, and would walk on past the file's end."""

    def __init__(self, path: Path, part: int) -> None:
        self.entries: dict[str, TensorEntry] = {}
        self._part = part
        self._file_size = path.stat().st_size
        self._array_items = 0
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        end = int(offset) + int(count) * np.dtype(dtype).itemsize
        if end > min(self._file_size, _MAX_HEADER_BYTES):
            limit = "the file's end" if end > self._file_size else f"{_MAX_HEADER_BYTES >> 20} MiB"
            raise StartupError(f"its header runs past {limit}; it is cut off or damaged, so download it again")
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        _check_count(count, _MAX_KEYS, "keys")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        raw_type = int(raw_type)  # a NumPy integer is slow to compare, and this runs for every token
        if raw_type == gguf.GGUFValueType.ARRAY:
            if self._get(orig_offs, np.uint32).item() == gguf.GGUFValueType.ARRAY:
                raise StartupError("its header has an array of arrays, which is not supported")
            self._array_items += self._get(orig_offs + 4, np.uint64).item()
            _check_count(self._array_items, _MAX_ARRAY_ITEMS, "items of arrays")
        return super()._get_field_parts(orig_offs, raw_type)

    def _build_tensor_info(self, offs: int, count: int) -> Any:
        _check_count(count, _MAX_TENSORS, "tensors")
        return super()._build_tensor_info(offs, count)

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        """Notes where each lies, and maps none."""
        for field in fields:
            if field.name in self.entries:
                raise StartupError(f"{field.name} is stored twice")
            self.entries[field.name] = self._entry(field, int(start_offs))

    def _entry(self, field: gguf.ReaderField, data_start: int) -> TensorEntry:
        *_, dimensions, type_id, offset = field.parts
        name = f"{field.name:.100}"
        type_name = _TYPE_NAMES.get(type_id.item(), f"number {type_id.item()}")
        if type_name not in _SUPPORTED_TYPES:
            known = ", ".join(_SUPPORTED_TYPES)
            raise StartupError(f"{name} has the type {type_name}, which is not supported; these are: {known}")
        _check_count(len(dimensions), _MAX_DIMENSIONS, f"dimensions for {name}")
        shape = tuple(reversed(dimensions.tolist()))
        block_length, block_size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]]
        if not shape or 0 in shape or shape[-1] % block_length:
            raise StartupError(f"{name} has the shape {list(shape)}, which no {type_name} tensor can have")
        start = data_start + offset.item()
        size = math.prod(shape) // block_length * block_size
        if start + size > self._file_size:
            where = f"{name} ends at byte {start + size:,}, and the file at {self._file_size:,}"
            raise StartupError(f"it is cut off: {where}; download it again")
        return TensorEntry(type_name, shape, self._part, start, size)


def _check_count(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise StartupError(f"its header is damaged: it claims {count:,} {things}, and the limit is {limit:,}")
