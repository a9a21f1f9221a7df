"""What a GGUF model's header holds: its keys, and where its tensors lie."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ...core.errors import StartupError

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTIZED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
MAX_EXPERTS = 4096
_MAX_SIZE = 1 << 24
_REQUIRED: Any = object()


class HeadTiling(NamedTuple):
    """Qwen3.5's converter puts every key head's first value head first, then every second one, and so on."""

    dim: int
    first: int  # of the rows or columns that belong to value heads, which run to the end
    key_heads: int
    group: int
    size: int  # of a value head there

    def order(self) -> np.ndarray:
        """Where the file has each row or column."""
        tiled = np.arange(self.group * self.key_heads * self.size).reshape(self.group, self.key_heads, self.size)
        return np.concatenate([np.arange(self.first), self.first + tiled.swapaxes(0, 1).flatten()])


class TensorEntry(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    part: int  # the index of its file
    start: int
    size: int  # in bytes
    interleaved_head: int = 0  # the size of a head, if the rows of its two halves alternate in the file
    tiling: HeadTiling | None = None
    is_negated_exp: bool = False  # the file has -exp(x) for x

    @staticmethod
    def from_json(fields: list[Any]) -> "TensorEntry":
        entry = TensorEntry(*fields)
        return entry._replace(shape=tuple(entry.shape), tiling=entry.tiling and HeadTiling(*entry.tiling))

    def rows(self, first: int, count: int) -> "TensorEntry":
        """Along the first dimension."""
        row_size = self.size // self.shape[0]
        return self._replace(shape=(count, *self.shape[1:]), start=self.start + first * row_size, size=count * row_size)

    def unstacked(self) -> list["TensorEntry"]:
        return [self.rows(index, 1)._replace(shape=self.shape[1:]) for index in range(self.shape[0])]


@dataclass(frozen=True)
class HeaderKeys:
    """The keys that start with `prefix`. Each is checked for its kind, and is required unless it has a default."""

    values: dict[str, Any]
    prefix: str = ""

    def under(self, name: str) -> "HeaderKeys":
        return HeaderKeys(self.values, f"{self.prefix}{name}.")

    def as_dict(self) -> dict[str, Any]:
        """By their names after the prefix."""
        prefix = self.prefix
        return {key.removeprefix(prefix): value for key, value in self.values.items() if key.startswith(prefix)}

    def integer(self, name: str, default: Any = _REQUIRED, lowest: int = 1, highest: int = _MAX_SIZE) -> Any:
        value = self._value(name, default, (int,), "a whole number")
        if value != default and not lowest <= value <= highest:
            raise StartupError(f"{self.prefix}{name} is {value}, and must be from {lowest} to {highest}")
        return value

    def by_layer(self, name: str) -> list[int]:
        """Of a size that is given once for all layers, or as a list."""
        if isinstance(self.values.get(self.prefix + name), list):
            return self.array(name, int) or [0]
        return [self.integer(name)]

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self._value(name, default, (int, float), "a number")
        if value != default and not 0 <= value < math.inf:
            raise StartupError(f"{self.prefix}{name} is {value}, and must be finite and not negative")
        return value

    def norm_eps(self) -> float:
        """Nemotron's files have it under a LayerNorm's name."""
        return self.number("attention.layer_norm_epsilon", 0) or self.number("attention.layer_norm_rms_epsilon")

    def flag(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._value(name, default, (bool,), "true or false")

    def text(self, name: str, default: Any = _REQUIRED) -> Any:
        return self._value(name, default, (str,), "a string")

    def array(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        values = self._value(name, default, (list,), "an array")
        if values and type(values[0]) is not kind:  # the format gives all of them one type
            raise StartupError(f"{self.prefix}{name} must be an array of {kind.__name__}")
        return values

    def _value(self, name: str, default: Any, kinds: tuple[type, ...], kind_name: str) -> Any:
        key = self.prefix + name
        if key not in self.values and default is _REQUIRED:
            raise StartupError(f"the key {key} is missing")
        if key in self.values and type(self.values[key]) not in kinds:
            raise StartupError(f"{key} must be {kind_name}, not {self.values[key]!r:.60}")
        return self.values.get(key, default)


@dataclass(frozen=True)
class GGUFHeader:
    keys: HeaderKeys
    tensors: dict[str, TensorEntry]  # of all parts, by the file's names
