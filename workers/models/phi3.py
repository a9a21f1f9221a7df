"""Phi-3, Phi-4 and Phi-4-mini: Llama with its projections stored joined, a partial rotation and LongRoPE."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


class Phi3ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        if (scaling := config.get("rope_scaling") or {}).get("type") in ("su", "yarn"):  # LongRoPE's earlier names
            config["rope_scaling"] = scaling | {"rope_type": "longrope"}
        attention = read_attention(config, partial_rotary=True)
        window = config.get("sliding_window") or 0
        if window >= attention.rope.context_length:
            window = 0
        attention = replace(attention, window=window, joined_qkv_name="qkv_proj")
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], joined_gate_up_name="gate_up_proj")
        return read_model(config, [llama_layer(index, attention, mlp) for index in range(config["num_hidden_layers"])])
