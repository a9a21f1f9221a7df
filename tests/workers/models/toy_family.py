"""A family that shares no layer with Llama.

It has norms after its sublayers too, all stored as differences from 1; GELU; a scale for attention and one for the
embedding; other tensor names; and two kinds of layer, with heads of different sizes.
"""

from dataclasses import replace

from outrider.workers.checkpoint.model_config import LayerConfig, MLPConfig
from outrider.workers.core.errors import StartupError
from outrider.workers.layers.attention import Attention
from outrider.workers.layers.embedding import load_embedding_and_head
from outrider.workers.layers.mlp import MLP
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.models.decoder import Decoder
from outrider.workers.models.hf_config import check_sizes, read_attention, read_model


def toy_norm(name, model, loader):
    return RMSNorm(name, model.hidden_size, model.norm_eps, loader, offset=1.0)


class ToyDecoderLayer:
    def __init__(self, model, config, loader):
        prefix = config.prefix
        self.input_norm = toy_norm(f"{prefix}.before_attn", model, loader)
        self.attention = Attention(model, config.attention, prefix, loader)
        self._attention_output_norm = toy_norm(f"{prefix}.after_attn", model, loader)
        self._mlp_norm = toy_norm(f"{prefix}.before_ffn", model, loader)
        self.mlp = MLP(model, config.mlp, prefix, loader)
        self._mlp_output_norm = toy_norm(f"{prefix}.after_ffn", model, loader)

    def forward(self, x, residual, batch):
        update = self._attention_output_norm(self.attention.forward(x, batch))
        x = self._mlp_norm(residual, update)
        return self._mlp_output_norm(self.mlp.forward(x, batch))


class ToyForCausalLM(Decoder):
    def __init__(self, model, loader):
        embedding, head = load_embedding_and_head(model, loader)
        layers = [ToyDecoderLayer(model, layer, loader) for layer in model.layers]
        norm = toy_norm("last_norm", model, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head)
        self._embedding_scale = model.hf_config["embedding_scale"]

    def forward(self, hidden, batch, tap_layers=()):
        return super().forward(hidden.mul_(self._embedding_scale), batch, tap_layers)

    @staticmethod
    def describe(hf_config):
        config = {"rms_norm_eps": 1e-6, "max_position_embeddings": 256, "embedding_scale": 1.0} | hf_config
        check_sizes(config)
        if unknown := set(config["layer_types"]) - {"local", "global"}:
            raise StartupError(f"the layer types {sorted(unknown)} are not supported")
        shared = {"scale": config["attention_scale"], "name": "attn", "projection_names": ("wq", "wk", "wv", "wo")}
        wide_heads = {"head_dim": config["global_head_dim"], "num_key_value_heads": config["num_global_kv_heads"]}
        attentions = {
            "local": replace(read_attention(config), window=config["sliding_window"], **shared),
            "global": replace(read_attention(config | wide_heads), **shared),
        }
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], activation="gelu", name="ffn")
        layers = [
            LayerConfig(f"blocks.{index}", attentions[layer_type], mlp)
            for index, layer_type in enumerate(config["layer_types"])
        ]
        return replace(read_model(config, layers), embedding_name="tokens", head_name="unembed")
