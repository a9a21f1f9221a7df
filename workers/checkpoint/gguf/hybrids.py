"""The settings and names of the families with Mamba-2 or a short convolution."""

import math
from collections.abc import Collection

from ..model_config import HFConfig
from .header import MAX_EXPERTS, HeaderKeys, TensorEntry

_MAMBA_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a.": "A_log",
    "ssm_d.": "D",
    "ssm_dt.bias": "dt_bias",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_MLP_PARTS = ("gate", "up", "down")

GRANITE_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.router.layer",
    **{f"ffn_{part}_exps": f"block_sparse_moe.experts.{{}}.{part}_proj" for part in _MLP_PARTS},
    **{f"ffn_{part}{kind}": f"shared_mlp.{part}_proj" for part in _MLP_PARTS for kind in ("", "_shexp")},
    **{stored: f"mamba.{name}" for stored, name in _MAMBA_NAMES.items()},
}
NEMOTRON_NAMES = {
    "attn_norm": "norm",
    "attn_output": "mixer.o_proj",
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in _MLP_PARTS},
    **{f"ffn_{part}_exps": f"mixer.experts.{{}}.{part}_proj" for part in _MLP_PARTS},
    **{f"ffn_{part}_shexp": f"mixer.shared_experts.{part}_proj" for part in _MLP_PARTS},
    **{stored: f"mixer.{name}" for stored, name in _MAMBA_NAMES.items()},
    "post_attention_norm": "second_norm",  # of the MTP module, which is not used
}
NEMOTRON_ENDS = {"token_embd": "model.embeddings", "output_norm": "model.norm_f"}
NEMOTRON_MTP = {f"nextn.{name}": f"mtp.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head_norm")}
_LFM2_MLP = {"gate": "w1", "up": "w3", "down": "w2"}
LFM2_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    **{f"ffn_{part}": f"feed_forward.{name}" for part, name in _LFM2_MLP.items()},
    **{f"ffn_{part}_exps": f"feed_forward.experts.{{}}.{name}" for part, name in _LFM2_MLP.items()},
}
LFM2_ENDS = dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm")


def granite_hybrid_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """But for its multipliers."""
    num_experts = keys.integer("expert_count", 0, highest=MAX_EXPERTS)
    return _sizes(keys) | {
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba" if has else "attention" for has in layers_with("ssm_a", keys, tensors)],
        "position_embedding_type": "rope" if keys.flag("rope.scaling.finetuned", True) else "nope",
        "num_local_experts": num_experts,
        "num_experts_per_tok": keys.integer("expert_used_count", 0),
        "shared_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
        "joins_shared_mlp": False,
        "mamba_n_heads": keys.integer("ssm.time_step_rank"),
        "mamba_n_groups": keys.integer("ssm.group_count"),
        "mamba_d_state": keys.integer("ssm.state_size"),
        "mamba_d_conv": keys.integer("ssm.conv_kernel"),
        "mamba_d_head": keys.integer("ssm.inner_size") // keys.integer("ssm.time_step_rank"),
        "mamba_conv_bias": _any_has("ssm_conv1d.bias", tensors),
    }


def nemotron_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    telling = {"mamba": "ssm_a", "attention": "attn_output.weight", "moe": "ffn_gate_inp.weight"}
    by_layer = zip(*(layers_with(name, keys, tensors) for name in telling.values()), strict=True)
    return _sizes(keys) | {
        "model_type": "nemotron_h",
        "layers_block_type": [[*telling, "mlp"][[*has, True].index(True)] for has in by_layer],
        "layer_norm_epsilon": keys.norm_eps(),
        "mamba_num_heads": keys.integer("ssm.time_step_rank"),
        "mamba_head_dim": keys.integer("ssm.inner_size") // keys.integer("ssm.time_step_rank"),
        "n_groups": keys.integer("ssm.group_count"),
        "ssm_state_size": keys.integer("ssm.state_size"),
        "conv_kernel": keys.integer("ssm.conv_kernel"),
        "use_conv_bias": _any_has("ssm_conv1d.bias", tensors),
        "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length", 0),
        "moe_latent_size": keys.integer("moe_latent_size", 0),
    }


def lfm2_settings(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    convolves = layers_with("shortconv.conv.weight", keys, tensors)
    num_experts = keys.integer("expert_count", 0, highest=MAX_EXPERTS)
    return _sizes(keys) | {
        "model_type": "lfm2_moe" if num_experts else "lfm2",
        "layer_types": ["conv" if own else "full_attention" for own in convolves],
        "norm_eps": keys.norm_eps(),
        "conv_L_cache": keys.integer("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
        "num_experts": num_experts,
        "num_experts_per_tok": keys.integer("expert_used_count", 0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length", 0),
        "num_dense_layers": keys.integer("leading_dense_block_count", 0),
        "use_expert_bias": _any_has("exp_probs_b.bias", tensors),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }


def as_shaped_in_training(module: str, entry: TensorEntry) -> TensorEntry:
    """The converter reshapes the small tensors of recurrent layers."""
    if module in ("ssm_a", "ssm_d", "ssm_norm"):
        return entry._replace(shape=(math.prod(entry.shape),), is_negated_exp=module == "ssm_a")
    if module in ("ssm_conv1d", "shortconv.conv") and len(entry.shape) == 2:
        return entry._replace(shape=(entry.shape[0], 1, entry.shape[1]))
    return entry


def _sizes(keys: HeaderKeys) -> HFConfig:
    """They are 0 in the layers that lack such a part."""
    return {
        "num_key_value_heads": max(keys.by_layer("attention.head_count_kv")),
        "intermediate_size": max(keys.by_layer("feed_forward_length")),
    }


def layers_with(name: str, keys: HeaderKeys, tensors: Collection[str]) -> list[bool]:
    num_layers = keys.integer("block_count", highest=len(tensors)) - keys.integer("nextn_predict_layers", 0)
    return [f"blk.{index}.{name}" in tensors for index in range(num_layers)]


def _any_has(name: str, tensors: Collection[str]) -> bool:
    return any(tensor.endswith(name) for tensor in tensors)
