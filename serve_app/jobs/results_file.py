"""The output of `outrider generate`, and how a run goes on where it ends."""

import contextlib
import fcntl
import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from ...workers.core.errors import CommandError
from .origin_file import OriginFile
from .records import Record
from .result_lines import answer_digest, answers, failure_of, may_begin_answer
from .tally import Tally


class ResultsFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path = path
        self._file = file
        self._torn_at: int | None = None  # where what is to be written anew begins
        self.kept = Tally()  # of the lines that earlier runs answered
        self.origin: OriginFile | None = None  # a pipe has none

    def append(self, text: str) -> None:
        if self.origin:
            self.origin.cover(text)
        try:
            self.drop_torn_end()
            self._file.write(text.encode() + b"\n")
            self._file.flush()
        except OSError as error:
            raise CommandError(f"cannot write {self._path}: {error.strerror}; --resume goes on from there") from None

    def resume(self, records: Iterator[Record]) -> None:
        """Raises unless all that the file holds belongs to these records. It changes nothing."""
        length = 0
        with self._path.open("rb") as earlier:
            for text in earlier:
                is_whole = text.endswith(b"\n")
                if not _is_blank(text):
                    record = next(records, None)
                    if record is None:
                        raise self._mismatch(f"it holds more than the input's {self.kept.num_lines} line(s)")
                    if is_whole:
                        self._keep(text, record)
                    elif not may_begin_answer(text.rstrip(b"\0"), record):
                        raise self._mismatch(f"its last line is not the start of an answer to {record.place}")
                length += len(text) if is_whole else 0
        self._torn_at = length

    def drop_torn_end(self) -> None:
        """As late as can be, so that a run which is refused leaves the file as it was."""
        if self._torn_at is not None:
            self._file.truncate(self._torn_at)
            self._torn_at = None

    def read_origin(self, model: str) -> None:
        self.origin = OriginFile(self._path, model, self.kept.num_lines, self._digest_at)

    def _keep(self, text: bytes, record: Record) -> None:
        try:
            result = json.loads(text)
            failure = failure_of(result, record)
            answer_digest(result)
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._mismatch(f"its result {self.kept.num_lines + 1} is not one of `outrider generate`") from None
        if not answers(result, record):
            raise self._mismatch(f"{record.place} has changed since it was answered")
        self.kept.count(failure)

    def _digest_at(self, number: int) -> str:
        with self._path.open("rb") as earlier:
            results = (text for text in earlier if not _is_blank(text))
            return answer_digest(json.loads(next(islice(results, number - 1, None))))

    def _mismatch(self, why: str) -> CommandError:
        return CommandError(f"cannot resume {self._path}: {why}. Restore the input, or pick another --output")


@contextlib.contextmanager
def open_results(path: Path, records: Iterable[Record], resume: bool, model: str) -> Iterator[ResultsFile]:
    with contextlib.ExitStack() as cleanup:
        try:
            file = path.open("ab")
            cleanup.callback(_close, file)
            results = ResultsFile(path, file)
            if path.is_file():
                _lock(file, path)
                if resume:
                    results.resume(iter(records))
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


def _is_blank(text: bytes) -> bool:
    return not text.strip(b"\0 \r\n")  # a crash of the machine can leave zeros at the end
