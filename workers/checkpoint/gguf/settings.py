"""Makes config.json, generation_config.json and the pooling settings from a header."""

from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import StartupError
from ..model_config import HFConfig
from .architectures import find_architecture
from .header import FLOAT_DTYPES, GGUFHeader, HeaderKeys
from .tensor_names import ROPE_DIVISORS
from .tokenizer import stop_token_ids

_MAX_HEAD_SIZE = 4096
_SAMPLING_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
_POOLING_MODES = {1: "mean", 2: "cls", 3: "lasttoken", 4: "rank"}


def model_settings(header: GGUFHeader, parts: list[Path]) -> HFConfig:
    architecture, keys = find_architecture(header.keys)
    if "token_embd.weight" not in header.tensors:
        raise StartupError("it has no tensor token_embd.weight")
    hidden_size = keys.integer("embedding_length")
    num_heads = keys.integer("attention.head_count")
    head_dim = keys.integer("attention.key_length", hidden_size // num_heads)
    if not 0 < head_dim <= _MAX_HEAD_SIZE or keys.integer("attention.value_length", head_dim) != head_dim:
        raise StartupError(f"its keys and values must have heads of one size, from 1 to {_MAX_HEAD_SIZE}")
    num_mtp_layers = keys.integer("nextn_predict_layers", 0)
    config = {
        "dtype": _dtype(header),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_hidden_layers": keys.integer("block_count", highest=len(header.tensors)) - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "num_attention_heads": num_heads,
        "num_key_value_heads": keys.integer("attention.head_count_kv", num_heads),
        "head_dim": head_dim,
        "is_causal": keys.flag("attention.causal", True),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.integer("context_length"),
        "partial_rotary_factor": keys.integer("rope.dimension_count", head_dim) / head_dim,
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys.under("rope")) | _rope_divisors(header, parts),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    return config | architecture.settings(keys, header.tensors)


def generation_settings(keys: HeaderKeys) -> dict[str, Any]:
    sampling = {
        _SAMPLING_NAMES.get(name, name): value for name, value in keys.under("general.sampling").as_dict().items()
    }
    suppressed = keys.array("tokenizer.ggml.suppress_tokens", int, [])
    return sampling | {"eos_token_id": stop_token_ids(keys), "suppress_tokens": suppressed}


def pooling_files(keys: HeaderKeys) -> dict[str, Any]:
    """As sentence-transformers has them, by name."""
    _, own_keys = find_architecture(keys)
    if not (pooling := own_keys.integer("pooling_type", 0, highest=max(_POOLING_MODES))):
        return {}
    return {
        "modules.json": [{"type": "Pooling", "path": "pooling"}, {"type": "Normalize", "path": ""}],
        "pooling/config.json": {"pooling_mode": _POOLING_MODES[pooling]},
    }


def _dtype(header: GGUFHeader) -> str:
    """One that holds the 16-bit matrices as they are. With only blocks it is float16, as llama.cpp's KV cache is."""
    types = {entry.type for entry in header.tensors.values() if len(entry.shape) > 1}
    halves = types & {"F16", "BF16"}
    if types == {"F32"} or len(halves) > 1:
        return "float32"
    return FLOAT_DTYPES[halves.pop()] if halves else "float16"


def _rope_scaling(rope: HeaderKeys) -> dict[str, Any]:
    kind = rope.text("scaling.type", "linear")
    factor = rope.number("scaling.factor", rope.number("scale_linear", 0))
    if kind == "none" or (kind in ("linear", "yarn") and not factor):
        return {}
    settings = {
        "rope_type": kind,
        "factor": factor,
        "original_max_position_embeddings": rope.integer("scaling.original_context_length", None),
        "attention_factor": rope.number("scaling.yarn_attn_factor", None),
        "beta_fast": rope.number("scaling.yarn_beta_fast", None),
        "beta_slow": rope.number("scaling.yarn_beta_slow", None),
        "truncate": rope.flag("scaling.yarn_truncate", None),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _rope_divisors(header: GGUFHeader, parts: list[Path]) -> dict[str, Any]:
    """All that a file keeps of Llama 3's rope scaling."""
    if (entry := header.tensors.get(ROPE_DIVISORS)) is None:
        return {}
    if entry.type != "F32" or len(entry.shape) > 1 or entry.shape[0] > _MAX_HEAD_SIZE:
        raise StartupError(f"{ROPE_DIVISORS} must have an F32 for each frequency")
    divisors = np.fromfile(parts[entry.part], "<f4", count=entry.shape[0], offset=entry.start)
    return {"frequency_divisors": divisors.tolist()}
