"""Keeps what a header was converted to in the user's cache, since parsing one takes seconds."""

import atexit
import hashlib
import json
import os
import shutil
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ...core.errors import StartupError
from .header import TensorEntry

_QUANTIZATION_MODULE = "outrider.workers.layers.quantization.gguf"  # it needs torch, and lies above this folder


class ConvertedGGUF:
    """A model's parts, and a folder with its settings and its tokenizer. Each node makes its own."""

    def __init__(self, parts: list[Path]) -> None:
        self.parts = parts
        self.folder = cache_root() / _cache_key(parts)
        if not os.path.isfile(self.folder / "summary.json"):
            self.folder = _store(_convert(parts), self.folder)
        summary = self._read("summary.json")
        self.types: list[str] = summary["types"]  # of its matrices, the one with the most bytes first
        self.tokenizer_problem: str | None = summary["tokenizer_problem"]
        self._quantization = summary["quantization"]

    def quant_config(self) -> Any:
        """A `QuantConfig`."""
        return import_module(_QUANTIZATION_MODULE).GGUFConfig(self._quantization)

    def tensors(self) -> dict[str, TensorEntry]:
        """By the names that the families know."""
        table = self._read("tensors.json")
        return {name: TensorEntry.from_json(fields) for name, fields in table.items()}

    def _read(self, name: str) -> Any:
        try:
            return json.loads((self.folder / name).read_bytes())
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {self.folder / name}: {error}. Delete its folder, a cache") from None


def cache_root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider", "gguf")


def _cache_key(parts: list[Path]) -> str:
    """Changes with the converter's code, and with any write to a part: no tool can put a file's ctime back."""
    digest = hashlib.sha256()
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    for part in parts:
        status = part.stat()
        facts = (part.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(repr(facts).encode())
    return digest.hexdigest()[:32]


def _convert(parts: list[Path]) -> dict[str, Any]:
    if find_spec("gguf") is None:
        raise StartupError(f"reading {parts[0]} needs the gguf package: pip install gguf")
    from .conversion import convert

    return convert(parts)


def _store(files: dict[str, Any], folder: Path) -> Path:
    """Returns where they are. If the cache cannot be written, that is a folder which ends with this process."""
    try:
        _write_atomically(files, folder)
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="outrider-gguf-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        _write(files, folder)
    return folder


def _write_atomically(files: dict[str, Any], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
        draft = Path(scratch, folder.name)
        _write(files, draft)
        try:
            draft.rename(folder)
        except OSError:
            if not (folder / "summary.json").is_file():  # or else another rank was quicker
                raise


def _write(files: dict[str, Any], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content, ensure_ascii=False), encoding="utf-8")
