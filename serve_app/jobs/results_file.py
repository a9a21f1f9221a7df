"""The output of `outrider generate`. Each line repeats its input, so the file alone says where to resume."""

import contextlib
import fcntl
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from ...workers.core.errors import CommandError
from .backlog import Answer, Line
from .origin_file import OriginFile, answer_digest

_ADDED = ("outputs", "hidden_state", "logits", "prompt_logprobs", "loss")


def result_line(line: Line, answer: Answer) -> str:
    return json.dumps(_own_fields(line.record) | line.record | answer.fields)


class ResultsFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._digests: list[str] = []  # of the answers of earlier runs
        self._torn_at: int | None = None  # where what is to be written anew begins
        self.failures: list[str] = []  # among those answers
        self.origin: OriginFile | None = None  # a pipe has none

    @property
    def kept(self) -> int:
        """Lines that an earlier run answered."""
        return len(self._digests)

    def append(self, text: str) -> None:
        if self.origin:
            self.origin.cover(text)
        try:
            self.drop_torn_end()
            self._file.write(text.encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise CommandError(f"cannot write {self._path}: {error.strerror}; --resume goes on from there") from None

    def resume(self, lines: Sequence[Line]) -> None:
        """Raises unless all that the file holds belongs to these lines. It changes nothing."""
        length = 0
        with self._path.open("rb") as earlier:
            for text in earlier:
                if text.strip(b"\0 \r\n"):  # a crash of the machine can leave zeros at the end
                    if self.kept == len(lines):
                        raise self._mismatch(f"it holds more than the input's {len(lines)} line(s)")
                    if text.endswith(b"\n"):
                        self._keep(text, lines[self.kept])
                    else:
                        self._check_torn(text.rstrip(b"\0"), lines[self.kept])
                length += len(text) if text.endswith(b"\n") else 0
        self._torn_at = length

    def drop_torn_end(self) -> None:
        """As late as can be, so that a run which is refused leaves the file as it was."""
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
            self._torn_at = None

    def read_origin(self, model: str) -> None:
        self.origin = OriginFile(self._path, model, self._digests)

    def _keep(self, text: bytes, line: Line) -> None:
        try:
            result = json.loads(text)
            reasons = {output["finish_reason"] for output in result["outputs"]}
            digest = answer_digest(result)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._mismatch(f"its result {self.kept + 1} is not one of `outrider generate`") from None
        if json.dumps(_own_fields(result), sort_keys=True) != json.dumps(_own_fields(line.record), sort_keys=True):
            raise self._mismatch(f"{line.place} has changed since it was answered")
        self.failures += [f"{line.place}: {reason}" for reason in sorted(reasons & {"error", "timeout"})][:1]
        self._digests.append(digest)

    def _check_torn(self, text: bytes, line: Line) -> None:
        start = json.dumps(_own_fields(line.record)).removesuffix("}").encode() + b", "
        if not (start.startswith(text) or text.startswith(start)):
            raise self._mismatch(f"its last line is not the start of an answer to {line.place}")

    def _mismatch(self, why: str) -> CommandError:
        return CommandError(f"cannot resume {self._path}: {why}. Restore the input, or pick another --output")


@contextlib.contextmanager
def open_results(path: Path, lines: Sequence[Line], resume: bool, model: str) -> Iterator[ResultsFile]:
    with contextlib.ExitStack() as cleanup:
        try:
            file = path.open("ab")
            cleanup.callback(_close, file)
            results = ResultsFile(path, file)
            if path.is_file():
                _lock(file, path)
                if resume:
                    results.resume(lines)
                elif path.stat().st_size:
                    raise CommandError(f"{path} exists; go on with --resume, remove it, or pick another --output")
                if path.resolve().is_file():  # /dev/stdout may lead to a file that has no name
                    results.read_origin(model)
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error.strerror}") from None
        yield results
        results.drop_torn_end()


def _lock(file: BinaryIO, path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise CommandError(f"another `outrider generate` is still writing {path}") from None
    except OSError:
        pass  # some network file systems have no locks


def _close(file: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # it would only repeat the failure of the last write
        file.close()


def _own_fields(record: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in _ADDED}
