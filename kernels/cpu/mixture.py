"""The experts' MLPs, over the (row, choice) pairs of a batch sorted by expert.

A pair's place is its index in that order. Each expert's places are cut into blocks, and a task multiplies one block
by a few panels of its expert, so even one row makes many tasks. The tile gives a row the same bits in any block.
Stacks of floats are [experts, gate or up, panels, hidden, width] and [experts, panels, inner, width].
"""

import numpy as np

from ..interface import SWIGLU_ALPHA
from .compiling import FLOATS, INT, INTS, REAL, Pointer, inlined, kernel
from .elementwise import gelu, sigmoid, silu, squared_relu
from .matmul import PANEL_FIELDS, Panels, multiply_panels
from .scalars import advance
from .tile import WIDE

BLOCK_FIELDS = 3  # the expert, the first place and the number of places
ACTIVATIONS = ("silu", "gelu", "clamped_swiglu", "relu2")
_ELSEWHERE = -1  # the place of a pair whose expert is not in this stack


@kernel(INTS, INTS, INTS, INT, INT, INT, INT, INT)
def sort_pairs(_: int, arguments: Pointer) -> None:
    """A counting sort. The blocks that are left over get no places."""
    places, blocks, ids, pairs, first, experts, block_rows, num_blocks = arguments[0]
    cursors = np.zeros(experts, np.int64)
    for pair in range(pairs):
        if first <= ids[pair] < first + experts:
            cursors[ids[pair] - first] += 1
    place = used = 0
    for expert in range(experts):
        end = place + cursors[expert]
        cursors[expert] = place
        for blocks_left in range(-(-(end - place) // block_rows), 0, -1):
            block = advance(blocks, used * BLOCK_FIELDS)
            block[0] = expert
            block[1] = place
            block[2] = (end - place) // blocks_left
            place = place + block[2]
            used = used + 1
    for index in range(used * BLOCK_FIELDS, num_blocks * BLOCK_FIELDS):
        blocks[index] = 0
    for pair in range(pairs):
        places[pair] = _ELSEWHERE
        if first <= ids[pair] < first + experts:
            places[pair] = cursors[ids[pair] - first]
            cursors[ids[pair] - first] += 1


@kernel(FLOATS, FLOATS, INTS, INT, INT)
def spread(row: int, arguments: Pointer) -> None:
    """Copies a row to each of its places, because the tile needs rows that are evenly spaced."""
    out, x, places, top_k, hidden = arguments[0]
    source = advance(x, row * hidden)
    for pair in range(row * top_k, (row + 1) * top_k):
        if places[pair] != _ELSEWHERE:
            target = advance(out, places[pair] * hidden)
            for index in range(hidden):
                target[index] = source[index]


@kernel(FLOATS, FLOATS, INTS, FLOATS, INT, INT, INT, INT, REAL)
def activate(task: int, arguments: Pointer) -> None:
    """One block. The halves of `gate_up` are padded, and it is overwritten. With no gate, it is one half."""
    out, gate_up, blocks, bias, has_bias, inner, padded_inner, kind, limit = arguments[0]
    block = advance(blocks, task * BLOCK_FIELDS)
    bound = np.float32(limit)
    for place in range(block[1], block[1] + block[2]):
        target = advance(out, place * inner)
        if kind == 3:
            for index in range(inner):
                target[index] = squared_relu(gate_up[place * padded_inner + index])
            continue
        gate = advance(gate_up, 2 * place * padded_inner)
        up = advance(gate, padded_inner)
        if has_bias:
            for index in range(inner):
                gate[index] += bias[2 * block[0] * inner + index]
                up[index] += bias[(2 * block[0] + 1) * inner + index]
        if kind == 0:
            for index in range(inner):
                target[index] = silu(gate[index]) * up[index]
        elif kind == 1:
            for index in range(inner):
                target[index] = gelu(gate[index]) * up[index]
        else:
            for index in range(inner):
                low = bound if gate[index] > bound else gate[index]
                high = bound if up[index] > bound else up[index]
                linear = -bound if high < -bound else high
                target[index] = low * sigmoid(np.float32(SWIGLU_ALPHA) * low) * (linear + np.float32(1))


@kernel(FLOATS, FLOATS, INTS, INT, INT, *PANEL_FIELDS)
def multiply(task: int, arguments: Pointer) -> None:
    """Rows of `out` are padded to whole panels."""
    out, x, blocks, panels, task_panels, weights, inputs, item_size = arguments[0]
    stack = Panels(weights, inputs, item_size)
    expert, place, rows, first_panel, end_panel = share_of(task, blocks, panels, task_panels)
    if not rows:
        return
    target = advance(out, (place * panels + first_panel) * WIDE)
    source = advance(x, place * inputs)
    multiply_panels(target, panels * WIDE, source, rows, stack, expert * panels + first_panel, end_panel - first_panel)


@kernel(FLOATS, FLOATS, INTS, FLOATS, INTS, FLOATS, INT, FLOATS, INT, INT, INT, INT, INT)
def sum_choices(row: int, arguments: Pointer) -> None:
    out, results, places, weights, ids, bias, has_bias, scales, has_scales, first, top_k, hidden, stride = arguments[0]
    total = advance(out, row * hidden)
    for index in range(hidden):
        total[index] = 0
    for pair in range(row * top_k, (row + 1) * top_k):
        if places[pair] != _ELSEWHERE:
            expert = ids[pair] - first
            weight = weights[pair] * scales[expert] if has_scales else weights[pair]
            result = advance(results, places[pair] * stride)
            if has_bias:
                for index in range(hidden):
                    result[index] += bias[expert * hidden + index]
            for index in range(hidden):
                total[index] += weight * result[index]


@inlined
def share_of(task: int, blocks: Pointer, panels: int, task_panels: int) -> tuple[int, int, int, int, int]:
    """A task's block, and its range of panels."""
    index, group = divmod(task, -(-panels // task_panels))
    block = advance(blocks, index * BLOCK_FIELDS)
    return block[0], block[1], block[2], group * task_panels, min(panels, (group + 1) * task_panels)
