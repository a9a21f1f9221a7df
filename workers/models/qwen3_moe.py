"""Qwen3-MoE: Qwen3's attention, with experts in some layers or all."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig, MoEConfig
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings
from .qwen2 import QWEN_DEFAULTS, qwen_window

_DEFAULTS = QWEN_DEFAULTS | {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}


class Qwen3MoeForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        bias = config["attention_bias"]
        attention = read_attention(config, qkv_bias=bias, output_bias=bias, qk_norm=True)
        attention = replace(attention, window=qwen_window(config))
        layers = [
            llama_layer(index, attention, qwen_mlp(config, index)) for index in range(config["num_hidden_layers"])
        ]
        return read_model(config, layers)


def qwen_mlp(config: HFConfig, index: int) -> MLPConfig | MoEConfig:
    num_experts = config.get("num_local_experts", config["num_experts"])
    is_sparse = (index + 1) % config["decoder_sparse_step"] == 0 and index not in (config.get("mlp_only_layers") or ())
    if not (num_experts and is_sparse):
        return MLPConfig(intermediate_size=config["intermediate_size"])
    return MoEConfig(
        num_experts=num_experts,
        intermediate_size=config["moe_intermediate_size"],
        top_k=config["num_experts_per_tok"],
        normalize=bool(config.get("norm_topk_prob")),
    )
