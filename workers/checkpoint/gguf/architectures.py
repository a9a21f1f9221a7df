"""How each family's settings and tensors are named in a GGUF file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from ...core.errors import StartupError
from ..model_config import HFConfig
from .header import HeaderKeys

MAX_EXPERTS = 4096
_SIGMOID_GATING = 2

MODEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
# What follows blk.N, and what follows model.layers.N. A stack of experts has {} for each one's index.
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}


@dataclass(frozen=True)
class GGUFArchitecture:
    # The keys of config.json that are its own, from the keys under its name and the names of the file's tensors.
    settings: Callable[[HeaderKeys, Collection[str]], HFConfig]
    layer_names: Mapping[str, str] = field(default_factory=dict)  # over `LAYER_NAMES`; with a suffix, of one tensor
    interleaves_heads: bool = False  # whether the converter reorders the rows of queries and keys


def _llama(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """Mistral's files are Llama's, with no word of a window."""
    if keys.integer("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(keys, "num_local_experts")
    return {"model_type": "llama", "attention_bias": _has_qkv_bias(tensors), "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def _qwen2(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return {"model_type": "qwen2"}


def _qwen3(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return {"model_type": "qwen3", "attention_bias": _has_qkv_bias(tensors)}


def _qwen3_moe(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return _experts(keys, "num_experts") | {
        "model_type": "qwen3_moe",
        "attention_bias": _has_qkv_bias(tensors),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "norm_topk_prob": keys.flag("expert_weights_norm", True),
    }


def _glm4_moe(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    if keys.integer("expert_gating_func", 0) not in (0, _SIGMOID_GATING):
        raise StartupError("a glm4moe model whose router is not a sigmoid is not supported")
    return _experts(keys, "n_routed_experts") | {
        "model_type": "glm4_moe",
        "attention_bias": _has_qkv_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_shared_experts": keys.integer("expert_shared_count", 0),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0),
        "n_group": keys.integer("expert_group_count", 0),
        "topk_group": keys.integer("expert_group_used_count", 0),
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0),
    }


def _experts(keys: HeaderKeys, count_name: str) -> HFConfig:
    count = keys.integer("expert_count", highest=MAX_EXPERTS)
    return {count_name: count, "num_experts_per_tok": keys.integer("expert_used_count")}


def _has_qkv_bias(tensors: Collection[str]) -> bool:
    return "blk.0.attn_q.bias" in tensors or "blk.0.attn_qkv.bias" in tensors


_MIXTRAL_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
}
_GLM_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.embed_tokens": "embed_tokens",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.shared_head_head": "shared_head.head",
}

# By the value of general.architecture.
ARCHITECTURES = {
    "llama": GGUFArchitecture(_llama, _MIXTRAL_NAMES, interleaves_heads=True),
    "qwen2": GGUFArchitecture(_qwen2),
    "qwen3": GGUFArchitecture(_qwen3),
    "qwen3moe": GGUFArchitecture(_qwen3_moe),
    "glm4moe": GGUFArchitecture(_glm4_moe, _GLM_NAMES),
}


def find_architecture(keys: HeaderKeys) -> tuple[GGUFArchitecture, HeaderKeys]:
    """With the keys under its name."""
    if (kind := keys.text("general.type", "model")) != "model":
        raise StartupError(f"it is not a model: its general.type is {kind!r:.60}")
    name = keys.text("general.architecture")
    if name not in ARCHITECTURES:
        raise StartupError(f"the architecture {name!r:.60} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name], keys.under(name)
