"""Makes config.json, generation_config.json and the pooling settings from a header."""

from pathlib import Path
from typing import Any

import numpy as np

from ...core.errors import StartupError
from ..model_config import HFConfig
from .architectures import find_architecture
from .header import FLOAT_DTYPES, GGUFHeader, HeaderKeys
from .tensor_names import ROPE_TENSORS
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
    value_dim = (
        head_dim if keys.integer("attention.kv_lora_rank", 0) else keys.integer("attention.value_length", head_dim)
    )
    if not 0 < head_dim <= _MAX_HEAD_SIZE or value_dim != head_dim:
        raise StartupError(f"its keys and values must have heads of one size, from 1 to {_MAX_HEAD_SIZE}")
    num_mtp_layers = keys.integer("nextn_predict_layers", 0)
    config = {
        "dtype": _dtype(header),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden_size,
        "num_hidden_layers": keys.integer("block_count", highest=len(header.tensors)) - num_mtp_layers,
        "num_nextn_predict_layers": num_mtp_layers,
        "num_attention_heads": num_heads,
        "head_dim": head_dim,
        "is_causal": keys.flag("attention.causal", True),
        "rms_norm_eps": keys.norm_eps(),
        "max_position_embeddings": keys.integer("context_length"),
        "partial_rotary_factor": keys.integer("rope.dimension_count", head_dim) / head_dim,
        "rope_theta": keys.number("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(keys) | _rope_factors(header, parts),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    if per_layer_table := header.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = per_layer_table.shape[0]
    if not architecture.has_sizes_by_layer:
        has_only_experts = keys.integer("expert_count", 0) and not keys.integer("feed_forward_length", 0)
        config["intermediate_size"] = keys.integer(f"{'expert_' if has_only_experts else ''}feed_forward_length")
        config["num_key_value_heads"] = keys.integer("attention.head_count_kv", num_heads)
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


def _rope_scaling(keys: HeaderKeys) -> dict[str, Any]:
    rope = keys.under("rope")
    all_dim = rope.number("scaling.yarn_log_multiplier", None)
    if all_dim and keys.prefix == "deepseek2.":
        all_dim *= 10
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
        "truncate": rope.flag("scaling.yarn_truncate", keys.prefix != "gpt-oss."),  # whose first files have no key
        "mscale": all_dim and 1.0,
        "mscale_all_dim": all_dim,
        "llama_4_scaling_beta": keys.number("attention.temperature_scale", None),
    }
    return {name: value for name, value in settings.items() if value is not None}


def _rope_factors(header: GGUFHeader, parts: list[Path]) -> dict[str, Any]:
    """All that a file keeps of Llama 3's rope scaling, of Gemma 4's, and of LongRoPE."""
    settings: dict[str, Any] = {}
    for name, setting in ROPE_TENSORS.items():
        if (entry := header.tensors.get(name)) is None:
            continue
        if entry.type != "F32" or len(entry.shape) > 1 or entry.shape[0] > _MAX_HEAD_SIZE:
            raise StartupError(f"{name} must have an F32 for each frequency")
        settings[setting] = np.fromfile(parts[entry.part], "<f4", count=entry.shape[0], offset=entry.start).tolist()
    return settings | ({"rope_type": "longrope"} if "long_factor" in settings else {})
