"""The memory that a model needs, told from its description before any weights are fetched."""

import math
from typing import NamedTuple

from ..core.config import EngineConfig
from .checkpoint import Checkpoint
from .model_config import AttentionConfig, LatentAttentionConfig, ModelConfig, MoEConfig


class Footprint(NamedTuple):
    """In bytes, over all ranks."""

    weights: int
    kv_per_token: int  # in the layers that keep every token
    per_request: int  # at most, in windowed and recurrent layers

    def total(self, num_tokens: int) -> int:
        """With one request of this length."""
        return self.weights + self.per_request + num_tokens * self.kv_per_token


def footprint_of(checkpoint: Checkpoint, reads_fp8: bool) -> Footprint:
    model = checkpoint.model_config
    item_size = 4 if model.dtype == "float32" else 2
    kv_per_token = 0
    per_request = 0
    for attention in (layer.attention for layer in model.layers if layer.attention):
        if not isinstance(attention, AttentionConfig):
            spec = attention.state_spec
            per_request += 4 * spec.num_kv_heads * spec.group * spec.value_dim * (spec.key_dim + spec.conv_size - 1)
        elif attention.window:
            per_request += min(attention.window, checkpoint.max_model_len) * _kv_size(attention) * item_size
        else:
            kv_per_token += _kv_size(attention) * item_size
    unquantized = num_parameters(model) * item_size
    is_widened = checkpoint.quant_config and checkpoint.quant_config.kept_as == "fp8" and not reads_fp8
    weights = unquantized if is_widened else _stored_size(checkpoint) or unquantized
    return Footprint(weights, kv_per_token, per_request)


def bits_of_a_weight(config: EngineConfig, checkpoint: Checkpoint) -> float:
    """On average, as the model is loaded."""
    if config.rounding != "none":
        return 4.5 if config.rounding == "int4" else 8
    return 8 * footprint_of(checkpoint, reads_fp8=True).weights / num_parameters(checkpoint.model_config)


def num_parameters(model: ModelConfig) -> int:
    """In the decoder's matrices, which is nearly all."""
    if model.is_foreign:
        return model.foreign_parameters
    mixtures = [layer.mlp for layer in model.layers if isinstance(layer.mlp, MoEConfig)]
    in_experts = sum(mlp.num_experts * _expert_size(mlp, model.hidden_size) for mlp in mixtures)
    table_width = (1 if model.tied_embeddings else 2) * model.hidden_size
    table_width += model.num_layers * model.hf_config.get("hidden_size_per_layer_input", 0)
    return sum(map(math.prod, model.projections.values())) + in_experts + model.vocab_size * table_width


def _expert_size(mlp: MoEConfig, hidden_size: int) -> int:
    return (2 if mlp.activation == "relu2" else 3) * mlp.intermediate_size * (mlp.latent_size or hidden_size)


def _kv_size(attention: AttentionConfig) -> int:
    if isinstance(attention, LatentAttentionConfig):
        return attention.head_dim
    return 0 if attention.kv_source else 2 * attention.num_kv_heads * attention.head_dim


def _stored_size(checkpoint: Checkpoint) -> int:
    """0 if only a download would tell."""
    if checkpoint.gguf or (checkpoint.is_local and any(checkpoint.folder.glob("model*.safetensors"))):
        return sum(file.stat().st_size for file in checkpoint.weight_files())
    match checkpoint.optional_json("model.safetensors.index.json"):
        case {"metadata": {"total_size": int(size)}}:
            return size
    return 0
