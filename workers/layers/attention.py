"""Grouped-query attention with rotary positions, split over a TP group by head."""

from dataclasses import replace

from torch import Tensor

from ...kernels.interface import QKNorm
from ...parallel.layout import scaled, shard_heads
from ..checkpoint.model_config import AttentionConfig, ModelConfig
from ..core.cache_spec import AttentionSpec
from .forward_batch import ForwardBatch
from .linear import MergedColumnParallelLinear, RowParallelLinear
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
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._window = config.window
        self._scale = config.scale
        head_dim = config.head_dim
        dtype = str(loader.dtype).removeprefix("torch.")
        self.cache_spec = AttentionSpec(config.num_kv_heads, head_dim, dtype, config.window)
        self.cos_sin = loader.rotary_tables.cos_sin(config.rope, loader.max_length, loader.ops.device)

        heads, kv_heads = shard_heads(config.num_heads, config.num_kv_heads, self._tp.rank, self._tp.size)
        query_part = Partition(config.num_heads * head_dim, scaled(heads, head_dim))
        kv_part = Partition(config.num_kv_heads * head_dim, scaled(kv_heads, head_dim))
        query, key, value, output = (f"{self.name}.{name}" for name in config.projection_names)
        outputs = {query: query_part, key: kv_part, value: kv_part}
        self._qkv_proj = MergedColumnParallelLinear(input_size or model.hidden_size, outputs, loader, config.qkv_bias)
        self._o_proj = RowParallelLinear(output, query_part, model.hidden_size, loader, config.output_bias)
        self.linears = [self._qkv_proj, self._o_proj]

        self._qk_norm = None
        if config.qk_norm:
            query_weight, key_weight = (
                loader.vector(f"{self.name}.{name}.weight", head_dim) + norm_offset for name in config.qk_norm_names
            )
            self._qk_norm = QKNorm(query_weight, key_weight, model.norm_eps)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ops = self._ops
        cache, index = batch.cache.layers[self.name]
        layout = batch.layout
        cos_sin, rotary_layout = batch.rotations or (self.cos_sin, layout)
        if self._window and batch.window_layout:
            layout = batch.window_layout
            rotary_layout = replace(layout, positions=rotary_layout.positions) if batch.rotations else layout
        qkv = self._qkv_proj(x, batch.adapters)
        queries = ops.rotate_and_store(qkv, cos_sin, self._qk_norm, rotary_layout, cache, index)
        attended = ops.attend(queries, layout, cache, index, self._window, self._scale)
        return self._tp.all_reduce(self._o_proj(attended, batch.adapters))
