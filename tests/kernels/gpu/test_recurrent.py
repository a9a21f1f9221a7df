"""Recurrent layers on a GPU: against the reference, and with the same bits whichever way a state came about."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.checks import recurrent
from outrider.kernels.checks.specimens import Specimens
from outrider.kernels.states import (
    NO_SLOT,
    Convolution,
    DeltaRule,
    LinearAttentionWeights,
    SelectiveScan,
    StateShape,
    StateTables,
    head_columns,
)
from tests.kernels.scenes import Piece, ints, layout_of, shuffled_tables, trees_of
from tests.kernels.test_checks import SHAPE, SHORT_CONV

STATES = StateShape(layers=1, heads=2, group=2, key_dim=12, value_dim=10, conv_size=4)
PARENTS, PATH = (0, 0, 1, 2, 3, 4, 4), [0, 2, 4, 7]
KINDS = {"delta rule": STATES, "selective scan": STATES, "short convolution": SHORT_CONV}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("check", [recurrent.recur, recurrent.commit_states])
def test_against_the_reference(ops, reference, check, kind):
    states, dtype = replace(KINDS[kind], layers=1, heads=2), torch.float16
    if ops.device.type == "cuda":
        states, dtype = replace(states, key_dim=states.key_dim and 128, value_dim=128, layers=2), torch.bfloat16
    shape = replace(SHAPE, dtype=dtype, block_size=4, states=states, selective_scan=kind == "selective scan")
    check(Specimens(ops, shape), reference)


@pytest.mark.parametrize("kind", KINDS)
def test_an_accepted_path_leaves_the_outputs_and_the_states_of_a_prefill(ops, kind):
    device, shape = ops.device, replace(KINDS[kind], layers=1, heads=1, value_dim=20)
    sizes = (1, shape.conv_size, shape.channels), (1, shape.channels), (2,), (2,), (shape.value_dim,)
    taps, bias, rates, dt_bias, vector = (torch.rand(size, device=device) for size in sizes)
    rule = DeltaRule(vector, 1e-6) if kind == "delta rule" else SelectiveScan(vector[:2])
    weights = LinearAttentionWeights(head_columns(shape).to(device), Convolution(taps, bias), rates, dt_bias, rule)
    tables = StateTables(ints([0, 1], device), ints([[2, NO_SLOT, NO_SLOT], [3, NO_SLOT, NO_SLOT]], device), 4)
    cache = ops.allocate_states(shape, slots=4, nodes=len(PARENTS))
    widths = (shape.channels, 40, 4 if kind == "delta rule" else 2) if shape.key_dim else (3 * shape.channels,)
    operation = (ops.linear_attention, weights) if shape.key_dim else (ops.short_conv, weights.conv)
    inputs = [torch.randn(2 + len(PARENTS), width, device=device) for width in widths]

    def run(piece, rows):
        layout = layout_of([piece], shuffled_tables(2, 3), 4, device)
        return layout, operation[0](*(part[rows] for part in inputs), operation[1], layout, tables, cache, 0)

    rows = [0, *(1 + row for row in PATH)]
    _, expected = run(Piece(1, 0, len(rows)), rows)
    layout, out = run(tree := Piece(0, 0, 2, PARENTS), slice(None))
    accepted = ints([*PATH, -1, -1, -1, -1], device), ints([0] * 8, device), layout.positions[1:] + 1
    ops.commit_states(cache, tables, trees_of([tree], layout, device), *accepted)
    assert torch.equal(out[rows], expected)
    assert torch.equal(cache.states[:, [0, 2]], cache.states[:, [1, 3]])
