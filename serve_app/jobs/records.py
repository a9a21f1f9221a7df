"""Reads the files that users bring, an object at a time: JSON lines, or one JSON array."""

import json
import math
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from ...workers.core.errors import CommandError

MAX_RECORD_LENGTH = 16 << 20  # characters
_CHUNK_LENGTH = 1 << 16
_BLANKS = re.compile(r"\s*")
_TOO_LONG = f"is longer than {MAX_RECORD_LENGTH} characters"


@dataclass(frozen=True)
class Record:
    place: str  # in its file, for messages
    fields: dict[str, Any] = field(default_factory=dict)  # as the user wrote them
    problem: str = ""  # why it has none

    @property
    def given(self) -> dict[str, Any]:
        return {name: value for name, value in self.fields.items() if not _is_absent(value)}


class RecordFile:
    """Each pass over it starts again, so that no caller has to keep what it has read."""

    def __init__(self, name: Path, location: Path) -> None:
        self._name = name
        self._location = location

    def __iter__(self) -> Iterator[Record]:
        with _reading(self._name), self._location.open(encoding="utf-8-sig") as file:
            is_array = file.read(_CHUNK_LENGTH).lstrip().startswith("[")
            file.seek(0)
            yield from _Array(file, self._name) if is_array else _lines(file, self._name)


@contextmanager
def open_records(path: Path) -> Iterator[RecordFile]:
    if path.is_file() and not path.is_relative_to("/dev"):
        yield RecordFile(path, path)
        return
    with tempfile.NamedTemporaryFile() as copy:  # a pipe can be read only once
        with _reading(path), path.open("rb") as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()
        yield RecordFile(path, Path(copy.name))


def _is_absent(value: Any) -> bool:
    """pandas writes a missing value as null or as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CommandError(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _record(place: str, value: Any) -> Record:
    return Record(place, value) if isinstance(value, dict) else Record(place, problem="must be a JSON object")


def _not_json(error: ValueError | RecursionError) -> str:
    return f"is not valid JSON: {getattr(error, 'msg', 'it is nested too deeply, or a number is too long')}"


def _lines(file: TextIO, name: Path) -> Iterator[Record]:
    read_line = partial(file.readline, MAX_RECORD_LENGTH + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        place = f"{name}, line {number}"
        if len(line) > MAX_RECORD_LENGTH:
            yield Record(place, problem=_TOO_LONG)
            while line and not line.endswith("\n"):
                line = read_line()
        elif text := line.removeprefix("\ufeff").strip():  # files that were joined each bring their mark
            try:
                yield _record(place, json.loads(text))
            except (ValueError, RecursionError) as error:
                yield Record(place, problem=f"{_not_json(error)}. Each line must be one whole object")


class _Array:
    """After a mistake in an array nothing says where the next item begins, so it ends the reading."""

    def __init__(self, file: TextIO, name: Path) -> None:
        self._file = file
        self._name = name
        self._decoder = json.JSONDecoder()
        self._text = ""
        self._position = 0

    def __iter__(self) -> Iterator[Record]:
        self._take("[")
        for number in count(1):
            if self._take("]"):
                break
            place = f"{self._name}, item {number}"
            yield _record(place, self._value(place))
            if not self._take(",") and self._peek() != "]":
                raise CommandError(f"{place} is followed by neither a comma nor `]`; the file may be cut off")
        if self._peek():
            raise CommandError(f"{self._name} goes on after its array. It must be one array, or an object on each line")

    def _value(self, place: str) -> Any:
        self._peek()
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._text, self._position)
                return value
            except (ValueError, RecursionError) as error:
                if len(self._text) - self._position > MAX_RECORD_LENGTH:
                    raise CommandError(f"{place} {_TOO_LONG}, or {_not_json(error)}") from None
                if not self._read_more():
                    raise CommandError(f"{place} {_not_json(error)}") from None

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._position += found
        return found

    def _peek(self) -> str:
        """The next character that is not blank, or nothing at the end of the file."""
        while blanks := _BLANKS.match(self._text, self._position):
            self._position = blanks.end()
            if self._position < len(self._text) or not self._read_more():
                break
        return self._text[self._position : self._position + 1]

    def _read_more(self) -> bool:
        rest = self._text[self._position :]
        more = self._file.read(max(_CHUNK_LENGTH, len(rest)))  # doubling, so that a long item is parsed few times
        self._text = rest + more
        self._position = 0
        return bool(more)
