"""The convolution over time that every recurrent layer has, and the short convolution, which is little else."""

from typing import NamedTuple

import numpy as np

from ..states import NO_SLOT
from .compiling import FLOATS, INT, INTS, LONGS, Pointer, inlined, kernel
from .scalars import advance, fma, start_of
from .state_layout import StateLayout, checkpoint_slot, clear, copy, native_state_layout, shift_window


class Tree(NamedTuple):
    """A segment's draft nodes, for one key head."""

    first_row: int  # of the nodes, in their segment
    size: int
    ancestors: Pointer  # by the segment's rows
    records: Pointer
    record_stride: int


@inlined
def nodes_before(segment: int, row_starts: Pointer, kv_starts: Pointer, tree_starts: Pointer) -> np.int64:
    count = np.int64(row_starts[segment])
    for earlier in range(segment):
        count -= tree_starts[earlier] - kv_starts[earlier]
    return count


@inlined
def window_before(window: Pointer, root: Pointer, tree: Tree, node: int, layout: StateLayout) -> None:
    """From the root's window and the records of the node's ancestors."""
    copy(window, root, layout.panels_at)
    for earlier in range(node):
        if tree.ancestors[tree.first_row + node] >> earlier & 1:
            shift_window(window, advance(tree.records, earlier * tree.record_stride), layout)


@inlined
def convolve(out: Pointer, inputs: Pointer, window: Pointer, taps: Pointer, bias: Pointer, layout: StateLayout) -> None:
    channels = layout.channels
    copy(out, bias, channels)
    for tap in range(layout.conv_size):
        source = inputs if tap == layout.conv_size - 1 else advance(window, tap * channels)
        weights = advance(taps, tap * channels)
        for index in range(channels):
            out[index] = fma(source[index], weights[index], out[index])


@kernel(*[FLOATS] * 6, LONGS, *[INTS] * 6, *[INT] * 5)
def short_conv(task: int, arguments: Pointer) -> None:
    (
        out,
        bcx,
        taps,
        bias,
        states,
        records,
        ancestors,
        row_starts,
        kv_starts,
        tree_starts,
        req_indices,
        slots,
        checkpoints,
        table_width,
        block_size,
        heads,
        channels,
        conv_size,
    ) = arguments[0]
    layout = native_state_layout(1, 0, channels, conv_size)
    segment, head = divmod(task, heads)
    first_row = np.int64(row_starts[segment])
    num_rows = row_starts[segment + 1] - first_row
    width = heads * channels
    out = advance(out, first_row * width + head * channels)
    req_index = np.int64(req_indices[segment])
    if slots[req_index] == NO_SLOT:
        for row in range(num_rows):
            clear(advance(out, row * width), channels)
        return

    states = advance(states, head * layout.state_size)
    state = advance(states, slots[req_index] * heads * layout.state_size)
    start = kv_starts[segment]
    if start == 0:
        clear(state, layout.state_size)
    num_known = tree_starts[segment] - start
    records = advance(
        records, (nodes_before(segment, row_starts, kv_starts, tree_starts) * heads + head) * layout.record_size
    )
    tree = Tree(num_known, num_rows - num_known, advance(ancestors, first_row), records, heads * layout.record_size)
    taps = advance(taps, head * conv_size * channels)
    memory = np.empty(max(channels, layout.panels_at), np.float32)
    scratch = start_of(memory)
    for row in range(num_rows):
        node = row - num_known
        inputs = scratch if node < 0 else advance(records, node * tree.record_stride)
        window = state if node < 0 else scratch
        if node >= 0:
            window_before(window, state, tree, node, layout)
        b = advance(bcx, 3 * (first_row + row) * width + head * channels)
        for index in range(channels):
            inputs[index] = b[index] * b[2 * width + index]
        target = advance(out, row * width)
        convolve(target, inputs, window, taps, advance(bias, head * channels), layout)
        for index in range(channels):
            target[index] *= b[width + index]
        if node < 0:
            shift_window(state, inputs, layout)
            slot = checkpoint_slot(advance(checkpoints, req_index * table_width), start + row + 1, block_size)
            if slot != NO_SLOT:
                copy(advance(states, slot * heads * layout.state_size), state, layout.state_size)
    memory[0] = 0  # keeps it alive until here
