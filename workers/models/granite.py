"""Granite: Llama with multipliers on its embeddings, its updates, its attention scores and its logits.

Granite 4 puts Mamba-2 in most layers, and may have experts beside its MLP.
"""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..checkpoint.model_config import AttentionConfig, HFConfig, LayerConfig, MLPConfig, ModelConfig, MoEConfig
from ..checkpoint.recurrent_config import Mamba2Config
from ..layers.embedding import load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .hf_config import read_attention, read_model, read_step_limits, recurrent_layers
from .llama import LlamaDecoderLayer, llama_layer, llama_settings

_DEFAULTS = dict.fromkeys(
    ("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"), 1.0
)
_MOE_DEFAULTS = _DEFAULTS | {"num_local_experts": 8, "num_experts_per_tok": 2}
_HYBRID_DEFAULTS = _MOE_DEFAULTS | {
    "shared_intermediate_size": 1024,
    "joins_shared_mlp": True,  # a GGUF file has parted it
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
    "mamba_d_head": "auto",
    "mamba_expand": 2,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
}


class GraniteDecoderLayer(LlamaDecoderLayer):
    def __init__(self, model: ModelConfig, config: LayerConfig, loader: WeightLoader) -> None:
        super().__init__(model, config, loader)
        self._ops = loader.ops
        self._multiplier = float(model.hf_config["residual_multiplier"])

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        update = self.attention.forward(x, batch)
        self._ops.add_and_scale(update, None, self._multiplier)
        update = self.mlp.forward(self._mlp_norm(residual, update), batch)
        self._ops.add_and_scale(update, None, self._multiplier)
        return update


class GraniteForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        layers = [GraniteDecoderLayer(model, layer, loader) for layer in model.layers]
        norm = hidden_norm("model.norm", model, loader)
        scale = float(model.hf_config["embedding_multiplier"])
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head, input_scale=scale)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_DEFAULTS | hf_config)
        mlp = MLPConfig(intermediate_size=config["intermediate_size"], bias=config["mlp_bias"])
        return _describe(config, [_attention(config)] * config["num_hidden_layers"], mlp)


class GraniteMoeForCausalLM(GraniteForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_MOE_DEFAULTS | hf_config)
        return _describe(config, [_attention(config)] * config["num_hidden_layers"], _moe(config, None))


class GraniteMoeHybridForCausalLM(GraniteForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = llama_settings(_HYBRID_DEFAULTS | hf_config)
        attention = _attention(config)
        if config.get("position_embedding_type") != "rope":
            attention = replace(attention, rope=attention.rope.unrotated())
        mixers = [_mamba(config) if recurs else attention for recurs in recurrent_layers(config["layer_types"])]
        shared = MLPConfig(intermediate_size=config["shared_intermediate_size"], name="shared_mlp")
        if config["joins_shared_mlp"]:
            shared = replace(shared, projection_names=("", "", "output_linear"), joined_gate_up_name="input_linear")
        return _describe(config, mixers, _moe(config, shared) if config["num_local_experts"] else shared)


def _describe(
    config: HFConfig, mixers: Sequence[AttentionConfig | Mamba2Config], mlp: MLPConfig | MoEConfig
) -> ModelConfig:
    layers = [llama_layer(index, mixer, mlp) for index, mixer in enumerate(mixers)]
    return replace(read_model(config, layers), logit_scale=1 / config["logits_scaling"])


def _attention(config: HFConfig) -> AttentionConfig:
    attention = read_attention(config, qkv_bias=config["attention_bias"], output_bias=config["attention_bias"])
    return replace(attention, scale=float(config["attention_multiplier"]))


def _mamba(config: HFConfig) -> Mamba2Config:
    head_dim = config["mamba_d_head"]
    if head_dim == "auto":
        head_dim = int(config["mamba_expand"] * config["hidden_size"]) // config["mamba_n_heads"]
    return Mamba2Config(
        num_value_heads=config["mamba_n_heads"],
        num_groups=config["mamba_n_groups"],
        key_dim=config["mamba_d_state"],
        value_dim=head_dim,
        conv_size=config["mamba_d_conv"],
        conv_bias=config["mamba_conv_bias"],
        bias=config["mamba_proj_bias"],
        step_limits=read_step_limits(config),
    )


def _moe(config: HFConfig, shared: MLPConfig | None) -> MoEConfig:
    return MoEConfig(
        num_experts=config["num_local_experts"],
        intermediate_size=config["intermediate_size"],
        top_k=config["num_experts_per_tok"],
        shared_expert=shared,
        name="block_sparse_moe",
        router_name="router.layer",
    )
