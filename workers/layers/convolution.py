"""The weights of a recurrent layer's convolution, and LFM2's layer, which is a gated convolution alone."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...kernels.states import Convolution, StateShape, by_key_head, head_columns
from ...parallel.layout import scaled
from ..checkpoint.model_config import ModelConfig
from ..checkpoint.recurrent_config import ShortConvConfig
from .forward_batch import ForwardBatch
from .kv_cache import local_heads, state_shape
from .linear import JoinedColumnParallelLinear, Linear, RowParallelLinear, joined_shard
from .weight_loader import Partition, WeightLoader


class ShortConv:
    def __init__(self, model: ModelConfig, config: ShortConvConfig, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        self.name = self.cache_name = name = f"{prefix}.{config.name}"
        self.cache_spec = config.state_spec
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        heads = local_heads(self.cache_spec, self._tp)
        shape = state_shape(self.cache_spec, layers=1, heads=len(heads))
        part = Partition(config.channels, scaled(heads, shape.channels))
        self._in_proj = JoinedColumnParallelLinear(
            f"{name}.in_proj", model.hidden_size, [part] * 3, loader, config.bias
        )
        self._conv = load_convolution(f"{name}.conv", [part], head_columns(shape), shape, loader, config.bias)
        self._out_proj = RowParallelLinear(f"{name}.out_proj", part, model.hidden_size, loader, config.bias)
        self.linears: list[Linear] = [self._in_proj, self._out_proj]

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.state_tables is not None
        cache, index = batch.cache.state_layers[self.name]
        bcx = self._in_proj(x, batch.adapters)
        out = self._ops.short_conv(bcx, self._conv, batch.layout, batch.state_tables, cache, index)
        return self._tp.all_reduce(self._out_proj(out, batch.adapters))


def load_convolution(
    name: str, parts: Sequence[Partition], columns: Tensor, shape: StateShape, loader: WeightLoader, has_bias: bool
) -> Convolution:
    """`parts` are this rank's channels, and `columns` says where each key head's lie among them."""
    shard = joined_shard(name, shape.conv_size, parts)
    size = shard.shape[0]
    taps = loader.weights.take(f"{name}.weight", (size, 1, shape.conv_size))[:, 0].float()
    bias = loader.weights.take(f"{name}.bias", (size,)).float() if has_bias else torch.zeros(size)
    taps = by_key_head(shard.in_order(taps).T, columns, shape).transpose(0, 1)
    bias = by_key_head(shard.in_order(bias), columns, shape)
    return Convolution(taps.contiguous().to(loader.ops.device), bias.contiguous().to(loader.ops.device))
