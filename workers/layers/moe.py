"""A mixture of experts, split over a TP group or spread over a replica's ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.interface import Routing
from ...parallel.layout import shard
from ...parallel.mesh import Mesh
from ..checkpoint.model_config import MLPConfig, ModelConfig, MoEConfig
from .forward_batch import ForwardBatch
from .linear import Linear, ReplicatedLinear
from .mlp import MLP
from .quantization.base import ExpertShards, Shard
from .weight_loader import WeightLoader

_NO_EXPERT = -1


class FusedMoE:
    def __init__(self, model: ModelConfig, config: MoEConfig, prefix: str, loader: WeightLoader) -> None:
        """`prefix` is the layer's."""
        mesh = loader.mesh
        name = f"{prefix}.{config.name}" if config.name else prefix
        self._ops = loader.ops
        self._tp = mesh.tp
        self._dp = mesh.dp if mesh.layout.passes_are_collective else None

        # The router is never quantized: it is small, and a rounding there changes which experts run.
        router = Shard(f"{name}.{config.router_name}", (config.num_experts, model.hidden_size))
        self._router = loader.unquantized_method_for(router.name).load(loader.weights, [router])
        self._routing = Routing.of(config)
        self._router_bias = None
        if config.sigmoid and config.choice_bias_name:
            self._router_bias = loader.vector(f"{name}.{config.choice_bias_name}", config.num_experts)
        elif config.biases_logits:
            self._router_bias = loader.vector(f"{router.name}.bias", config.num_experts)

        self._shared_expert = None
        if config.shared_expert:
            self._shared_expert = MLP(model, config.shared_expert, prefix, loader, reduce_results=False)
        self.linears: list[Linear] = [*self._shared_expert.linears] if self._shared_expert else []
        self._shared_gate = None
        if config.shared_expert_gate:
            gate = Shard(f"{prefix}.{config.shared_expert_gate}", (1, model.hidden_size))
            self._shared_gate = Linear([gate], None, loader, loader.unquantized_method_for(gate.name))
            self.linears.append(self._shared_gate)

        self._latent_projections = None
        if latent_size := config.latent_size:
            self._latent_projections = (
                ReplicatedLinear(f"{name}.fc1_latent_proj", model.hidden_size, latent_size, loader),
                ReplicatedLinear(f"{name}.fc2_latent_proj", latent_size, model.hidden_size, loader),
            )

        width = latent_size or model.hidden_size
        local_ids, inner = local_experts(config, mesh, loader.tp_partition(config.intermediate_size).part)
        experts = [_expert_shards(f"{name}.experts.{index}", config, width, inner) for index in local_ids]
        method = loader.method_for(*(part.name for expert in experts for part in expert.parts))
        self._experts = method.load_experts(loader.weights, experts)
        if config.activation != "silu":
            self._experts = replace(self._experts, activation=config.activation, limit=config.activation_limit)
        if config.bias:
            gate_up_bias, down_bias = _load_biases(experts, loader)
            self._experts = replace(self._experts, gate_up_bias=gate_up_bias, down_bias=down_bias)
        if config.expert_scales_name:
            # Read whole: outside the experts' own tensors, every DP rank must take the same bytes.
            scales = loader.vector(f"{name}.{config.expert_scales_name}", config.num_experts)
            self._experts = replace(self._experts, output_scales=scales[local_ids.start : local_ids.stop].clone())
        self._apply_experts = method.apply_experts
        self._first_expert = local_ids.start
        remote_ids = [index for index in range(config.num_experts) if index not in local_ids]
        loader.weights.leave(*(f"{name}.experts.{index}." for index in remote_ids))

    def forward(self, x: Tensor, batch: ForwardBatch, router_input: Tensor | None = None) -> Tensor:
        ids, weights = self._ops.route(
            x if router_input is None else router_input, self._router, self._router_bias, self._routing
        )
        inputs = self._latent_projections[0](x) if self._latent_projections else x
        if self._dp is None:
            out = self._apply_experts(inputs, ids, weights, self._experts, self._first_expert)
        else:
            out = self._apply_across_dp(inputs, ids, weights, batch.group_rows)
        if self._latent_projections:
            out = self._latent_projections[1](out)
        if self._shared_expert is not None:
            shared = self._shared_expert.forward(x, batch)
            if self._shared_gate is not None:
                self._ops.mul_gates(shared, self._shared_gate(x, batch.adapters))
            self._ops.add_and_scale(out, shared, 1.0)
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


def build_mlp(model: ModelConfig, config: MLPConfig | MoEConfig, prefix: str, loader: WeightLoader) -> MLP | FusedMoE:
    if isinstance(config, MoEConfig):
        return FusedMoE(model, config, prefix, loader)
    return MLP(model, config, prefix, loader)


def local_experts(config: MoEConfig, mesh: Mesh, tp_part: range) -> tuple[range, range]:
    """A rank's experts, and its part of their intermediate size: some experts whole, or `tp_part` of every one."""
    if mesh.layout.expert_parallel:
        return shard(config.num_experts, mesh.world.rank, mesh.world.size), range(config.intermediate_size)
    return range(config.num_experts), tp_part


def _expert_shards(name: str, config: MoEConfig, hidden_size: int, inner: range) -> ExpertShards:
    gate, up, down = (f"{name}.{projection}" for projection in config.projection_names)
    return ExpertShards(
        name,
        gate=None if config.activation == "relu2" else Shard(gate, (config.intermediate_size, hidden_size), inner),
        up=Shard(up, (config.intermediate_size, hidden_size), inner),
        down=Shard(down, (hidden_size, config.intermediate_size), inner, dim=1),
    )


def _load_biases(experts: Sequence[ExpertShards], loader: WeightLoader) -> tuple[Tensor, Tensor]:
    """Where ranks split every expert, the one with the first of its inputs adds the last bias."""

    def bias_of(projection: Shard) -> Tensor:
        bias = loader.vector(f"{projection.name}.bias", projection.shape[0], projection.rows)
        return bias.zero_() if projection.columns.start else bias

    gate_up = torch.stack([torch.cat([*map(bias_of, expert.parts[:-1])]) for expert in experts])
    return gate_up, torch.stack([bias_of(expert.down) for expert in experts])


def _pad(x: Tensor, num_rows: int, value: int) -> Tensor:
    return x if len(x) == num_rows else functional.pad(x, (0, 0, 0, num_rows - len(x)), value=value)
