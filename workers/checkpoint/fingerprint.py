"""Tells one model from another by what its files hold, wherever they lie.

Users' files keep these names and values, so a change to either needs a new version of those formats.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..core.config import EngineConfig
from ..core.errors import StartupError
from .checkpoint import Checkpoint
from .files import QUANTIZATION_FILES, ModelFiles, read_json
from .tokenizer_files import OLDER_TOKENIZER_FILES, TOKENIZER_FILES

_PIECE_BYTES = 32 << 10
_PIECES = 8192  # shared among the tensors, of which each gets at least one
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_BOOKKEEPING = ("_name_or_path", "_from_model_config", "transformers_version")
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "chat_template.json")


class _StoredTensor(NamedTuple):
    label: str  # its name, type and shape
    file: Path
    start: int
    size: int


def digest_of(value: Any) -> str:
    """Of bytes, or of anything that JSON can hold."""
    data = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def model_facts(config: EngineConfig, checkpoint: Checkpoint) -> dict[str, Any]:
    """All that makes the model what it is but its weights, by the names that an error shows."""
    dtype = checkpoint.model_config.dtype if config.dtype == "auto" else config.dtype
    facts = {
        "--dtype": _DTYPE_ALIASES.get(dtype, dtype),
        "--quantization": config.rounding,
        "--hf-overrides": config.hf_overrides or None,
    }
    for file in _present(checkpoint.folder, "config.json", "generation_config.json", *QUANTIZATION_FILES):
        settings = {key: value for key, value in read_json(file).items() if key not in _BOOKKEEPING}
        facts[f"the model's {file.name}"] = digest_of(settings)
    # Only files that are used: a whole copy of a hub model has more than the cache does.
    tokenizer = checkpoint.tokenizer_folder
    vocabulary = _present(tokenizer, "tokenizer.json") or _present(tokenizer, *OLDER_TOKENIZER_FILES)
    processor = _present(checkpoint.folder, *_PROCESSOR_FILES) if checkpoint.vision else []
    for file in [*vocabulary, *_present(tokenizer, *TOKENIZER_FILES), *processor]:
        facts[f"the model's {file.name}"] = digest_of(file.read_bytes())
    return facts


def weights_digest(model: ModelFiles, allow_pickle: bool = False) -> str:
    """Reads evenly spaced pieces of every tensor, since a fine-tune may change only a few. Sharding plays no part."""
    tensors = sorted(_tensors_of(model, allow_pickle))
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.label.encode())
        for piece in _pieces_of(tensor, most=max(1, _PIECES // len(tensors))):
            digest.update(piece)
    return f"sha256:{digest.hexdigest()}"


def _present(folder: Path, *names: str) -> list[Path]:
    return [folder / name for name in names if (folder / name).is_file()]


def _tensors_of(model: ModelFiles, allow_pickle: bool) -> Iterator[_StoredTensor]:
    files = model.weight_files(allow_pickle)
    if model.gguf:
        for name, entry in model.gguf.tensors().items():
            yield _StoredTensor(json.dumps([name, entry.type, entry.shape]), files[entry.part], entry.start, entry.size)
    else:
        for file in files:
            yield from _tensors_in(file)


def _tensors_in(file: Path) -> Iterator[_StoredTensor]:
    if file.suffix == ".bin":  # a pickle has no table of contents
        yield _StoredTensor(file.name, file, start=0, size=file.stat().st_size)
        return
    try:
        with file.open("rb") as stream:
            header_bytes = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(min(header_bytes, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            start, end = entry["data_offsets"]
            label = json.dumps([name, entry["dtype"], entry["shape"]])
            yield _StoredTensor(label, file, start=8 + header_bytes + start, size=end - start)
    except OSError as error:
        raise StartupError(f"cannot read {file}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise StartupError(f"{file} is not a safetensors file; download it again") from None


def _pieces_of(tensor: _StoredTensor, most: int) -> Iterator[bytes]:
    stride = max(_PIECE_BYTES, -(-tensor.size // most))
    with tensor.file.open("rb", buffering=0) as stream:
        for offset in range(0, tensor.size, stride):
            yield os.pread(stream.fileno(), min(_PIECE_BYTES, tensor.size - offset), tensor.start + offset)
