"""Turns a GGUF header into the small files of a Hugging Face model, and a table of its tensors."""

from collections import Counter
from pathlib import Path
from typing import Any

from ...core.errors import StartupError
from ..model_config import HFConfig
from .header import TensorEntry
from .reader import read_header
from .settings import generation_settings, model_settings, pooling_files
from .tensor_names import rename_tensors
from .tokenizer import tokenizer_files

_SMALL_BLOCK = 32
_LARGE_BLOCK = 256
_MIN_LARGE_BLOCKS = 16  # of an MLP. With fewer, ranks that take whole ones would get very unequal shares


def convert(parts: list[Path]) -> dict[str, Any]:
    """The content of each JSON file, by its name."""
    header = read_header(parts)
    try:
        config = model_settings(header, parts)
        tensors = rename_tensors(header, config)
        files = {"config.json": config, "generation_config.json": generation_settings(header.keys)}
        files |= pooling_files(header.keys)
    except StartupError as error:
        raise StartupError(f"cannot load {parts[0]}: {error}") from None
    tokenizer_problem = None
    try:
        files |= tokenizer_files(header.keys)
    except StartupError as error:  # the user may bring another
        tokenizer_problem = str(error)
    summary = {
        "types": _types_by_size(tensors),
        "tokenizer_problem": tokenizer_problem,
        "quantization": _quantization_settings(config, tensors),
    }
    return files | {"tensors.json": tensors, "summary.json": summary}


def _types_by_size(tensors: dict[str, TensorEntry]) -> list[str]:
    sizes: Counter[str] = Counter()
    for entry in tensors.values():
        if len(entry.shape) == 2:
            sizes[entry.type] += entry.size
    return [name for name, _ in sizes.most_common()]


def _quantization_settings(config: HFConfig, tensors: dict[str, TensorEntry]) -> dict[str, Any]:
    mlp_sizes = (config["intermediate_size"], config.get("moe_intermediate_size") or config["intermediate_size"])
    is_roomy = all(size % _LARGE_BLOCK == 0 and size >= _MIN_LARGE_BLOCKS * _LARGE_BLOCK for size in mlp_sizes)
    matrices = {name: entry for name, entry in tensors.items() if len(entry.shape) > 1 and ".experts." not in name}
    return {
        "input_multiple": _LARGE_BLOCK if is_roomy else _SMALL_BLOCK,
        "float32_modules": [name.removesuffix(".weight") for name, entry in matrices.items() if entry.type == "F32"],
    }
