"""Gemma 3: a norm after each sublayer too, and five windowed layers, with a rope of their own, to each full one."""

from dataclasses import replace

import torch
from torch import Tensor

from ..checkpoint.model_config import HFConfig, LayerConfig, MLPConfig, ModelConfig, MoEConfig
from ..core.errors import StartupError
from ..layers.decoder_layer import build_attention
from ..layers.embedding import load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.mlp import MLP
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .hf_config import check_sizes, read_attention, read_model, sliding_layers, with_rope_of
from .llama import llama_layer

GEMMA_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window_pattern": 6,
}
_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "norm_offset": 1.0,  # a GGUF file has added it already
}


class GemmaDecoderLayer:
    def __init__(self, model: ModelConfig, config: LayerConfig, loader: WeightLoader) -> None:
        assert config.attention and config.mlp
        prefix = config.prefix
        self.input_norm = hidden_norm(f"{prefix}.input_layernorm", model, loader)
        self.attention = build_attention(model, config.attention, prefix, loader)
        self._attention_output_norm = hidden_norm(f"{prefix}.post_attention_layernorm", model, loader)
        self._mlp_norm = hidden_norm(f"{prefix}.pre_feedforward_layernorm", model, loader)
        dense = config.mlp.shared_expert if isinstance(config.mlp, MoEConfig) else config.mlp
        assert dense is not None
        self.mlp = MLP(model, dense, prefix, loader)
        self._mlp_output_norm = hidden_norm(f"{prefix}.post_feedforward_layernorm", model, loader)

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor | None:
        update = self._attention_output_norm(self.attention.forward(x, batch))
        x = self._mlp_norm(residual, update)
        return self._mlp_output_norm(self._feed_forward(x, residual, batch))

    def _feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        return self.mlp.forward(x, batch)


class Gemma3ForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        if loader.dtype == torch.float16 and loader.ops.device.type == "cuda":  # a CPU's activations are float32
            raise StartupError("Gemma 3 overflows float16; set dtype to bfloat16")
        embedding, head = load_embedding_and_head(model, loader)
        layers = [GemmaDecoderLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.norm", model, loader)
        scale = root_in_dtype(model.hidden_size, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head, input_scale=scale)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = gemma_settings(_DEFAULTS | hf_config)
        bias = config["attention_bias"]
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], activation="gelu")
        layers = []
        for index, slides in enumerate(sliding_layers(config, config["sliding_window_pattern"])):
            own = with_rope_of(config, slides, config["rope_local_base_freq"])
            attention = read_attention(own, qkv_bias=bias, output_bias=bias, qk_norm=True)
            window = (config["sliding_window"] or 0) if slides else 0
            attention = replace(
                attention, window=window, scale=config["query_pre_attn_scalar"] ** -0.5, looks_ahead=True
            )
            layers.append(llama_layer(index, attention, mlp))
        cap = config.get("final_logit_softcapping") or 0.0
        return replace(read_model(config, layers), norm_offset=config["norm_offset"], logit_cap=cap)


def gemma_settings(config: HFConfig) -> HFConfig:
    if config["hidden_activation"] != "gelu_pytorch_tanh":
        raise StartupError(f"the activation {config['hidden_activation']!r} is not supported, only gelu_pytorch_tanh")
    check_sizes(config)
    return config


def root_in_dtype(size: int, loader: WeightLoader) -> float:
    """What Gemma multiplies an embedding by. It was rounded so in training."""
    return torch.tensor(size**0.5, dtype=loader.dtype).item()
