"""MiMo: Qwen2 with MTP modules."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, ModelConfig, MTPConfig
from .hf_config import read_attention, read_model, read_num_mtp_modules
from .llama import LlamaForCausalLM, llama_settings
from .qwen2 import QWEN_DEFAULTS, qwen_layers


class MiMoForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(QWEN_DEFAULTS | hf_config)
        layers = qwen_layers(config, read_attention(config, qkv_bias=True))
        prefixes = [f"model.mtp_layers.{index}" for index in range(read_num_mtp_modules(config))]
        mtp = MTPConfig(
            layers=tuple(replace(layers[-1], prefix=prefix) for prefix in prefixes),
            embedding_norm="token_layernorm",
            state_norm="hidden_layernorm",
            projection="input_proj",
            final_norm="final_layernorm",
            state_first=True,
            zeroes_first_embedding=True,
        )
        return read_model(config, layers, mtp)
