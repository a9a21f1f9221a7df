"""Qwen2: Llama with biases on queries, keys and values, and an optional window in its later layers."""

from dataclasses import replace

from ..checkpoint.model_config import (
    AttentionConfig,
    HFConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
)
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings

QWEN_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}


class Qwen2ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(QWEN_DEFAULTS | hf_config)
        return read_model(config, qwen_layers(config, read_attention(config, qkv_bias=True)))


def qwen_window(config: HFConfig) -> int:
    return (config["sliding_window"] or 0) if config.get("use_sliding_window") else 0


def qwen_layers(config: HFConfig, attention: AttentionConfig) -> list[LayerConfig]:
    if layer_types := config.get("layer_types"):
        slides = [layer_type == "sliding_attention" for layer_type in layer_types]
    else:
        slides = [index >= config["max_window_layers"] for index in range(config["num_hidden_layers"])]
    windowed = replace(attention, window=qwen_window(config))
    mlp = MLPConfig(intermediate_size=config["intermediate_size"])
    return [llama_layer(index, windowed if sliding else attention, mlp) for index, sliding in enumerate(slides)]
