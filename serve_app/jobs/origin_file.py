"""`OUTPUT.origin.json`: what made the answers of `outrider generate`, so that no other model adds to them.

It is on the disk before the first answer that it speaks for, and it holds that answer's digest. So a kill leaves no
answer without it, and it is never believed of another file that has taken the output's name.
"""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from ...workers.core.errors import CommandError
from ..console.terminal import say
from .result_lines import answer_digest

FORMAT_VERSION = 1
_MAX_FILE_BYTES = 16 << 20


class _Versioned(msgspec.Struct):
    version: int


class _Record(_Versioned):
    model: str  # as it was spelt, for people
    first_result: int  # from 1; those before it were there with no record
    first_digest: str
    settings: dict[str, Any]
    weights: dict[str, Any]


class OriginFile:
    def __init__(self, output: Path, model: str, kept: int, digest_at: Callable[[int], str]) -> None:
        """The output holds `kept` results, and `digest_at` gives the `answer_digest` of each, from 1."""
        self._output = output
        self._path = Path(f"{output.resolve()}.origin.json")
        self._model = model
        self._next_result = kept + 1
        self._settings: dict[str, Any] = {}
        self._weights: dict[str, Any] = {}
        self._record = self._record_of(kept, digest_at) if kept else None
        if kept and self._record is None:
            say(f"notice: {self._path} does not say what made the answers so far; taking it to be this command")

    def require_settings(self, settings: dict[str, Any]) -> None:
        self._settings = json.loads(json.dumps(settings))  # as they will be read back
        if self._record:
            self._require_same(self._record, self._record.settings, self._settings)

    def require_weights(self, weights: dict[str, Any]) -> None:
        """Each replica reports its own."""
        if self._record:
            self._require_same(self._record, self._record.weights, weights)
        elif self._weights and weights != self._weights:
            raise CommandError(f"the replicas differ in their weights; give every node the same {self._model}")
        self._weights = weights

    def cover(self, result_line: str) -> None:
        """Call before a result is written."""
        if self._record:
            return
        self._record = _Record(
            version=FORMAT_VERSION,
            model=self._model,
            first_result=self._next_result,
            first_digest=answer_digest(json.loads(result_line)),
            settings=self._settings,
            weights=self._weights,
        )
        try:
            self._write(self._record)
        except OSError as error:  # the output itself may well be writable
            say(f"notice: cannot write {self._path}: {error.strerror}; --resume will not know the model or the flags")

    def _record_of(self, kept: int, digest_at: Callable[[int], str]) -> _Record | None:
        record = self._read()
        if record is None or record.first_result > kept:  # its first answer never reached the file
            return None
        if record.first_result < 1 or digest_at(record.first_result) != record.first_digest:
            raise self._unusable("was written for other answers")
        return record

    def _read(self) -> _Record | None:
        if not os.path.exists(self._path):  # `Path.exists` fails on a name that is too long
            return None
        try:
            with self._path.open("rb") as file:
                content = json.loads(file.read(_MAX_FILE_BYTES))
            version = msgspec.convert(content, _Versioned).version
            if version != FORMAT_VERSION:
                raise self._unusable(f"has version {version}, and this release reads version {FORMAT_VERSION}")
            return msgspec.convert(content, _Record)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
            raise self._unusable(f"cannot be read: {error}") from None

    def _write(self, record: _Record) -> None:
        partial = self._path.with_suffix(".partial")
        with partial.open("w", encoding="utf-8") as file:
            json.dump(msgspec.structs.asdict(record), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self._path)

    def _require_same(self, record: _Record, then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
        changes = [_change(name, then.get(name), now.get(name)) for name in {**then, **now}]
        if differences := ", ".join(filter(None, changes)):
            raise CommandError(
                f"cannot resume {self._output}: this run differs in {differences} from the run of {record.model} "
                "that answered it. Give the same model and flags, or pick another --output"
            )

    def _unusable(self, why: str) -> CommandError:
        advice = "Restore the output's own, or remove it to go on unchecked"
        return CommandError(f"cannot resume {self._output}: {self._path} {why}. {advice}")


def _change(name: str, then: Any, now: Any) -> str | None:
    if then == now:
        return None
    if any(str(value).startswith("sha256:") for value in (then, now)):  # a digest tells a person nothing
        return name
    return f"{name} (was {_shown(then)}, is {_shown(now)})"


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value)[:200]
