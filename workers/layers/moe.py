"""A mixture of experts, split over a TP group or spread over a replica's ranks."""

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.interface import Routing
from ...parallel.layout import shard
from ...parallel.mesh import Mesh
from ..checkpoint.model_config import MLPConfig, ModelConfig, MoEConfig
from .forward_batch import ForwardBatch
from .mlp import GatedMLP
from .quantization.base import ExpertShards, Shard
from .weight_loader import WeightLoader

_NO_EXPERT = -1


class FusedMoE:
    def __init__(self, model: ModelConfig, config: MoEConfig, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        mesh = loader.mesh
        name = f"{prefix}.{config.name}"
        self._ops = loader.ops
        self._tp = mesh.tp
        self._dp = mesh.dp if mesh.layout.passes_are_collective else None

        # The router is never quantized: it is small, and a rounding there changes which experts run.
        router = Shard(f"{name}.gate", (config.num_experts, model.hidden_size))
        self._router = loader.unquantized_method_for(router.name).load(loader.weights, [router])
        self._routing = Routing.of(config)
        self._router_bias = None
        if config.sigmoid:
            self._router_bias = loader.vector(f"{router.name}.e_score_correction_bias", config.num_experts)

        self._shared_expert = None
        if config.shared_expert:
            self._shared_expert = GatedMLP(model, config.shared_expert, prefix, loader, reduce_results=False)
        self.linears = self._shared_expert.linears if self._shared_expert else []

        local_ids, inner = local_experts(config, mesh, loader.tp_partition(config.intermediate_size).part)
        experts = [_expert_shards(f"{name}.experts.{index}", config, model.hidden_size, inner) for index in local_ids]
        method = loader.method_for(*(part.name for expert in experts for part in (expert.gate, expert.up, expert.down)))
        self._experts = method.load_experts(loader.weights, experts)
        self._apply_experts = method.apply_experts
        self._first_expert = local_ids.start
        remote_ids = [index for index in range(config.num_experts) if index not in local_ids]
        loader.weights.leave(*(f"{name}.experts.{index}." for index in remote_ids))

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        ids, weights = self._ops.route(x, self._router, self._router_bias, self._routing)
        if self._dp is None:
            out = self._apply_experts(x, ids, weights, self._experts, self._first_expert)
        else:
            out = self._apply_across_dp(x, ids, weights, batch.group_rows)
        if self._shared_expert is not None:
            out.add_(self._shared_expert.forward(x, batch))
        return self._tp.all_reduce(out)

    def _apply_across_dp(self, x: Tensor, ids: Tensor, weights: Tensor, padded_size: int) -> Tensor:
        """Runs this rank's experts on every DP rank's tokens, and gives each rank the sums for its tokens."""
        assert self._dp is not None
        choices = torch.cat([ids, weights.view(torch.int32)], 1)  # so that one collective carries both
        all_choices = self._dp.all_gather(_pad(choices, padded_size, _NO_EXPERT), 0)
        all_ids, weight_bits = (half.contiguous() for half in all_choices.chunk(2, 1))
        all_x = self._dp.all_gather(_pad(x, padded_size, 0), 0)
        out = self._apply_experts(all_x, all_ids, weight_bits.view(torch.float32), self._experts, self._first_expert)
        return self._dp.reduce_scatter(out)[: len(x)]


def build_mlp(
    model: ModelConfig, config: MLPConfig | MoEConfig, prefix: str, loader: WeightLoader
) -> GatedMLP | FusedMoE:
    if isinstance(config, MoEConfig):
        return FusedMoE(model, config, prefix, loader)
    return GatedMLP(model, config, prefix, loader)


def local_experts(config: MoEConfig, mesh: Mesh, tp_part: range) -> tuple[range, range]:
    """A rank's experts, and its part of their intermediate size: some experts whole, or `tp_part` of every one."""
    if mesh.layout.expert_parallel:
        return shard(config.num_experts, mesh.world.rank, mesh.world.size), range(config.intermediate_size)
    return range(config.num_experts), tp_part


def _expert_shards(name: str, config: MoEConfig, hidden_size: int, inner: range) -> ExpertShards:
    gate, up, down = (f"{name}.{projection}" for projection in config.projection_names)
    return ExpertShards(
        name,
        gate=Shard(gate, (config.intermediate_size, hidden_size), inner),
        up=Shard(up, (config.intermediate_size, hidden_size), inner),
        down=Shard(down, (hidden_size, config.intermediate_size), inner, dim=1),
    )


def _pad(x: Tensor, num_rows: int, value: int) -> Tensor:
    return x if len(x) == num_rows else functional.pad(x, (0, 0, 0, num_rows - len(x)), value=value)
