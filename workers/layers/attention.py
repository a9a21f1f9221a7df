"""Grouped-query attention with rotary positions, split over a TP group by head."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.interface import QKNorm
from ...parallel.layout import scaled, shard_heads
from ..checkpoint.model_config import AttentionConfig, ModelConfig
from ..core.cache_spec import AttentionSpec
from .forward_batch import ForwardBatch
from .linear import JoinedColumnParallelLinear, Linear, MergedColumnParallelLinear, RowParallelLinear
from .qk_norm import NormAcrossHeads
from .weight_loader import Partition, WeightLoader


class Attention:
    def __init__(
        self,
        model: ModelConfig,
        config: AttentionConfig,
        prefix: str,
        loader: WeightLoader,
        input_size: int | None = None,
        norm_offset: float = 0.0,
    ) -> None:
        """`prefix` is the layer's. `input_size` defaults to the hidden size. `norm_offset` is as in `RMSNorm`."""
        self.name = f"{prefix}.{config.name}"
        self.cache_name = config.kv_source or self.name
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._config = config
        head_dim = config.head_dim
        self.cache_spec = AttentionSpec(config.num_kv_heads, head_dim, loader.dtype_name, config.window)
        self._cos_sin = loader.rotary_tables.cos_sin(config.rope, loader.max_length, loader.ops.device)

        heads, kv_heads = shard_heads(config.num_heads, config.num_kv_heads, self._tp.rank, self._tp.size)
        query_part = Partition(config.num_heads * head_dim, scaled(heads, head_dim))
        kv_part = Partition(config.num_kv_heads * head_dim, scaled(kv_heads, head_dim))
        self._qkv_proj = self._load_qkv(input_size or model.hidden_size, query_part, kv_part, loader)
        output = f"{self.name}.{config.projection_names[-1]}"
        self._o_proj = RowParallelLinear(output, query_part, model.hidden_size, loader, config.output_bias)
        self._num_gates = len(query_part.part) if config.output_gate else 0
        self.linears = [self._qkv_proj, self._o_proj]

        self._qk_norm = self._load_qk_norm(model.norm_eps, norm_offset, loader) if config.qk_norm else None
        self._norm_across_heads = None
        if config.qk_norm_across_heads:
            self._norm_across_heads = NormAcrossHeads(self.name, config, model.norm_eps, loader)
        self._sinks = loader.vector(f"{self.name}.sinks", config.num_heads, heads) if config.sinks else None
        self._query_factors = None
        if config.query_growth:
            self._query_factors = loader.rotary_tables.growth(
                *config.query_growth, loader.max_length, loader.ops.device
            )
        if config.kv_source:  # a checkpoint may still have them
            unused = (*config.projection_names[1:3], config.qk_norm_names[1])
            loader.weights.leave(*(f"{self.name}.{name}." for name in unused))

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ops = self._ops
        config = self._config
        cache, index = batch.cache.layers[self.cache_name]
        layout = batch.layout
        cos_sin, rotary_layout = batch.rotations or (self._cos_sin, layout)
        if config.window and batch.window_layout:
            layout = batch.window_layout
            rotary_layout = replace(layout, positions=rotary_layout.positions) if batch.rotations else layout
        if config.looks_ahead and batch.last_keys is not None:
            layout = replace(layout, last_keys=batch.last_keys)
        qkv = self._qkv_proj(x, batch.adapters)
        gates = None
        if self._num_gates:
            gates, qkv = qkv.tensor_split([self._num_gates], 1)
        if self._norm_across_heads:
            self._norm_across_heads(qkv)
        queries = ops.rotate_and_store(qkv, cos_sin, self._qk_norm, rotary_layout, cache, index, not config.kv_source)
        if batch.num_context_rows:
            queries = queries[batch.num_context_rows :]
        if self._query_factors is not None:
            queries.mul_(self._query_factors[layout.positions])
        attended = ops.attend(queries, layout, cache, index, config.window, config.scale, self._sinks)
        if gates is not None:
            ops.mul_gates(attended, gates)
        return self._tp.all_reduce(self._o_proj(attended, batch.adapters))

    def _load_qkv(self, input_size: int, queries: Partition, kv: Partition, loader: WeightLoader) -> Linear:
        config = self._config
        if config.joined_qkv_name:
            name = f"{self.name}.{config.joined_qkv_name}"
            return JoinedColumnParallelLinear(name, input_size, [queries, kv, kv], loader)
        query, key, value, _ = (f"{self.name}.{name}" for name in config.projection_names)
        outputs = {query: _gates_first(queries, config.head_dim) if config.output_gate else queries}
        if config.values_are_keys and not config.kv_source:
            outputs[key] = replace(kv, order=torch.arange(len(kv.part)).repeat(2))
        elif not config.kv_source:
            outputs |= {key: kv, value: kv}
        return MergedColumnParallelLinear(input_size, outputs, loader, config.qkv_bias)

    def _load_qk_norm(self, eps: float, offset: float, loader: WeightLoader) -> QKNorm:
        config = self._config
        names = config.qk_norm_names[:1] if config.kv_source else config.qk_norm_names
        weights = [loader.vector(f"{self.name}.{name}.weight", config.head_dim) + offset for name in names]
        return QKNorm(weights[0], weights[-1], eps, config.value_norm)


def _gates_first(queries: Partition, head_dim: int) -> Partition:
    """The weight has each head's query and then its gate. With all gates first, the queries lie beside the keys."""
    rows = torch.arange(2 * len(queries.part)).view(-1, 2, head_dim)
    return Partition(2 * queries.size, scaled(queries.part, 2), torch.cat([rows[:, 1], rows[:, 0]]).flatten())
