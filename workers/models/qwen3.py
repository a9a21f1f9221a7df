"""Qwen3: Qwen2 with norms on its query and key heads in place of the biases."""

from ..checkpoint.model_config import HFConfig, ModelConfig
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_settings
from .qwen2 import QWEN_DEFAULTS, qwen_layers

_DEFAULTS = QWEN_DEFAULTS | {"head_dim": 128}


class Qwen3ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        bias = config["attention_bias"]
        attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
        return read_model(config, qwen_layers(config, attention))
