"""Takes this rank's slices of a checkpoint onto its device, in the form that the kernels want."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import Matrix, Ops, Weight
from ...kernels.quantizing import dequantize
from ...parallel.layout import shard
from ...parallel.mesh import Mesh
from ..checkpoint.rope import Rope
from ..checkpoint.weights import Weights
from .linear import Linear
from .precision import Precision

Projection = tuple[Matrix, Tensor | None]


@dataclass(frozen=True)
class Slice:
    """This rank's part of a dimension."""

    total: int
    own: range


class WeightLoader:
    def __init__(self, weights: Weights, ops: Ops, precision: Precision, mesh: Mesh) -> None:
        self.weights = weights
        self.ops = ops
        self.precision = precision
        self.mesh = mesh
        self.dtype = precision.dtype
        self.linears: list[Linear] = []  # all that it has made

    def reading(self, weights: Weights) -> "WeightLoader":
        return WeightLoader(weights, self.ops, self.precision, self.mesh)

    def tp_slice(self, size: int) -> Slice:
        return Slice(size, shard(size, self.mesh.tp.rank, self.mesh.tp.size))

    def stored(self, name: str, shape: tuple[int, int], own: range | None = None, dim: int = 0) -> Weight:
        """A matrix in the checkpoint's own precision."""
        return self.weights.take_matrix(name, shape, self.dtype, own, dim)

    def rows(self, prefix: str, outputs: dict[str, Slice], inputs: int) -> Weight:
        """Own rows of each of the named weights, stacked."""
        parts = [self.stored(f"{prefix}.{name}.weight", (of.total, inputs), of.own) for name, of in outputs.items()]
        return self.precision.stack(parts)

    def columns(self, name: str, outputs: int, inputs: Slice) -> Weight:
        return self.precision.convert(self.stored(f"{name}.weight", (outputs, inputs.total), inputs.own, dim=1))

    def vector(self, name: str, size: int, own: range | None = None) -> Tensor:
        self.mesh.heartbeat.beat()  # every layer has one, so a long load shows progress
        return self.weights.take(name, (size,), own).to(self.ops.device, torch.float32, copy=True)

    def rotations(self, rope: Rope, positions: int) -> Tensor:
        return torch.from_numpy(rope.table(positions)).to(self.ops.device)

    def whole(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        """The same on every rank."""
        weight = self.precision.convert(self.stored(f"{name}.weight", (outputs, inputs)))
        return self.ops.prepare_matrix(weight), self.vector(f"{name}.bias", outputs) if bias else None

    def router(self, name: str, experts: int, inputs: int) -> Matrix:
        """Never in 8 bits: it is small, and a rounding there changes which experts run."""
        return self.ops.prepare_matrix(dequantize(self.stored(f"{name}.weight", (experts, inputs)), self.dtype))

    def split_outputs(self, prefix: str, outputs: dict[str, Slice], inputs: int, bias: bool) -> Linear:
        """Column parallel: one product for this rank's outputs of all the named projections, which share an input."""
        biases = [self.vector(f"{prefix}.{name}.bias", of.total, of.own) for name, of in outputs.items() if bias]
        weight = self.rows(prefix, outputs, inputs)
        own = {f"{prefix}.{name}": of.own for name, of in outputs.items()}
        return self._linear(weight, torch.cat(biases) if bias else None, own, range(inputs))

    def split_inputs(self, name: str, outputs: int, inputs: Slice, bias: bool) -> Linear:
        """Row parallel: the ranks' products add up to the whole, so only the first adds the bias."""
        offset = self.vector(f"{name}.bias", outputs) if bias else None
        weight = self.columns(name, outputs, inputs)
        return self._linear(weight, None if self.mesh.tp.rank else offset, {name: range(outputs)}, inputs.own)

    def _linear(self, weight: Weight, bias: Tensor | None, outputs: dict[str, range], inputs: range) -> Linear:
        self.linears.append(Linear(self.ops, self.ops.prepare_matrix(weight), bias, outputs, inputs))
        return self.linears[-1]
