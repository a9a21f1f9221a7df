"""Checks of the operations on recurrent states. Only outputs show what a back end's states hold."""

import torch

from ..interface import AttentionMetadata, Ops, Trees
from ..states import NO_SLOT, Convolution, DeltaRule, LinearAttentionWeights, SelectiveScan, StateTables, head_columns
from .comparing import require_close
from .specimens import TREE, Specimens, Stretch

_SLOTS = (2, 0, 3, NO_SLOT)  # of the requests
_CHECKPOINT = 1


class _States:
    """The back end's states and the reference's, which get the same rows."""

    def __init__(self, given: Specimens, reference: Ops) -> None:
        shape = given.shape.states
        assert shape is not None
        self._given = given
        self._reference = reference
        self._shape = shape
        self._blocks = given.block_tables(len(_SLOTS), 3 * given.shape.block_size + 64)
        self.tables = StateTables(given.ints(_SLOTS), torch.full_like(self._blocks, NO_SLOT), given.shape.block_size)
        value_heads = shape.heads * shape.group
        self._conv = Convolution(
            0.5 * given.normal(shape.heads, shape.conv_size, shape.channels),
            0.2 * given.normal(shape.heads, shape.channels),
        )
        rule = DeltaRule(1 + 0.2 * given.normal(shape.value_dim), 1e-6)
        self._weights = LinearAttentionWeights(
            columns=head_columns(shape).flip(0).to(given.device),
            conv=self._conv,
            decay_rates=(given.normal(value_heads) - 4).exp(),  # slow, so that a stale state shows
            dt_bias=given.normal(value_heads),
            rule=SelectiveScan(given.normal(value_heads), (0.2, 2.0)) if given.shape.selective_scan else rule,
        )
        self.actual = given.ops.allocate_states(shape, len(_SLOTS), 2 * len(TREE))
        self.expected = reference.allocate_states(shape, len(_SLOTS), 2 * len(TREE))

    def compare(self, case: str, *stretches: Stretch) -> AttentionMetadata:
        given = self._given
        shape = self._shape
        layout = given.layout(stretches, self._blocks)
        rows = len(layout.positions)
        value_heads = shape.heads * shape.group
        for layer in range(shape.layers):
            sides = (given.ops, self.actual), (self._reference, self.expected)
            if shape.key_dim:
                num_logits = value_heads * (1 if given.shape.selective_scan else 2)
                widths = [shape.heads * shape.channels, value_heads * shape.value_dim, num_logits]
                qkv, z, ba = given.activations(rows, sum(widths)).split(widths, 1)
                inputs = qkv, z, ba, self._weights, layout, self.tables
                actual, expected = (ops.linear_attention(*inputs, cache, layer) for ops, cache in sides)
            else:
                bcx = given.activations(rows, 3 * shape.heads * shape.channels)
                actual, expected = (
                    ops.short_conv(bcx, self._conv, layout, self.tables, cache, layer) for ops, cache in sides
                )
            require_close(case, actual, expected, given.shape.dtype)
        return layout

    def compare_checkpoint(self, length: int) -> None:
        self.tables.slots[2] = _CHECKPOINT
        self.compare("rows after a checkpoint", Stretch(2, length, 4))


def recur(given: Specimens, reference: Ops) -> None:
    states = _States(given, reference)
    block_size = given.shape.block_size
    states.tables.checkpoints[0, 0] = _CHECKPOINT
    states.compare("a prefill", Stretch(0, 0, block_size + 20), Stretch(1, 0, 2), Stretch(2, 0, 1))
    trees = Stretch(0, block_size + 20, 1, TREE), Stretch(2, 1, 1), Stretch(1, 2, 3, TREE), Stretch(3, 0, 1)
    states.compare("draft trees beside a decode and padding", *trees)
    states.compare_checkpoint(block_size)


def commit_states(given: Specimens, reference: Ops) -> None:
    states = _States(given, reference)
    boundary = max(4, given.shape.block_size)  # which the first tree's path crosses
    states.compare("a prefill", Stretch(0, 0, boundary - 3), Stretch(1, 0, 2))
    states.tables.checkpoints[0, boundary // given.shape.block_size - 1] = _CHECKPOINT
    layout = states.compare("draft trees", Stretch(0, boundary - 3, 1, TREE), Stretch(1, 2, 1, TREE))
    size = 1 + len(TREE)
    trees = Trees(layout.row_starts, given.ints([*range(size)] * 2), given.ints([-1, *TREE] * 2), layout.slots)
    paths = given.ints([0, 2, 5, 6, -1, -1, -1, -1, 0, 1, -1, -1, -1, -1, -1, -1])
    accepted = states.tables, trees, paths, given.ints([0] * size + [1] * size), layout.positions + 1
    given.ops.commit_states(states.actual, *accepted)
    reference.commit_states(states.expected, *accepted)
    states.compare("rows after the accepted paths", Stretch(0, boundary + 1, 4), Stretch(1, 4, 4))
    states.compare_checkpoint(boundary)
