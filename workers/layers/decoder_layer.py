"""One decoder layer, on one rank of any layout, written against the ops interface."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import AttentionMetadata, KVShape, QKNorm
from ...parallel.layout import scaled, shard_heads
from ..checkpoint.model_config import ModelConfig
from .kv_cache import ModelCache
from .mlp import DenseMLP, FusedMoE
from .weight_loader import Slice, WeightLoader


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    layout: AttentionMetadata
    cache: ModelCache
    group_rows: int  # the largest batch among the DP ranks that share experts
    adapters: Tensor | None = None  # each row's slot, or -1
    rotations: tuple[Tensor, AttentionMetadata] | None = None  # if they do not follow from the layout's positions


class RMSNorm:
    def __init__(self, name: str, size: int, eps: float, loader: WeightLoader) -> None:
        self._ops = loader.ops
        self._weight = loader.vector(f"{name}.weight", size)
        self._eps = eps

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        """Adds `update` to `residual` in place first, so that each add joins a norm."""
        return self._ops.add_rms_norm(residual, update, self._weight, self._eps)


class DecoderLayer:
    """All of a layer but the norm of its input, which draft heads leave out or do in ways of their own."""

    def __init__(
        self, model: ModelConfig, index: int, prefix: str, cos_sin: Tensor, loader: WeightLoader, inputs: int = 0
    ) -> None:
        """`index` is its place in `model` and in the KV cache. `inputs` is the width that attention reads."""
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._cos_sin = cos_sin
        self._index = index
        self._window = model.windows[index]
        attention = f"{prefix}.self_attn"
        hidden = model.hidden_size
        query_heads, kv_heads = shard_heads(model.query_heads, model.kv_heads, self._tp.rank, self._tp.size)
        queries = Slice(model.query_heads * model.head_dim, scaled(query_heads, model.head_dim))
        keys = Slice(model.kv_heads * model.head_dim, scaled(kv_heads, model.head_dim))
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}

        self._qkv = loader.split_outputs(attention, qkv, inputs or hidden, model.qkv_bias)
        self._head_norms = None
        if model.head_norms:
            query, key = (loader.vector(f"{attention}.{of}_norm.weight", model.head_dim) for of in "qk")
            self._head_norms = QKNorm(query, key, model.norm_eps)
        self._output = loader.split_inputs(f"{attention}.o_proj", hidden, queries, model.output_bias)
        self._mlp_norm = RMSNorm(f"{prefix}.post_attention_layernorm", hidden, model.norm_eps, loader)
        self._mlp = (
            FusedMoE(prefix, hidden, model.mixture, loader)
            if model.mixture and index in model.mixture.layers
            else DenseMLP(f"{prefix}.mlp", hidden, model.intermediate_size, model.mlp_bias, loader)
        )

    def forward(self, x: Tensor, residual: Tensor, inputs: ForwardBatch) -> Tensor:
        """Adds attention over `x` to `residual`, and returns the MLP's update for the next norm to add."""
        ops = self._ops
        tp = self._tp
        layout = inputs.layout
        cache = inputs.cache.kv
        adapters = inputs.adapters
        (cos_sin, places) = inputs.rotations or (self._cos_sin, layout)
        x = ops.rotate_and_store(self._qkv(x, adapters), cos_sin, self._head_norms, places, cache, self._index)
        x = ops.attend(x, layout, cache, self._index, self._window)
        x = self._mlp_norm(residual, tp.all_reduce(self._output(x, adapters)))
        return tp.all_reduce(self._mlp.forward(x, inputs.group_rows, adapters))


def plain_layer(
    model: ModelConfig, index: int, prefix: str, cos_sin: Tensor, loader: WeightLoader
) -> tuple[RMSNorm, DecoderLayer]:
    norm = RMSNorm(f"{prefix}.input_layernorm", model.hidden_size, model.norm_eps, loader)
    return norm, DecoderLayer(model, index, prefix, cos_sin, loader)


def allocate_cache(model: ModelConfig, loader: WeightLoader, num_blocks: int, block_size: int) -> ModelCache:
    _, heads = shard_heads(model.query_heads, model.kv_heads, loader.mesh.tp.rank, loader.mesh.tp.size)
    shape = KVShape(len(model.windows), len(heads), model.head_dim, block_size, loader.dtype, heads.start)
    return ModelCache(loader.ops, shape, num_blocks)
