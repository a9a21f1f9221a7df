"""GLM-4.5: partial rotation, a sigmoid router beside a shared expert, and MTP modules stored as further layers."""

from ..checkpoint.model_config import AttentionConfig, HFConfig, MLPConfig, ModelConfig, MoEConfig, MTPConfig
from .hf_config import read_attention, read_model, read_num_mtp_modules
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.0,
    "num_nextn_predict_layers": 1,
}


class Glm4MoeForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        attention = read_attention(
            config, qkv_bias=config["attention_bias"], qk_norm=bool(config.get("use_qk_norm")), partial_rotary=True
        )
        return describe_with_mtp(config, attention)


def describe_with_mtp(config: HFConfig, attention: AttentionConfig) -> ModelConfig:
    """DeepSeek-V3's arrangement: a few dense layers, then those with experts, and then the MTP modules."""
    dense = MLPConfig(intermediate_size=config["intermediate_size"])
    moe = sigmoid_moe(config)
    num_layers = config["num_hidden_layers"]
    is_dense = [index < config["first_k_dense_replace"] for index in range(num_layers)]
    if config.get("mlp_layer_types"):
        is_dense = [kind == "dense" for kind in config["mlp_layer_types"]]
    layers = [llama_layer(index, attention, dense if own else moe) for index, own in enumerate(is_dense)]
    mtp_indices = range(num_layers, num_layers + read_num_mtp_modules(config))
    mtp = MTPConfig(
        layers=tuple(llama_layer(index, attention, moe) for index in mtp_indices),
        embedding_norm="enorm",
        state_norm="hnorm",
        projection="eh_proj",
        final_norm="shared_head.norm",
        copies=("embed_tokens", "shared_head.head"),
    )
    return read_model(config, layers, mtp)


def sigmoid_moe(config: HFConfig) -> MoEConfig:
    shared_size = config["moe_intermediate_size"] * config["n_shared_experts"]
    return MoEConfig(
        num_experts=config["n_routed_experts"],
        intermediate_size=config["moe_intermediate_size"],
        top_k=config["num_experts_per_tok"],
        normalize=config["norm_topk_prob"],
        sigmoid=True,
        scale=float(config["routed_scaling_factor"]),
        groups=config.get("n_group") or 1,
        top_groups=config.get("topk_group") or 1,
        shared_expert=MLPConfig(intermediate_size=shared_size, name="mlp.shared_experts") if shared_size else None,
    )
