"""SmolLM3: Llama with no rotation in some of its layers."""

from dataclasses import replace

from ..checkpoint.model_config import HFConfig, MLPConfig, ModelConfig
from .hf_config import read_attention, read_model
from .llama import LlamaForCausalLM, llama_layer, llama_settings

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
    "no_rope_layer_interval": 4,
}


class SmolLM3ForCausalLM(LlamaForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        attention = read_attention(config, qkv_bias=config["attention_bias"], output_bias=config["attention_bias"])
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], bias=config["mlp_bias"])
        indices = range(config["num_hidden_layers"])
        # Whatever its name suggests, a 1 in this list stands for a layer that rotates.
        rotates = config.get("no_rope_layers") or [(index + 1) % config["no_rope_layer_interval"] for index in indices]
        slides = [config.get("use_sliding_window") and not rotating for rotating in rotates]
        if layer_types := config.get("layer_types"):
            slides = [layer_type == "sliding_attention" for layer_type in layer_types]
        layers = []
        for index, (rotating, sliding) in enumerate(zip(rotates, slides, strict=False)):
            rope = attention.rope if rotating else attention.rope.unrotated()
            window = (config.get("sliding_window") or 0) if sliding else 0
            layers.append(llama_layer(index, replace(attention, rope=rope, window=window), mlp))
        return read_model(config, layers)
