"""Gemma's settings and names in a GGUF file."""

from collections.abc import Collection

from ..model_config import HFConfig
from .header import HeaderKeys

GEMMA_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_exps": "experts.{}.gate_proj",
    "ffn_up_exps": "experts.{}.up_proj",
    "ffn_down_exps": "experts.{}.down_proj",
}
_LAYERS_OF_27B = 62


def layer_types(keys: HeaderKeys, period: int) -> list[str]:
    """The pattern is a list, a period, or missing."""
    num_layers = keys.integer("block_count", highest=4096)
    slides = keys.as_dict().get("attention.sliding_window_pattern")
    if not isinstance(slides, list):
        period = keys.integer("attention.sliding_window_pattern", period)
        slides = [(index + 1) % period for index in range(num_layers)]
    return ["sliding_attention" if sliding else "full_attention" for sliding in slides]


def gemma3_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """No key has the scale of the scores, which only the largest model sets otherwise."""
    query_size = keys.integer("attention.key_length")
    if keys.integer("block_count") == _LAYERS_OF_27B:
        query_size = keys.integer("embedding_length") // keys.integer("attention.head_count")
    return _shared_settings(keys) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": query_size,
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 1e4),
        "norm_offset": 0.0,
    }


def gemma4_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """The usual keys are those of the full layers."""
    settings = _shared_settings(keys)
    first_full = [*settings["layer_types"], "full_attention"].index("full_attention")
    kv_heads = keys.by_layer("attention.head_count_kv")
    mlp_sizes = keys.by_layer("feed_forward_length")
    return settings | {
        "model_type": "gemma4_text",
        "head_dim": keys.integer("attention.key_length_swa"),
        "global_head_dim": keys.integer("attention.key_length"),
        "num_key_value_heads": kv_heads[0],
        "num_global_key_value_heads": kv_heads[-1],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "rope_parameters": {"sliding_attention": {"rope_theta": keys.number("rope.freq_base_swa", 1e4)}},
        "intermediate_size": mlp_sizes[0],
        "use_double_wide_mlp": mlp_sizes[-1] != mlp_sizes[0],
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.integer("embedding_length_per_layer_input", 0),
        "enable_moe_block": "blk.0.ffn_gate_inp.weight" in tensors,
        "num_experts": keys.integer("expert_count", 0),
        "top_k_experts": keys.integer("expert_used_count", 0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", 0),
    }


def _shared_settings(keys: HeaderKeys) -> HFConfig:
    """Its activations overflow float16, which a file of blocks would otherwise get."""
    return {
        "dtype": "bfloat16",
        "layer_types": layer_types(keys, period=6),
        "sliding_window": keys.integer("attention.sliding_window", 0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0),
    }
