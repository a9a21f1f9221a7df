"""Reads the keys of config.json that mean the same in every family."""

import math
from collections.abc import Sequence

from ..checkpoint.model_config import AttentionConfig, HFConfig, LayerConfig, ModelConfig, MTPConfig
from ..checkpoint.rope import read_rope
from ..core.errors import StartupError

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_MAX_MTP_MODULES = 16


def check_sizes(config: HFConfig) -> None:
    for key in _SIZES:
        if not isinstance(config.get(key), int) or config[key] < 1:
            raise StartupError(f"config.json needs a positive whole number for {key}")


def read_attention(
    config: HFConfig,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    partial_rotary: bool = False,
) -> AttentionConfig:
    """The heads and the rope, with no window."""
    if config.get("is_causal") is False or config.get("use_bidirectional_attention"):
        raise StartupError("models whose attention looks both ways are not supported")
    num_heads = config["num_attention_heads"]
    num_kv_heads = config.get("num_key_value_heads") or num_heads
    head_dim = config.get("head_dim") or config["hidden_size"] // num_heads
    if num_heads % num_kv_heads or head_dim % 2:
        raise StartupError(f"config.json has {num_heads} query and {num_kv_heads} KV heads of size {head_dim}: no fit")
    return AttentionConfig(
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope=read_rope(config, head_dim, partial_rotary),
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=qk_norm,
    )


def sliding_layers(config: HFConfig, period: int = 0) -> list[bool]:
    """Whether each layer has a window. Without `layer_types`, all but the last of each `period` have."""
    if not (layer_types := config.get("layer_types")):
        return [not period or (index + 1) % period > 0 for index in range(config["num_hidden_layers"])]
    return read_layer_types(layer_types, {"full_attention": False, "sliding_attention": True})


def recurrent_layers(layer_types: Sequence[str]) -> list[bool]:
    """Whether each layer has a state in place of attention. Older configs have shorter names."""
    kinds = {"attention": False, "full_attention": False, "mamba": True, "linear_attention": True, "conv": True}
    return read_layer_types(layer_types, kinds)


def read_layer_types(layer_types: Sequence[str], kinds: dict[str, bool]) -> list[bool]:
    """Each layer's entry in `kinds`, which has all the types that a family knows."""
    if unknown := set(layer_types) - kinds.keys():
        raise StartupError(f"the layer type {unknown.pop()!r} is not supported for this model")
    return [kinds[layer_type] for layer_type in layer_types]


def read_step_limits(config: HFConfig) -> tuple[float, float]:
    """Of Mamba-2. transformers saves an infinity as an object, since JSON has none."""
    limits = config.get("mamba_dt_limit") or config.get("time_step_limit") or (0.0, math.inf)
    least, most = (float(limit["__float__"] if isinstance(limit, dict) else limit) for limit in limits)
    return least, most


def with_rope_of(config: HFConfig, slides: bool, sliding_theta: float) -> HFConfig:
    """For a family in which only the full layers' rope is scaled: the config as one type of layer reads it."""
    by_type = config.get("rope_parameters") or {}
    if slides:
        settings = {"rope_theta": sliding_theta} | (by_type.get("sliding_attention") or {})
    else:
        is_nested = any(isinstance(value, dict) for value in by_type.values())
        settings = (by_type.get("full_attention") or {} if is_nested else by_type) | (config.get("rope_scaling") or {})
    return config | {"rope_parameters": settings, "rope_scaling": None}


def read_num_mtp_modules(config: HFConfig) -> int:
    count = config.get("num_mtp_layers", config.get("num_nextn_predict_layers")) or 0
    if not isinstance(count, int) or not 0 <= count <= _MAX_MTP_MODULES:
        raise StartupError(f"config.json needs a whole number up to {_MAX_MTP_MODULES} for num_nextn_predict_layers")
    return count


def read_model(config: HFConfig, layers: Sequence[LayerConfig], mtp: MTPConfig | None = None) -> ModelConfig:
    """The model around `layers`."""
    if len(layers) != config["num_hidden_layers"]:
        raise StartupError("config.json's layer_types and num_hidden_layers disagree")
    ropes = [layer.attention.rope for layer in layers if isinstance(layer.attention, AttentionConfig)]
    if not ropes:
        raise StartupError("a model with no attention layer is not supported")
    tied = bool(config.get("tie_word_embeddings"))
    has_head = tied or not any(name.endswith("Model") for name in config.get("architectures") or ())
    return ModelConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        context_length=max(rope.context_length for rope in ropes),
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        norm_eps=config["rms_norm_eps"],
        tied_embeddings=tied or not has_head,  # the embedding stands in for a head that is missing
        has_head=has_head,
        layers=tuple(layers),
        mtp=mtp if mtp and mtp.layers else None,
        hf_config=config,
    )
