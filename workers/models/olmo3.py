"""OLMo 3: norms only after the sublayers, queries and keys normed across their heads, and YaRN in the full layers."""

from dataclasses import replace

from torch import Tensor

from ..checkpoint.model_config import HFConfig, LayerConfig, MLPConfig, ModelConfig
from ..layers.decoder_layer import build_attention
from ..layers.embedding import load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.moe import build_mlp
from ..layers.norm import NoNorm, hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .hf_config import read_attention, read_model, sliding_layers, with_rope_of
from .llama import llama_layer, llama_settings

_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 500000.0, "sliding_window": 4096}


class Olmo3DecoderLayer:
    def __init__(self, model: ModelConfig, config: LayerConfig, loader: WeightLoader) -> None:
        assert config.attention and config.mlp
        prefix = config.prefix
        self.input_norm = NoNorm(loader)
        self.attention = build_attention(model, config.attention, prefix, loader)
        self._attention_output_norm = hidden_norm(f"{prefix}.post_attention_layernorm", model, loader)
        self.mlp = build_mlp(model, config.mlp, prefix, loader)
        self._mlp_output_norm = hidden_norm(f"{prefix}.post_feedforward_layernorm", model, loader)

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.input_norm(residual, self._attention_output_norm(self.attention.forward(x, batch)))
        return self._mlp_output_norm(self.mlp.forward(x, batch))


class Olmo3ForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        layers = [Olmo3DecoderLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.norm", model, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        bias = config["attention_bias"]
        mlp = MLPConfig(intermediate_size=config["intermediate_size"])
        layers = []
        for index, slides in enumerate(sliding_layers(config, period=4)):
            own = with_rope_of(config, slides, config["rope_theta"])
            attention = read_attention(own, qkv_bias=bias, output_bias=bias)
            window = (config["sliding_window"] or 0) if slides else 0
            layers.append(llama_layer(index, replace(attention, window=window, qk_norm_across_heads=True), mlp))
        return read_model(config, layers)
