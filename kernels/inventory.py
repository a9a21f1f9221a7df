"""The kinds of block-quantized weights that a back end has prepared, for its start-up check.

Only loading tells which there are: a file may have another layout for every tensor, and TP's cuts change them too.
"""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, runtime_checkable

from .block_quantized import BlockLayout, BlockQuantized


class MatrixKind(NamedTuple):
    layout: BlockLayout
    outputs: int
    inputs: int

    @classmethod
    def of(cls, weight: BlockQuantized) -> "MatrixKind":
        return cls(weight.layout, *weight.shape)


class ExpertsKind(NamedTuple):
    held: int
    gate_up: MatrixKind
    down: MatrixKind


@dataclass
class BlockInventory:
    """Each kind once, in the order of loading."""

    matrices: list[MatrixKind] = field(default_factory=list)
    experts: list[ExpertsKind] = field(default_factory=list)

    def note_matrix(self, weight: BlockQuantized) -> None:
        if (kind := MatrixKind.of(weight)) not in self.matrices:
            self.matrices.append(kind)

    def note_experts(self, count: int, gate_up: BlockQuantized, down: BlockQuantized) -> None:
        if (kind := ExpertsKind(count, MatrixKind.of(gate_up), MatrixKind.of(down))) not in self.experts:
            self.experts.append(kind)


@runtime_checkable
class KeepsInventory(Protocol):
    inventory: BlockInventory
