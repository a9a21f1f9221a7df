"""What a GGUF model's header holds: its keys, and where its tensors lie."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import StartupError

FLOAT_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
QUANTIZED_TYPES = (
    *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
_MAX_SIZE = 1 << 24
_REQUIRED: Any = object()


class TensorEntry(NamedTuple):
    type: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    part: int  # the index of its file
    start: int
    size: int  # in bytes
    interleaved_head: int = 0  # the size of a head, if the rows of its two halves alternate in the file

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

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self._value(name, default, (int, float), "a number")
        if value != default and not 0 <= value < math.inf:
            raise StartupError(f"{self.prefix}{name} is {value}, and must be finite and not negative")
        return value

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
