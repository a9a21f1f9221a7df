"""Llama, and the pre-norm layer that the families after it reuse."""

from torch import Tensor

from ..checkpoint.model_config import (
    AttentionConfig,
    HFConfig,
    LayerConfig,
    MLPConfig,
    ModelConfig,
    MoEConfig,
)
from ..checkpoint.recurrent_config import RecurrentConfig
from ..core.errors import StartupError
from ..layers.decoder_layer import build_attention
from ..layers.embedding import load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.moe import build_mlp
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .hf_config import check_sizes, read_attention, read_model

_DEFAULTS = {
    "attention_bias": False,
    "mlp_bias": False,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
}


class LlamaBlock:
    """All of a layer but the norm of its input, which EAGLE's first layer lacks."""

    mlp_norm_name = "post_attention_layernorm"

    def __init__(
        self, model: ModelConfig, config: LayerConfig, loader: WeightLoader, input_size: int | None = None
    ) -> None:
        assert config.attention and config.mlp
        prefix = config.prefix
        self.attention = build_attention(model, config.attention, prefix, loader, input_size)
        self._mlp_norm = hidden_norm(f"{prefix}.{self.mlp_norm_name}", model, loader)
        self.mlp = build_mlp(model, config.mlp, prefix, loader)

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        x = self._mlp_norm(residual, self.attention.forward(x, batch))
        return self.mlp.forward(x, batch)


class LlamaDecoderLayer(LlamaBlock):
    input_norm_name = "input_layernorm"

    def __init__(
        self, model: ModelConfig, config: LayerConfig, loader: WeightLoader, input_size: int | None = None
    ) -> None:
        self.input_norm = hidden_norm(f"{config.prefix}.{self.input_norm_name}", model, loader)
        super().__init__(model, config, loader, input_size)


class LlamaForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        layers = [LlamaDecoderLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.norm", model, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(hf_config)
        attention = read_attention(config, qkv_bias=config["attention_bias"], output_bias=config["attention_bias"])
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], bias=config["mlp_bias"])
        return read_model(config, [llama_layer(index, attention, mlp) for index in range(config["num_hidden_layers"])])


def llama_settings(hf_config: HFConfig) -> HFConfig:
    """Checked, and with transformers' defaults for Llama where keys are missing."""
    config = _DEFAULTS | hf_config
    if config["hidden_act"] not in ("silu", "swish"):
        raise StartupError(f"the activation {config['hidden_act']!r} is not supported, only silu")
    check_sizes(config)
    return config


def llama_layer(index: int, attention: AttentionConfig | RecurrentConfig, mlp: MLPConfig | MoEConfig) -> LayerConfig:
    return LayerConfig(f"model.layers.{index}", attention, mlp)
