"""Mamba-2, split over a TP group by head. Ranks that share a group each compute its B and C."""

import torch
from torch import Tensor

from ...kernels.states import LinearAttentionWeights, SelectiveScan
from ...parallel.layout import scaled
from ..checkpoint.model_config import ModelConfig
from ..checkpoint.recurrent_config import Mamba2Config
from .convolution import load_convolution
from .forward_batch import ForwardBatch
from .kv_cache import local_heads, state_shape
from .linear import JoinedColumnParallelLinear, Linear, RowParallelLinear
from .weight_loader import Partition, WeightLoader


class Mamba2:
    def __init__(self, model: ModelConfig, config: Mamba2Config, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        self.name = self.cache_name = name = f"{prefix}.{config.name}"
        self.cache_spec = config.state_spec
        self._ops = loader.ops
        self._tp = loader.mesh.tp
        self._eps = model.norm_eps
        heads = local_heads(self.cache_spec, self._tp)
        shape = state_shape(self.cache_spec, layers=1, heads=len(heads))
        pieces = config.num_heads // config.num_groups
        self._groups = range(heads[0] // pieces, heads[-1] // pieces + 1)
        self._num_groups = config.num_groups

        steps = Partition(config.num_value_heads, scaled(heads, shape.group))
        values = Partition(steps.size * config.value_dim, scaled(steps.part, config.value_dim))
        keys = Partition(config.num_groups * config.key_dim, scaled(self._groups, config.key_dim))
        outputs = [values, values, keys, keys, steps]
        self._in_proj = JoinedColumnParallelLinear(f"{name}.in_proj", model.hidden_size, outputs, loader, config.bias)
        self._sizes = [len(values.part), len(values.part) + 2 * len(keys.part), len(steps.part)]
        self._out_proj = RowParallelLinear(f"{name}.out_proj", values, model.hidden_size, loader, config.bias)
        self.linears: list[Linear] = [self._in_proj, self._out_proj]
        self._norm = loader.vector(f"{name}.norm.weight", values.size, values.part)
        self._group_size = values.size // config.num_groups

        places = torch.arange(len(heads), dtype=torch.int32)
        b_columns = len(values.part) + ((heads.start + places) // pieces - self._groups.start) * config.key_dim
        columns = torch.stack([b_columns + len(keys.part), b_columns, places * shape.group * config.value_dim], 1)
        self._weights = LinearAttentionWeights(
            columns=columns.to(self._ops.device),
            conv=load_convolution(f"{name}.conv1d", [values, keys, keys], columns, shape, loader, config.conv_bias),
            decay_rates=loader.vector(f"{name}.A_log", steps.size, steps.part).exp(),
            dt_bias=loader.vector(f"{name}.dt_bias", steps.size, steps.part),
            rule=SelectiveScan(loader.vector(f"{name}.D", steps.size, steps.part), config.step_limits),
        )

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        assert batch.state_tables is not None
        cache, index = batch.cache.state_layers[self.name]
        z, xbc, steps = self._in_proj(x, batch.adapters).split(self._sizes, 1)
        out = self._ops.linear_attention(xbc, z, steps, self._weights, batch.layout, batch.state_tables, cache, index)
        self._ops.norm_by(out, self._mean_squares(out), self._norm, self._eps)
        return self._tp.all_reduce(self._out_proj(out, batch.adapters))

    def _mean_squares(self, out: Tensor) -> Tensor:
        """Of each row's groups on this rank."""
        by_group = out.view(-1, out.shape[1] // len(self._groups))
        shares = self._ops.sum_squares(by_group, 1 / self._group_size)
        if self._tp.size <= self._num_groups:
            return shares
        of_all_groups = shares.new_zeros(self._num_groups, len(out))
        of_all_groups[self._groups.start] = shares
        return self._tp.all_reduce(of_all_groups)[self._groups.start]
