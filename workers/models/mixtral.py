"""Mixtral: Mistral with experts in every layer."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, ModelConfig, MoEConfig
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


class MixtralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        attention = replace(read_attention(config), window=config.get("sliding_window") or 0)
        moe = MoEConfig(
            num_experts=config["num_local_experts"],
            intermediate_size=config["intermediate_size"],
            top_k=config["num_experts_per_tok"],
            name="block_sparse_moe",
            projection_names=("w1", "w3", "w2"),
        )
        return read_model(config, [llama_layer(index, attention, moe) for index in range(config["num_hidden_layers"])])
