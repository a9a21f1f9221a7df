"""Gated DeltaNet and Mamba-2: convolution, recurrence and gate, with a task for each segment and key head."""

import math
from typing import NamedTuple

import numpy as np

from ..states import L2_EPS, NO_SLOT, SOFTPLUS_THRESHOLD
from .causal_conv import Tree, convolve, nodes_before, window_before
from .compiling import FLOATS, INT, INTS, LONGS, REAL, Pointer, called, inlined, kernel
from .elementwise import dot, rms_norm, sigmoid, silu
from .scalars import advance, exp, fma, start_of
from .state_layout import (
    BETA,
    CORRECTION,
    DECAY,
    OVERLAP,
    SKIP,
    StateLayout,
    checkpoint_slot,
    clear,
    copy,
    delta_of,
    factors_of,
    native_state_layout,
    panel_offset,
    shift_window,
    update_panel,
)
from .state_panels import PANEL, project

_RUN_ROWS = 32  # of known tokens, for which a panel stays in the cache
_LINE_BYTES = 64


class _Head(NamedTuple):
    """A task's part of the arguments. Pointers into the batch are at its segment's first row."""

    out: Pointer
    out_stride: int
    query: Pointer
    key: Pointer
    values: Pointer
    qkv_stride: int
    b: Pointer
    a: Pointer
    ba_stride: int
    taps: Pointer
    conv_bias: Pointer
    decay_rates: Pointer
    dt_bias: Pointer
    is_delta_rule: bool
    skip: Pointer
    least_step: float
    most_step: float


@kernel(*[FLOATS] * 4, INTS, *[FLOATS] * 6, LONGS, *[INTS] * 6, *[INT] * 10, FLOATS, INT, INT, *[REAL] * 3)
def linear_attention(task: int, arguments: Pointer) -> None:
    (
        out,
        qkv,
        z,
        ba,
        columns,
        taps,
        conv_bias,
        decay_rates,
        dt_bias,
        states,
        records,
        ancestors,
        row_starts,
        kv_starts,
        tree_starts,
        req_indices,
        slots,
        checkpoints,
        qkv_stride,
        z_stride,
        ba_stride,
        table_width,
        block_size,
        heads,
        group,
        key_dim,
        value_dim,
        conv_size,
        norm_or_skip,
        is_delta_rule,
        sigmoid_gate,
        eps,
        least_step,
        most_step,
    ) = arguments[0]
    layout = native_state_layout(group, key_dim, value_dim, conv_size)
    segment, head = divmod(task, heads)
    first_row = np.int64(row_starts[segment])
    num_rows = row_starts[segment + 1] - first_row
    width = group * value_dim
    out = advance(out, (first_row * heads + head) * width)
    req_index = np.int64(req_indices[segment])
    if slots[req_index] == NO_SLOT:
        for row in range(num_rows):
            clear(advance(out, row * heads * width), width)
        return

    qkv = advance(qkv, first_row * qkv_stride)
    b = advance(ba, first_row * ba_stride + head * group)
    own = _Head(
        out,
        heads * width,
        advance(qkv, columns[3 * head]),
        advance(qkv, columns[3 * head + 1]),
        advance(qkv, columns[3 * head + 2]),
        qkv_stride,
        b,
        advance(b, is_delta_rule * heads * group),
        ba_stride,
        advance(taps, head * conv_size * layout.channels),
        advance(conv_bias, head * layout.channels),
        advance(decay_rates, head * group),
        advance(dt_bias, head * group),
        is_delta_rule != 0,
        advance(norm_or_skip, head * group),
        least_step,
        most_step,
    )
    states = advance(states, head * layout.state_size)
    slot_stride = heads * layout.state_size
    state = advance(states, slots[req_index] * slot_stride)
    start = kv_starts[segment]
    if start == 0:
        clear(state, layout.state_size)

    num_known = tree_starts[segment] - start
    run_size = min(num_known, _RUN_ROWS) * layout.record_size
    memory = np.empty(_LINE_BYTES + 2 * PANEL + run_size + layout.panels_at + key_dim * PANEL, np.float32)
    sums = advance(start_of(memory), -np.int64(memory.ctypes.data) % _LINE_BYTES // 4)
    scratch = advance(sums, 2 * PANEL)
    checkpoints = advance(checkpoints, req_index * table_width)
    for first in range(0, num_known, _RUN_ROWS):
        count = min(_RUN_ROWS, num_known - first)
        saving = _Checkpoints(states, slot_stride, checkpoints, block_size, start + first)
        _run_known(own, first, count, state, scratch, sums, saving, layout)
    if num_rows > num_known:
        first_node = nodes_before(segment, row_starts, kv_starts, tree_starts)
        records = advance(records, (first_node * heads + head) * layout.record_size)
        tree = Tree(num_known, num_rows - num_known, advance(ancestors, first_row), records, heads * layout.record_size)
        _run_nodes(own, tree, state, scratch, sums, layout)
    memory[0] = 0  # keeps it alive until here

    for row in range(num_rows):
        for value_head in range(group):
            y = advance(out, row * own.out_stride + value_head * value_dim)
            gates = advance(z, (first_row + row) * z_stride + head * width + value_head * value_dim)
            if is_delta_rule:
                rms_norm(y, y, norm_or_skip, value_dim, eps)
            for index in range(value_dim):
                y[index] *= sigmoid(gates[index]) * (np.float32(1) if sigmoid_gate else gates[index])


class _Checkpoints(NamedTuple):
    states: Pointer  # this head's, in slot 0
    slot_stride: int
    table: Pointer
    block_size: int
    length: int  # before the first row


@inlined
def _run_known(
    own: _Head,
    first: int,
    count: int,
    state: Pointer,
    records: Pointer,
    sums: Pointer,
    saving: _Checkpoints,
    layout: StateLayout,
) -> None:
    for index in range(count):
        record = advance(records, index * layout.record_size)
        _begin_record(record, own, first + index, state, layout)
        shift_window(state, record, layout)
        _save(saving, index, state, 0, layout.panels_at)
    for value_head in range(layout.group):
        for panel in range(layout.panels):
            offset = panel_offset(value_head, panel, layout)
            matrix = advance(state, offset)
            for index in range(count):
                record = advance(records, index * layout.record_size)
                out = advance(own.out, (first + index) * own.out_stride)
                _read_panel(out, matrix, record, sums, value_head, panel, layout)
                update_panel(matrix, matrix, record, value_head, panel, layout)
                _save(saving, index, state, offset, layout.key_dim * PANEL)


@inlined
def _run_nodes(own: _Head, tree: Tree, root: Pointer, branch: Pointer, sums: Pointer, layout: StateLayout) -> None:
    """A node reads its parent's state, which is built in `branch` from the records. So a leaf costs no update."""
    stride = tree.record_stride
    for node in range(tree.size):
        window_before(branch, root, tree, node, layout)
        _begin_record(advance(tree.records, node * stride), own, tree.first_row + node, branch, layout)
    for value_head in range(layout.group):
        for panel in range(layout.panels):
            root_matrix = advance(root, panel_offset(value_head, panel, layout))
            applied = 0  # the nodes whose records `branch` has
            for node in range(tree.size):
                row = tree.first_row + node
                wanted = tree.ancestors[row] ^ 1 << node
                if applied & ~wanted:
                    applied = 0
                for earlier in range(node):
                    if (wanted & ~applied) >> earlier & 1:
                        record = advance(tree.records, earlier * stride)
                        update_panel(branch, branch if applied else root_matrix, record, value_head, panel, layout)
                        applied |= 1 << earlier
                out = advance(own.out, row * own.out_stride)
                record = advance(tree.records, node * stride)
                _read_panel(out, branch if applied else root_matrix, record, sums, value_head, panel, layout)


@called
def _begin_record(record: Pointer, own: _Head, row: int, window: Pointer, layout: StateLayout) -> None:
    """All of it but the deltas."""
    key_dim = layout.key_dim
    channels = layout.channels
    copy(record, advance(own.query, row * own.qkv_stride), key_dim)
    copy(advance(record, key_dim), advance(own.key, row * own.qkv_stride), key_dim)
    copy(advance(record, 2 * key_dim), advance(own.values, row * own.qkv_stride), channels - 2 * key_dim)

    mixed = advance(record, channels)
    convolve(mixed, record, window, own.taps, own.conv_bias, layout)
    for index in range(channels):
        mixed[index] = silu(mixed[index])
    key = advance(mixed, key_dim)
    if own.is_delta_rule:
        _set_length(mixed, key_dim, 1 / math.sqrt(key_dim))
        _set_length(key, key_dim, 1.0)

    overlap = dot(mixed, key, key_dim)
    for value_head in range(layout.group):
        logit = np.float64(own.a[row * own.ba_stride + value_head] + own.dt_bias[value_head])
        step = logit if logit > SOFTPLUS_THRESHOLD else math.log1p(math.exp(logit))
        step = own.least_step if step < own.least_step else own.most_step if step > own.most_step else step
        factors = factors_of(record, value_head, layout)
        factors[DECAY] = exp(np.float32(-own.decay_rates[value_head] * step))
        factors[OVERLAP] = overlap
        if own.is_delta_rule:
            factors[BETA] = sigmoid(own.b[row * own.ba_stride + value_head])
            factors[CORRECTION] = factors[DECAY]
            factors[SKIP] = 0
        else:
            factors[BETA] = step
            factors[CORRECTION] = 0
            factors[SKIP] = own.skip[value_head]


@called
def _read_panel(
    out: Pointer, matrix: Pointer, record: Pointer, sums: Pointer, value_head: int, panel: int, layout: StateLayout
) -> None:
    """Gives the row's output and its delta, from the state before it."""
    query = advance(record, layout.channels)
    project(sums, matrix, query, advance(query, layout.key_dim), layout.key_dim)
    factors = factors_of(record, value_head, layout)
    decay = factors[DECAY]
    beta = factors[BETA]
    overlap = factors[OVERLAP]
    correction = factors[CORRECTION]
    skip = factors[SKIP]
    first = value_head * layout.value_dim + panel * PANEL
    values = advance(query, 2 * layout.key_dim + first)
    deltas = advance(delta_of(record, value_head, layout), panel * PANEL)
    width = min(PANEL, layout.value_dim - panel * PANEL)
    for index in range(width):
        deltas[index] = beta * fma(-correction, sums[PANEL + index], values[index])
    for index in range(width):
        out[first + index] = fma(skip, values[index], fma(overlap, deltas[index], decay * sums[index]))
    clear(advance(deltas, width), PANEL - width)


@inlined
def _save(saving: _Checkpoints, index: int, state: Pointer, offset: int, count: int) -> None:
    """A part of the state, if a checkpoint is wanted after the row `index`."""
    slot = checkpoint_slot(saving.table, saving.length + index + 1, saving.block_size)
    if slot != NO_SLOT:
        copy(advance(saving.states, slot * saving.slot_stride + offset), advance(state, offset), count)


@inlined
def _set_length(x: Pointer, count: int, length: float) -> None:
    scale = np.float32(length / np.sqrt(dot(x, x, count) + L2_EPS))
    for index in range(count):
        x[index] *= scale
