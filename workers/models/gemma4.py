"""Gemma 4: Gemma 3's layer with two head sizes, and by its size shared KV, per-layer embeddings or experts."""

import math
from dataclasses import replace

from torch import Tensor

from ..checkpoint.model_config import AttentionConfig, HFConfig, LayerConfig, MLPConfig, ModelConfig, MoEConfig
from ..core.errors import StartupError
from ..layers.embedding import VocabParallelEmbedding, load_embedding_and_head
from ..layers.forward_batch import ForwardBatch
from ..layers.linear import ReplicatedLinear
from ..layers.moe import FusedMoE
from ..layers.norm import RMSNorm, hidden_norm
from ..layers.weight_loader import WeightLoader
from .decoder import Decoder
from .gemma3 import GEMMA_DEFAULTS, GemmaDecoderLayer, gemma_settings, root_in_dtype
from .hf_config import read_attention, read_model, sliding_layers, with_rope_of
from .llama import llama_layer

_DEFAULTS = GEMMA_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "pad_token_id": 0,
    "sliding_window": 512,
    "global_head_dim": 512,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "num_kv_shared_layers": 0,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}


class Gemma4DecoderLayer(GemmaDecoderLayer):
    def __init__(self, model: ModelConfig, index: int, loader: WeightLoader) -> None:
        config = model.layers[index]
        super().__init__(model, config, loader)
        prefix = config.prefix
        self._ops = loader.ops
        self._index = index
        self._scalar = loader.vector(f"{prefix}.layer_scalar", 1).item()
        self._experts = _Experts(model, config.mlp, prefix, loader) if isinstance(config.mlp, MoEConfig) else None
        self._has_own_input = bool(size := model.hf_config["hidden_size_per_layer_input"])
        if self._has_own_input:
            self._input_gate = ReplicatedLinear(f"{prefix}.per_layer_input_gate", model.hidden_size, size, loader)
            self._input_projection = ReplicatedLinear(f"{prefix}.per_layer_projection", size, model.hidden_size, loader)
            self._own_input_norm = hidden_norm(f"{prefix}.post_per_layer_input_norm", model, loader)

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> None:
        """The scalar is for the whole residual, so no update is left over."""
        update = super().forward(x, residual, batch)
        if self._has_own_input:
            assert batch.layer_inputs is not None
            self._ops.add_and_scale(residual, update, 1.0)
            own_input = batch.layer_inputs[self._index]
            self._ops.mul_gates(own_input, self._input_gate(residual), gelu=True)
            update = self._own_input_norm(self._input_projection(own_input))
        self._ops.add_and_scale(residual, update, self._scalar)

    def _feed_forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        dense = self.mlp.forward(x, batch)
        return self._experts.add_to(dense, residual, batch) if self._experts else dense


class _Experts:
    """They work beside the dense MLP. The router and they each norm the residual in their own way."""

    def __init__(self, model: ModelConfig, config: MoEConfig, prefix: str, loader: WeightLoader) -> None:
        self._ops = loader.ops
        self._eps = model.norm_eps
        self._router_scale = loader.vector(f"{prefix}.router.scale", model.hidden_size) * model.hidden_size**-0.5
        self._input_norm = hidden_norm(f"{prefix}.pre_feedforward_layernorm_2", model, loader)
        self._moe = FusedMoE(model, replace(config, shared_expert=None), prefix, loader)
        self._dense_output_norm = hidden_norm(f"{prefix}.post_feedforward_layernorm_1", model, loader)
        self._output_norm = hidden_norm(f"{prefix}.post_feedforward_layernorm_2", model, loader)

    def add_to(self, dense: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        router_input = self._ops.add_rms_norm(residual, None, self._router_scale, self._eps)
        out = self._output_norm(self._moe.forward(self._input_norm(residual), batch, router_input))
        self._ops.add_and_scale(out, self._dense_output_norm(dense), 1.0)
        return out


class _PerLayerEmbedding:
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        self._ops = loader.ops
        self._size = model.hf_config["hidden_size_per_layer_input"]
        width = model.num_layers * self._size
        vocab_size = model.hf_config["vocab_size_per_layer_input"]
        self._table = VocabParallelEmbedding("model.embed_tokens_per_layer", vocab_size, width, loader)
        self._table_scale = root_in_dtype(self._size, loader)
        self._projection = ReplicatedLinear("model.per_layer_model_projection", model.hidden_size, width, loader)
        self._projection_scale = model.hidden_size**-0.5
        self._norm = RMSNorm("model.per_layer_projection_norm", self._size, model.norm_eps, loader)

    def __call__(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[layers, rows, size]"""
        looked_up = self._table.embed(tokens).view(-1, self._size)
        self._ops.add_and_scale(looked_up, None, self._table_scale)
        projected = self._projection(embedded)
        self._ops.add_and_scale(projected, None, self._projection_scale)
        inputs = self._norm(projected.view(-1, self._size))
        self._ops.add_and_scale(inputs, looked_up, math.sqrt(0.5))
        return inputs.view(len(tokens), -1, self._size).transpose(0, 1).contiguous()


class Gemma4ForCausalLM(Decoder):
    def __init__(self, model: ModelConfig, loader: WeightLoader) -> None:
        embedding, head = load_embedding_and_head(model, loader)
        self._per_layer = _PerLayerEmbedding(model, loader) if model.hf_config["hidden_size_per_layer_input"] else None
        layers = [Gemma4DecoderLayer(model, index, loader) for index in range(model.num_layers)]
        norm = hidden_norm("model.norm", model, loader)
        scale = root_in_dtype(model.hidden_size, loader)
        super().__init__(model, loader, embedding=embedding, layers=layers, norm=norm, head=head, input_scale=scale)

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        config = gemma_settings(_DEFAULTS | hf_config)
        slides = [*sliding_layers(config, config["sliding_window_pattern"])[:-1], False]  # as transformers insists
        num_unshared = len(slides) - config["num_kv_shared_layers"]
        donors = {sliding: index for index, sliding in enumerate(slides[:num_unshared])}
        if donors.keys() != set(slides):
            raise StartupError("config.json's num_kv_shared_layers leaves a type of layer with no KV to share")
        layers: list[LayerConfig] = []
        for index, sliding in enumerate(slides):
            attention = _attention(config, index, sliding)
            is_shared = index >= num_unshared
            if is_shared:
                attention = replace(attention, kv_source=f"{layers[donors[sliding]].prefix}.{attention.name}")
            layers.append(llama_layer(index, attention, _mlp(config, is_shared)))
        return replace(read_model(config, layers), logit_cap=config.get("final_logit_softcapping") or 0.0)

    def _prepare(self, embedded: Tensor, batch: ForwardBatch) -> ForwardBatch:
        batch = super()._prepare(embedded, batch)
        if self._per_layer is None:
            return batch
        assert batch.tokens is not None
        tokens = batch.tokens
        if batch.images:
            tokens = tokens.index_fill(0, batch.images.rows.long(), self.model_config.hf_config["pad_token_id"])
        return replace(batch, layer_inputs=self._per_layer(tokens, embedded))


class Gemma4UnifiedForCausalLM(Gemma4ForCausalLM):
    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        defaults = {"sliding_window": 1024, "max_position_embeddings": 262144, "use_bidirectional_attention": "vision"}
        return Gemma4ForCausalLM.describe(defaults | hf_config | {"hidden_size_per_layer_input": 0})


def _attention(config: HFConfig, index: int, slides: bool) -> AttentionConfig:
    values_are_keys = bool(config.get("attention_k_eq_v")) and not slides
    own = with_rope_of(config, slides, 1e4)
    if "per_layer_config" in config:  # as newer releases of transformers save the full layers' sizes
        own |= {int(layer): sizes for layer, sizes in (config["per_layer_config"] or {}).items()}.get(index, {})
    elif not slides:
        own["head_dim"] = config["global_head_dim"]
        if values_are_keys and config.get("num_global_key_value_heads"):
            own["num_key_value_heads"] = config["num_global_key_value_heads"]
    if images_look_ahead := own.get("use_bidirectional_attention") == "vision":  # text is causal
        own["use_bidirectional_attention"] = None
    bias = config["attention_bias"]
    attention = read_attention(own, qkv_bias=bias, output_bias=bias, qk_norm=True)
    window = config["sliding_window"] if slides else 0
    attention = replace(attention, window=window, looks_ahead=slides and images_look_ahead)
    return replace(attention, scale=1.0, value_norm=True, values_are_keys=values_are_keys)


def _mlp(config: HFConfig, shares_kv: bool) -> MLPConfig | MoEConfig:
    is_wide = shares_kv and config.get("use_double_wide_mlp")
    dense = MLPConfig(intermediate_size=config["intermediate_size"] * (2 if is_wide else 1), activation="gelu")
    if not config.get("enable_moe_block"):
        return dense
    return MoEConfig(
        num_experts=config["num_experts"],
        intermediate_size=config["moe_intermediate_size"],
        top_k=config["top_k_experts"],
        activation="gelu",
        shared_expert=dense,
        name="",
        router_name="router.proj",
        expert_scales_name="router.per_expert_scale",
    )
