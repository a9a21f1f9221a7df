"""A layer's MLP, dense or a mixture of experts. Each returns this rank's share of a sum over its TP group."""

import torch
from torch import Tensor
from torch.nn import functional

from ...kernels.interface import Quantized, Routing, Weight
from ...kernels.quantizing import dequantize
from ...parallel.layout import shard
from ..checkpoint.families import MoEConfig
from ..core.errors import StartupError
from .weight_loader import Slice, WeightLoader

_NO_EXPERT = -1


class DenseMLP:
    def __init__(self, prefix: str, hidden: int, inner_size: int, bias: bool, loader: WeightLoader) -> None:
        self._ops = loader.ops
        inner = loader.tp_slice(inner_size)
        self._gate_up = loader.split_outputs(prefix, {"gate_proj": inner, "up_proj": inner}, hidden, bias)
        self._down = loader.split_inputs(f"{prefix}.down_proj", hidden, inner, bias)

    def forward(self, x: Tensor, group_rows: int, adapters: Tensor | None) -> Tensor:
        return self._down(self._ops.silu_mul(self._gate_up(x, adapters)), adapters)


class FusedMoE:
    """A rank holds either a slice of every expert, as of a dense MLP, or some of the replica's experts whole."""

    def __init__(self, layer: str, hidden: int, mixture: MoEConfig, loader: WeightLoader) -> None:
        self._ops = loader.ops
        mesh = loader.mesh
        prefix = f"{layer}.{mixture.module}"
        self._partners = mesh.dp if mesh.layout.passes_are_collective else None
        self._routing = Routing.of(mixture)
        self._router = loader.router(f"{prefix}.gate", mixture.experts, hidden)
        self._bias = self._shared = None
        if mixture.sigmoid:
            self._bias = loader.vector(f"{prefix}.gate.e_score_correction_bias", mixture.experts)
        if mixture.shared_size:
            self._shared = DenseMLP(f"{prefix}.shared_experts", hidden, mixture.shared_size, False, loader)

        self._held = range(mixture.experts)
        inner = loader.tp_slice(mixture.expert_size)
        if mesh.layout.expert_parallel:
            self._held = shard(mixture.experts, mesh.world.rank, mesh.world.size)
            inner = Slice(inner.total, range(inner.total))
        gate, up, down = mixture.projections
        forms = set()

        def load(index: int) -> tuple[Weight, Weight]:
            expert = f"{prefix}.experts.{self._held[index]}"
            gate_up = loader.rows(expert, {gate: inner, up: inner}, hidden)
            pair = gate_up, loader.columns(f"{expert}.{down}", hidden, inner)
            if not all(isinstance(one, Quantized) for one in pair):  # a stack is in 8 bits whole, or not at all
                pair = dequantize(pair[0], loader.dtype), dequantize(pair[1], loader.dtype)
            forms.add(tuple(one.group for one in pair if isinstance(one, Quantized)))
            if len(forms) > 1:
                raise StartupError(f"{expert} is quantized unlike the experts before it; set quantization to int8")
            return pair

        self._experts = self._ops.prepare_experts(len(self._held), load)
        elsewhere = [index for index in range(mixture.experts) if index not in self._held]
        loader.weights.leave(*(f"{prefix}.experts.{index}." for index in elsewhere))

    def forward(self, x: Tensor, group_rows: int, adapters: Tensor | None) -> Tensor:
        """`group_rows` is the largest batch among the DP ranks that share these experts."""
        ids, weights = self._ops.route(x, self._router, self._bias, self._routing)
        if partners := self._partners:
            choices = _padded(torch.cat([ids, weights.view(torch.int32)], 1), group_rows, _NO_EXPERT)
            ids, bits = (half.contiguous() for half in partners.all_gather(choices, 0).chunk(2, 1))
            everyone = partners.all_gather(_padded(x, group_rows, 0), 0)
            out = partners.reduce_scatter(self._mix(everyone, ids, bits.view(torch.float32)))[: len(x)]
        else:
            out = self._mix(x, ids, weights)
        return out if self._shared is None else out.add_(self._shared.forward(x, group_rows, adapters))

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._ops.mix_experts(x, ids, weights, self._experts, self._held.start)


def _padded(x: Tensor, rows: int, value: int) -> Tensor:
    return x if len(x) == rows else functional.pad(x, (0, 0, 0, rows - len(x)), value=value)
