"""Checks of the operations that read block-quantized weights, for each kind that a model has."""

from ..interface import Ops
from ..inventory import ExpertsKind, MatrixKind
from .layers import DISTINCT_EXPERTS, compare_embed, compare_experts, compare_linear
from .specimens import Specimens


def linear(kinds: list[MatrixKind], given: Specimens, reference: Ops) -> None:
    for kind in kinds:
        compare_linear(given, reference, given.blocks(kind), kind.outputs, _name(kind))


def embed(kinds: list[MatrixKind], given: Specimens, reference: Ops) -> None:
    """Any matrix as wide as the model may be its embedding."""
    tables = {kind.layout: kind for kind in kinds if kind.inputs == given.shape.hidden_size}
    for kind in tables.values():
        compare_embed(given, reference, given.blocks(kind), _name(kind))


def mix_experts(kinds: list[ExpertsKind], given: Specimens, reference: Ops) -> None:
    for held, gate_up, down in kinds:
        distinct = [
            (given.repeated(given.blocks(gate_up), gate_up.outputs), given.repeated(given.blocks(down), down.outputs))
            for _ in range(DISTINCT_EXPERTS)
        ]
        compare_experts(given, reference, distinct, held, f"{_name(gate_up)} and {_name(down)}")


def _name(kind: MatrixKind) -> str:
    return f"{kind.outputs} by {kind.inputs} in {kind.layout.bits} bits"
