"""gpt-oss: attention with sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, ModelConfig, MoEConfig
from ..core.errors import StartupError
from .hf_config import read_attention, read_model, sliding_layers
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
    "attention_bias": True,
    "sliding_window": 128,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
}


class GptOssForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        if config["swiglu_alpha"] != _DEFAULTS["swiglu_alpha"]:
            raise StartupError(f"a swiglu_alpha of {config['swiglu_alpha']} is not supported")
        bias = config["attention_bias"]
        full = replace(read_attention(config, qkv_bias=bias, output_bias=bias), sinks=True)
        windowed = replace(full, window=config["sliding_window"] or 0)
        moe = MoEConfig(
            num_experts=config["num_local_experts"],
            intermediate_size=config["intermediate_size"],
            top_k=config["num_experts_per_tok"],
            biases_logits=True,
            activation="clamped_swiglu",
            activation_limit=float(config["swiglu_limit"]),
            bias=True,
            router_name="router",
        )
        slides = enumerate(sliding_layers(config, period=2))
        return read_model(config, [llama_layer(index, windowed if sliding else full, moe) for index, sliding in slides])
