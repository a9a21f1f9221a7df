"""What a run keeps on disk, so that it can go on after an interruption. Every file appears whole or not at all."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..workers.checkpoint.files import read_json
from ..workers.core.errors import StartupError

FORMAT_VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the path to write to. Its name is fixed, so kills leave no more than one such file in a folder."""
    partial = path.with_name("partial")
    yield partial
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


@dataclass
class Ledger:
    """One worker's account of all but the training, whose own is in the checkpoint."""

    loading_seconds: float = 0.0
    engine_start_seconds: float = 0.0  # the last time
    writing_seconds: float = 0.0
    requests: int = 0
    round_bytes: int = 0  # written since the replies were last trained on to the end


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._run = path / "run.json"
        self.checkpoint = path / "checkpoint.pt"
        self.result = path / "result.json"

    @contextmanager
    def claimed(self, identity: dict[str, Any], details: dict[str, Any]) -> Iterator[None]:
        """Starts a run or resumes it. The files depend on `identity` and on `details`, which older folders lack."""
        self.path.mkdir(parents=True, exist_ok=True)
        if not self._run.exists() and any(entry.name not in ("lock", "partial") for entry in self.path.iterdir()):
            raise StartupError(f"{self.path} holds other files; pick another --work-dir")
        with (self.path / "lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StartupError(f"another run is using {self.path}") from None
            stored = read_json(self._run) if self._run.exists() else {"format_version": FORMAT_VERSION} | identity
            is_recorded = "details" in stored
            stored.setdefault("details", details)
            self._check(stored, identity, details)
            if not is_recorded:
                write_json(self._run, stored)
            yield

    def of_worker(self, rank: int) -> Path:
        if not self._run.exists():
            raise StartupError(f"worker {rank} cannot see {self.path}; put --work-dir on storage that all nodes share")
        folder = self.path / f"worker-{rank}"
        folder.mkdir(exist_ok=True)
        return folder

    def read_ledger(self, rank: int) -> Ledger:
        file = self.of_worker(rank) / "ledger.json"
        return Ledger(**read_json(file)) if file.exists() else Ledger()

    def write_ledger(self, rank: int, ledger: Ledger) -> None:
        write_json(self.of_worker(rank) / "ledger.json", asdict(ledger))

    def _check(self, stored: dict[str, Any], identity: dict[str, Any], details: dict[str, Any]) -> None:
        advice = "remove it or pick another --work-dir"
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise StartupError(f"{self.path} has format {version!r}, and this release reads {FORMAT_VERSION}; {advice}")
        differing = [name for name, value in identity.items() if stored.get(name) != value]
        differing += [name for name in stored["details"] | details if stored["details"].get(name) != details.get(name)]
        if differing:
            raise StartupError(f"{self.path} is from a run that differs in {', '.join(differing)}; {advice}")
