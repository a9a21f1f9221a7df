"""Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next, split over a TP group by key head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.states import DeltaRule, LinearAttentionWeights, head_columns
from ...parallel.layout import scaled, shard
from ..checkpoint.model_config import ModelConfig
from ..checkpoint.recurrent_config import DeltaNetConfig
from .convolution import load_convolution
from .forward_batch import ForwardBatch
from .kv_cache import state_shape
from .linear import Linear, RowParallelLinear, joined_shard
from .quantization.base import Shard
from .weight_loader import Partition, WeightLoader


class GatedDeltaNet:
    def __init__(self, model: ModelConfig, config: DeltaNetConfig, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        self.name = self.cache_name = name = f"{prefix}.{config.name}"
        self.cache_spec = config.state_spec
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._hidden_size = model.hidden_size
        self._num_heads = config.num_heads
        self._heads = shard(config.num_heads, self._tp.rank, self._tp.size)
        value_width = config.group * config.value_dim
        qkv_widths = (config.key_dim, config.key_dim, value_width)
        self._qkv_size = len(self._heads) * sum(qkv_widths)

        self._z_proj = None
        if config.packs_qkvz:
            self._qkv_proj = Linear([self._shard_by_head("in_proj_qkvz", [*qkv_widths, value_width])], None, loader)
        else:
            self._qkv_proj = Linear([self._shard_by_kind("in_proj_qkv", qkv_widths)], None, loader)
            self._z_proj = Linear([self._shard_by_kind("in_proj_z", [value_width])], None, loader)
        ba = [self._shard_by_kind(f"in_proj_{kind}", [config.group]) for kind in "ba"]
        if config.packs_ba:
            ba = [self._shard_by_head("in_proj_ba", [config.group] * 2)]
        # It is small, and an error in a decay compounds from token to token.
        self._ba_proj = Linear(ba, None, loader, loader.unquantized_method_for(ba[0].name))
        values = Partition(config.num_heads * value_width, scaled(self._heads, value_width))
        self._out_proj = RowParallelLinear(f"{name}.out_proj", values, model.hidden_size, loader, bias=False)
        self.linears = [*filter(None, (self._qkv_proj, self._z_proj, self._ba_proj, self._out_proj))]

        num_value_heads = config.num_heads * config.group
        value_heads = scaled(self._heads, config.group)
        shape = state_shape(self.cache_spec, layers=1, heads=len(self._heads))
        columns = head_columns(shape)
        parts = [Partition(config.num_heads * width, scaled(self._heads, width)) for width in qkv_widths]
        norm = loader.vector(f"{name}.norm.weight", config.value_dim)
        self._weights = LinearAttentionWeights(
            columns=columns.to(self._ops.device),
            conv=load_convolution(f"{name}.conv1d", parts, columns, shape, loader, has_bias=False),
            decay_rates=loader.vector(f"{name}.A_log", num_value_heads, value_heads).exp(),
            dt_bias=loader.vector(f"{name}.dt_bias", num_value_heads, value_heads),
            rule=DeltaRule(norm, model.norm_eps, config.sigmoid_gate),
        )

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.state_tables is not None
        cache, index = batch.cache.state_layers[self.name]
        qkv = self._qkv_proj(x, batch.adapters)
        if self._z_proj:
            z = self._z_proj(x, batch.adapters)
        else:
            qkv, z = qkv.tensor_split([self._qkv_size], 1)
        ba = self._ba_proj(x, batch.adapters)
        out = self._ops.linear_attention(qkv, z, ba, self._weights, batch.layout, batch.state_tables, cache, index)
        return self._tp.all_reduce(self._out_proj(out, batch.adapters))

    def _shard_by_kind(self, name: str, widths: Sequence[int]) -> Shard:
        """Of a weight whose rows are all heads' queries, say, and then all their keys. `widths` are one head's."""
        parts = [Partition(self._num_heads * width, scaled(self._heads, width)) for width in widths]
        return joined_shard(f"{self.name}.{name}", self._hidden_size, parts)

    def _shard_by_head(self, name: str, widths: Sequence[int]) -> Shard:
        """Of a weight with one head's query and key, say, and then the next head's. Its outputs come by kind."""
        part = scaled(self._heads, sum(widths))
        kinds = torch.arange(len(part)).view(len(self._heads), -1).split(list(widths), 1)
        order = torch.cat([rows.flatten() for rows in kinds])
        return Shard(f"{self.name}.{name}", (self._num_heads * sum(widths), self._hidden_size), part, order=order)
