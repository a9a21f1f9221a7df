"""The forward pass of every supported family, written against the ops interface."""

import torch
from torch import Tensor

from ...kernels.interface import HeadNorms, KVCache, KVShape, Matrix, Ops, RowLayout
from .architecture import Architecture
from .weights import Weights

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Parameters:
    """Takes parameters from a checkpoint onto the device, in the form that the kernels want."""

    def __init__(self, weights: Weights, ops: Ops, dtype: torch.dtype) -> None:
        self.weights, self.ops, self.dtype = weights, ops, dtype

    def matrix(self, weight: Tensor) -> Matrix:
        return self.ops.prepare_matrix(weight.to(self.dtype))

    def vector(self, name: str, size: int) -> Tensor:
        return self.weights.take(name, size).to(self.ops.device, torch.float32, copy=True)

    def projection(self, prefix: str, outputs: dict[str, int], inputs: int, bias: bool) -> tuple[Matrix, Tensor | None]:
        """One product for all the named projections, which share their input."""
        parts = [self.weights.take(f"{prefix}.{name}.weight", size, inputs) for name, size in outputs.items()]
        biases = [self.vector(f"{prefix}.{name}.bias", size) for name, size in outputs.items() if bias]
        return self.matrix(parts[0] if len(parts) == 1 else torch.cat(parts)), torch.cat(biases) if bias else None


class DecoderLayer:
    def __init__(self, model: Architecture, index: int, parameters: Parameters) -> None:
        self._ops, self._index, self._window, self._eps = parameters.ops, index, model.windows[index], model.norm_eps
        prefix, hidden, inner = f"model.layers.{index}", model.hidden_size, model.intermediate_size
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        queries, keys = model.query_heads * model.head_dim, model.kv_heads * model.head_dim
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        self._attention_norm = parameters.vector(f"{prefix}.input_layernorm.weight", hidden)
        self._qkv = parameters.projection(attention, qkv, hidden, model.qkv_bias)
        self._head_norms = None
        if model.head_norms:
            query, key = (parameters.vector(f"{attention}.{of}_norm.weight", model.head_dim) for of in "qk")
            self._head_norms = HeadNorms(query, key, model.norm_eps)
        self._output = parameters.projection(attention, {"o_proj": hidden}, queries, model.output_bias)
        self._mlp_norm = parameters.vector(f"{prefix}.post_attention_layernorm.weight", hidden)
        self._gate_up = parameters.projection(mlp, {"gate_proj": inner, "up_proj": inner}, hidden, model.mlp_bias)
        self._down = parameters.projection(mlp, {"down_proj": hidden}, inner, model.mlp_bias)

    def forward(
        self, residual: Tensor, update: Tensor | None, cos_sin: Tensor, layout: RowLayout, cache: KVCache
    ) -> Tensor:
        """Takes the previous layer's update to the residual and returns its own, so that each add joins a norm."""
        ops = self._ops
        x = ops.add_rms_norm(residual, update, self._attention_norm, self._eps)
        x = ops.rotate_and_store(ops.linear(x, *self._qkv), cos_sin, self._head_norms, layout, cache, self._index)
        x = ops.attend(x, layout, cache, self._index, self._window)
        x = ops.add_rms_norm(residual, ops.linear(x, *self._output), self._mlp_norm, self._eps)
        return ops.linear(ops.silu_mul(ops.linear(x, *self._gate_up)), *self._down)


class Decoder:
    def __init__(self, model: Architecture, parameters: Parameters, max_model_len: int) -> None:
        self._model, self._ops, self._dtype = model, parameters.ops, parameters.dtype
        self._embedding, self._head = _embedding_and_head(model, parameters)
        self._layers = [DecoderLayer(model, index, parameters) for index in range(len(model.windows))]
        self._norm = parameters.vector("model.norm.weight", model.hidden_size)
        self._cos_sin = torch.from_numpy(model.rope.table(max_model_len)).to(self._ops.device)
        parameters.weights.check_all_taken()

    def kv_shape(self, block_size: int) -> KVShape:
        return KVShape(len(self._layers), self._model.kv_heads, self._model.head_dim, block_size, self._dtype)

    def forward(self, tokens: Tensor, layout: RowLayout, cache: KVCache) -> Tensor:
        residual, update = self._ops.embed(tokens, self._embedding), None
        for layer in self._layers:
            update = layer.forward(residual, update, self._cos_sin, layout, cache)
        return self._ops.add_rms_norm(residual, update, self._norm, self._model.norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._ops.linear(hidden, self._head)


def _embedding_and_head(model: Architecture, parameters: Parameters) -> tuple[Matrix, Matrix]:
    """A tied checkpoint may store either or both. If both and they differ, each is used, as in transformers."""
    names = [_EMBEDDING, _HEAD]
    if model.tied_embeddings:
        names = [name for name in names if name in parameters.weights] or [_EMBEDDING]
    stored = [parameters.weights.take(name, model.vocab_size, model.hidden_size) for name in names]
    embedding = parameters.matrix(stored[0])
    if len(stored) == 1 or (model.tied_embeddings and torch.equal(*stored)):
        return embedding, embedding
    return embedding, parameters.matrix(stored[1])
