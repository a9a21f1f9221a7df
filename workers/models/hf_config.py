"""Reads the keys of config.json that mean the same in every family."""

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


def read_num_mtp_modules(config: HFConfig) -> int:
    count = config.get("num_mtp_layers", config.get("num_nextn_predict_layers")) or 0
    if not isinstance(count, int) or not 0 <= count <= _MAX_MTP_MODULES:
        raise StartupError(f"config.json needs a whole number up to {_MAX_MTP_MODULES} for num_nextn_predict_layers")
    return count


def read_model(config: HFConfig, layers: Sequence[LayerConfig], mtp: MTPConfig | None = None) -> ModelConfig:
    """The model around `layers`."""
    if len(layers) != config["num_hidden_layers"]:
        raise StartupError("config.json's layer_types and num_hidden_layers disagree")
    tied = bool(config.get("tie_word_embeddings"))
    has_head = tied or not any(name.endswith("Model") for name in config.get("architectures") or ())
    return ModelConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        context_length=min(layer.attention.rope.context_length for layer in layers),
        dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
        norm_eps=config["rms_norm_eps"],
        tied_embeddings=tied or not has_head,  # the embedding stands in for a head that is missing
        has_head=has_head,
        layers=tuple(layers),
        mtp=mtp if mtp and mtp.layers else None,
        hf_config=config,
    )
