"""DeepSeek-V3, and Kimi K2 and GLM-4.7-Flash after it: GLM-4.5's experts and MTP modules, with latent attention."""

import math

from ..checkpoint.model_config import HFConfig, LatentAttentionConfig, ModelConfig
from ..checkpoint.rope import read_rope, rope_settings
from ..core.errors import StartupError
from .glm4_moe import describe_with_mtp
from .llama import LlamaForCausalLM, llama_settings

_DEFAULTS = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 1536,
    "rope_interleave": True,
    "num_nextn_predict_layers": 1,
}
_GLM_DEFAULTS = _DEFAULTS | {
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.8,
    "q_lora_rank": 768,
}
_SIZES = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_MAX_SIZE = 2048


class DeepseekV3ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        if config.get("scoring_func", "sigmoid") != "sigmoid":
            raise StartupError(f"the scoring_func {config['scoring_func']!r} is not supported, only sigmoid")
        return describe_with_mtp(config, _attention(config))


class Glm4MoeLiteForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        return DeepseekV3ForCausalLM.describe(_GLM_DEFAULTS | hf_config)


def _attention(config: HFConfig) -> LatentAttentionConfig:
    for key in _SIZES:
        if not isinstance(config.get(key), int) or not 0 < config[key] <= _MAX_SIZE:
            raise StartupError(f"config.json needs a whole number up to {_MAX_SIZE} for {key}")
    latent_dim, plain_dim, rotary_dim, value_dim = (config[key] for key in _SIZES)
    scale = (plain_dim + rotary_dim) ** -0.5
    scaling = rope_settings(config)
    if scaling.get("mscale_all_dim") and (scaling.get("factor") or 1) > 1:
        scale *= (1 + 0.1 * scaling["mscale_all_dim"] * math.log(scaling["factor"])) ** 2
    return LatentAttentionConfig(
        num_heads=config["num_attention_heads"],
        num_kv_heads=1,
        head_dim=latent_dim + rotary_dim,
        rope=read_rope(config, rotary_dim, partial=False),
        scale=scale,
        qkv_bias=config["attention_bias"],
        output_bias=config["attention_bias"],
        latent_dim=latent_dim,
        plain_dim=plain_dim,
        value_dim=value_dim,
        query_rank=config["q_lora_rank"] or 0,
        rotates_neighbours=bool(config["rope_interleave"]),
    )
