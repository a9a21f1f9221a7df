"""How each family's settings and tensors are named in a GGUF file."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace

from ...core.errors import StartupError
from ..model_config import HFConfig
from . import hybrids
from .delta_net import DELTA_NET_NAMES, delta_net_settings
from .gemma import GEMMA_NAMES, gemma3_settings, gemma4_settings, layer_types
from .header import MAX_EXPERTS, HeaderKeys

_SIGMOID_GATING = 2

MODEL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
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
    model_names: Mapping[str, str] = field(default_factory=dict)  # over `MODEL_NAMES`
    interleaves_heads: bool = False  # whether the converter reorders the rows of queries and keys
    has_sizes_by_layer: bool = False  # then its own settings have the KV heads and the MLP's size
    tiles_value_heads: bool = False  # of Gated DeltaNet, as `HeadTiling` says
    mtp_names: Mapping[str, str] | None = None  # the whole names of a module's own parts, if it is not a further layer


def _llama(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """Mistral's files are Llama's, with no word of a window."""
    if keys.integer("expert_count", 0):
        return {"model_type": "mixtral"} | _experts(keys, "num_local_experts")
    return {"model_type": "llama", "attention_bias": _has_qkv_bias(tensors), "mlp_bias": "blk.0.ffn_up.bias" in tensors}


def _mistral3(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return {"model_type": "mistral", "sliding_window": None}


def _granite(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    if not keys.flag("rope.scaling.finetuned", True):
        raise StartupError("a granite model with no rope is not supported")
    if keys.integer("expert_count", 0):
        return _experts(keys, "num_local_experts") | _multipliers(keys) | {"model_type": "granitemoe"}
    return _llama(keys, tensors) | _multipliers(keys) | {"model_type": "granite"}


def _granite_hybrid(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return hybrids.granite_hybrid_settings(keys, tensors) | _multipliers(keys)


def _nemotron_moe(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return _sigmoid_experts(keys) | hybrids.nemotron_settings(keys, tensors)


def _deepseek(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """Older files have the sizes of the expanded heads under the usual keys. Some lack the router's kind."""
    if not any("exp_probs_b" in name for name in tensors):
        raise StartupError("a deepseek2 model whose router is not a sigmoid is not supported")
    rotary_dim = keys.integer("rope.dimension_count")
    return _sigmoid_experts(keys) | {
        "model_type": "deepseek_v3",
        "partial_rotary_factor": 1,
        "q_lora_rank": keys.integer("attention.q_lora_rank", 0),
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": keys.integer("attention.key_length_mla", keys.integer("attention.key_length")) - rotary_dim,
        "v_head_dim": keys.integer("attention.value_length_mla", keys.integer("attention.value_length")),
    }


def _multipliers(keys: HeaderKeys) -> HFConfig:
    return {
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "attention_multiplier": keys.number("attention.scale"),
        "logits_scaling": keys.number("logit_scale"),
    }


def _phi3(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return {
        "model_type": "phi3",
        "sliding_window": keys.integer("attention.sliding_window", 0),
        "original_max_position_embeddings": keys.integer("rope.scaling.original_context_length", 4096),
    }


def _olmo(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """OLMo 2 is OLMo 3 with no window."""
    window = keys.integer("attention.sliding_window", 0)
    types = layer_types(keys, period=4 if window else 1)
    return {"model_type": "olmo3", "sliding_window": window, "layer_types": types}


def _gpt_oss(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return _experts(keys, "num_local_experts") | {
        "model_type": "gpt_oss",
        "sliding_window": keys.integer("attention.sliding_window"),
        "layer_types": layer_types(keys, period=2),
    }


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


def _smollm3(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return {"model_type": "smollm3"}


def _qwen3_5(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    return delta_net_settings(keys, tensors) | {"model_type": "qwen3_5_text"}


def _qwen3_5_moe(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    own = {
        "model_type": "qwen3_5_moe_text",
        "shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
    }
    return _qwen3_moe(keys, tensors) | delta_net_settings(keys, tensors) | own


def _qwen3_next(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    """Its first files kept the packed projection."""
    return _qwen3_5_moe(keys, tensors) | {"model_type": "qwen3_next", "packs_qkvz": "blk.0.ssm_in.weight" in tensors}


def _glm4_moe(keys: HeaderKeys, tensors: Collection[str]) -> HFConfig:
    if keys.integer("expert_gating_func", 0) not in (0, _SIGMOID_GATING):
        raise StartupError("a glm4moe model whose router is not a sigmoid is not supported")
    return _sigmoid_experts(keys) | {
        "model_type": "glm4_moe",
        "attention_bias": _has_qkv_bias(tensors),
        "use_qk_norm": "blk.0.attn_q_norm.weight" in tensors,
    }


def _sigmoid_experts(keys: HeaderKeys) -> HFConfig:
    return _experts(keys, "n_routed_experts") | {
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
_DEEPSEEK_NAMES = _GLM_NAMES | {
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in ("q_a", "kv_a")},
}
_QWEN3_5_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    **DELTA_NET_NAMES,
}
_QWEN3_5_MTP = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.shared_head_head": "mtp.lm_head",
}
_PHI3_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_OLMO_NAMES = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GPT_OSS_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
}
_NEMOTRON = GGUFArchitecture(
    hybrids.nemotron_settings,
    hybrids.NEMOTRON_NAMES,
    hybrids.NEMOTRON_ENDS,
    has_sizes_by_layer=True,
    mtp_names=hybrids.NEMOTRON_MTP,
)
_LFM2 = GGUFArchitecture(hybrids.lfm2_settings, hybrids.LFM2_NAMES, hybrids.LFM2_ENDS, has_sizes_by_layer=True)

# By the value of general.architecture.
ARCHITECTURES = {
    "llama": GGUFArchitecture(_llama, _MIXTRAL_NAMES, interleaves_heads=True),
    "qwen2": GGUFArchitecture(_qwen2),
    "qwen3": GGUFArchitecture(_qwen3),
    "qwen3moe": GGUFArchitecture(_qwen3_moe),
    "qwen3next": GGUFArchitecture(_qwen3_next, _QWEN3_5_NAMES, mtp_names=_QWEN3_5_MTP),
    "qwen35": GGUFArchitecture(_qwen3_5, _QWEN3_5_NAMES, tiles_value_heads=True, mtp_names=_QWEN3_5_MTP),
    "qwen35moe": GGUFArchitecture(_qwen3_5_moe, _QWEN3_5_NAMES, tiles_value_heads=True, mtp_names=_QWEN3_5_MTP),
    "smollm3": GGUFArchitecture(_smollm3, interleaves_heads=True),
    "gemma3": GGUFArchitecture(gemma3_settings, GEMMA_NAMES),
    "gemma4": GGUFArchitecture(gemma4_settings, GEMMA_NAMES, has_sizes_by_layer=True),
    "gpt-oss": GGUFArchitecture(_gpt_oss, _GPT_OSS_NAMES),
    "mistral3": GGUFArchitecture(_mistral3, interleaves_heads=True),
    "granite": GGUFArchitecture(_granite, interleaves_heads=True),
    "granitemoe": GGUFArchitecture(_granite, hybrids.GRANITE_NAMES, interleaves_heads=True),
    "granitehybrid": GGUFArchitecture(
        _granite_hybrid, hybrids.GRANITE_NAMES, interleaves_heads=True, has_sizes_by_layer=True
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": replace(_NEMOTRON, settings=_nemotron_moe),
    "lfm2": _LFM2,
    "lfm2moe": _LFM2,
    "deepseek2": GGUFArchitecture(_deepseek, _DEEPSEEK_NAMES),
    "phi3": GGUFArchitecture(_phi3, _PHI3_NAMES),
    "olmo2": GGUFArchitecture(_olmo, _OLMO_NAMES),
    "glm4moe": GGUFArchitecture(_glm4_moe, _GLM_NAMES),
}


def find_architecture(keys: HeaderKeys) -> tuple[GGUFArchitecture, HeaderKeys]:
    """With the keys under its name."""
    if (kind := keys.text("general.type", "model")) != "model":
        raise StartupError(f"it is not a model: its general.type is {kind!r:.60}")
    if keys.under("prism.hadamard").as_dict():
        raise StartupError("its weights are folded with a Hadamard transform, which is not supported")
    name = keys.text("general.architecture")
    if name not in ARCHITECTURES:
        raise StartupError(f"the architecture {name!r:.60} is not supported; these are: {', '.join(ARCHITECTURES)}")
    return ARCHITECTURES[name], keys.under(name)
