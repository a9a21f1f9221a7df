"""Mistral: Llama with a sliding window."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig
from ..core.errors import StartupError
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


class MistralForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        if config.get("layer_types"):
            raise StartupError("Mistral models with layer_types (Ministral) are not supported")
        attention = replace(read_attention(config), window=config["sliding_window"] or 0)
        mlp = MLPConfig(intermediate_size=config["intermediate_size"])
        return read_model(config, [llama_layer(index, attention, mlp) for index in range(config["num_hidden_layers"])])
