"""Mistral: Llama with a sliding window. Ministral has it in some layers, and Ministral 3 scales queries by position."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig
from ..checkpoint.rope import rope_settings
from .hf_config import read_attention, read_model, sliding_layers
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_MINISTRAL3_DEFAULTS = {
    "max_position_embeddings": 262144,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


class MistralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        full = read_attention(config)
        rope = rope_settings(config)
        if beta := rope.get("llama_4_scaling_beta"):
            full = replace(full, query_growth=(beta, rope["original_max_position_embeddings"]))
        windowed = replace(full, window=config["sliding_window"] or 0)
        mlp = MLPConfig(intermediate_size=config["intermediate_size"])
        slides = enumerate(sliding_layers(config))
        return read_model(config, [llama_layer(index, windowed if sliding else full, mlp) for index, sliding in slides])


class MinistralForCausalLM(MistralForCausalLM):
    pass


class Ministral3ForCausalLM(MistralForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        return MistralForCausalLM.describe(_MINISTRAL3_DEFAULTS | hf_config)
