"""The convolution over time that every recurrent layer has, and the short convolution, which is little else.

All rows convolve at once and read the state's window, so the new window waits in a buffer until the next kernel.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata
from ..states import Convolution, StateCache, StateTables
from .state_tiles import checkpoint_slot

INDICES = ["ancestors", "row_starts", "kv_starts", "tree_starts", "req_indices"]

_SEGMENT_TILE = tl.constexpr(256)
_WINDOW_TILE = tl.constexpr(1024)


def pass_arguments(layout: AttentionMetadata, tables: StateTables, cache: StateCache, layer: int) -> list[Tensor | int]:
    """The INDICES, and then where states are kept."""
    stores = cache.states[layer], cache.records[layer], tables.slots, tables.checkpoints
    return [*(getattr(layout, name) for name in INDICES), *stores, tables.checkpoints.shape[1]]


def short_conv(
    bcx: Tensor, conv: Convolution, layout: AttentionMetadata, tables: StateTables, cache: StateCache, layer: int
) -> Tensor:
    shape = cache.shape
    segments = len(layout.req_indices)
    out = bcx.new_empty(len(bcx), shape.heads * shape.channels)
    windows = bcx.new_empty(segments, shape.heads, shape.window_size, dtype=torch.float32)
    _short_conv[len(bcx), shape.heads](
        bcx,
        conv.taps,
        conv.bias,
        out,
        windows,
        *pass_arguments(layout, tables, cache, layer),
        segments,
        HEADS=shape.heads,
        CONV_SIZE=shape.conv_size,
        CHANNELS=shape.channels,
        CHANNEL_TILE=triton.next_power_of_2(shape.channels),
        RECORD_SIZE=cache.records.shape[-1],
        BLOCK_SIZE=tables.block_size,
    )
    _move_windows[segments, shape.heads](
        windows, cache.states[layer], layout.req_indices, tables.slots, WINDOW_SIZE=shape.window_size
    )
    return out


@triton.jit(do_not_specialize=[*INDICES, "table_width", "segments"])
def _short_conv(
    bcx: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    windows: tl.tensor,
    ancestors: tl.tensor,
    row_starts: tl.tensor,
    kv_starts: tl.tensor,
    tree_starts: tl.tensor,
    req_indices: tl.tensor,
    states: tl.tensor,
    records: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    table_width: tl.int32,
    segments: tl.int32,
    HEADS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * CHANNELS
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, CHANNEL_TILE)
    inside = channels < CHANNELS
    columns = tl.program_id(1) * CHANNELS + channels
    segment = segment_of(row, row_starts, segments)
    req_index = tl.load(req_indices + segment).to(tl.int64)
    slot = tl.load(slots + req_index).to(tl.int64)
    if slot < 0:
        tl.store(out + row * WIDTH + columns, 0.0, inside)
        return
    total, _ = convolve_row(
        bcx + columns,
        (taps, bias, windows),
        (segment, ancestors, row_starts, kv_starts, tree_starts),
        (states, records, slot, checkpoints + req_index * table_width),
        3 * WIDTH,
        2 * WIDTH,
        HEADS,
        CONV_SIZE,
        CHANNELS,
        (CONV_SIZE - 1) * CHANNELS,
        RECORD_SIZE,
        BLOCK_SIZE,
    )
    gates = tl.load(bcx + (3 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, total * gates, inside)


@triton.jit(do_not_specialize=["req_indices"])
def _move_windows(
    windows: tl.tensor, states: tl.tensor, req_indices: tl.tensor, slots: tl.tensor, WINDOW_SIZE: tl.constexpr
) -> None:
    slot = tl.load(slots + tl.load(req_indices + tl.program_id(0))).to(tl.int64)
    if slot >= 0:
        heads = tl.num_programs(1)
        pending = windows + (tl.program_id(0).to(tl.int64) * heads + tl.program_id(1)) * WINDOW_SIZE
        copy_window(states + (slot * heads + tl.program_id(1)) * WINDOW_SIZE, pending, WINDOW_SIZE)


@triton.jit
def convolve_row(
    inputs: tl.tensor,
    conv: tl.tuple,
    layout: tl.tuple,
    stores: tl.tuple,
    STRIDE: tl.constexpr,
    FACTOR_AT: tl.constexpr,
    HEADS: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """For the program's row and key head: the sums, and if it is a node its record, which gets the inputs here.

    `inputs` points to each channel in the batch's first row. A factor of it may lie FACTOR_AT further on.
    """
    taps, bias, windows = conv
    segment, ancestors, row_starts, kv_starts, tree_starts = layout
    states, records, slot, checkpoints = stores
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    first_row = tl.load(row_starts + segment).to(tl.int64)
    start = tl.load(kv_starts + segment)
    num_known = tl.load(tree_starts + segment) - start
    place = row - first_row
    lineage = tl.load(ancestors + row)
    saved = tl.where(lineage != 0, -1, checkpoint_slot(checkpoints, start + place + 1, BLOCK_SIZE))
    node = nodes_before(segment, row_starts, kv_starts, tree_starts) + place - num_known
    record = records + (node * HEADS + head) * RECORD_SIZE

    channels = tl.arange(0, inputs.shape[0])
    inside = channels < CHANNELS
    window = states + (slot * HEADS + head) * STATE_SIZE + (CONV_SIZE - 1) * CHANNELS + channels  # at its end
    pending = windows + (segment.to(tl.int64) * HEADS + head) * (CONV_SIZE - 1) * CHANNELS
    total = tl.load(bias + head * CHANNELS + channels, inside, other=0.0)
    source = place  # counted from the segment's first row. Below 0, it is in the window.
    for back in tl.static_range(CONV_SIZE):
        tap = CONV_SIZE - 1 - back
        in_row = inputs + (first_row + source) * STRIDE
        in_batch = tl.load(in_row, inside & (source >= 0), other=0.0).to(tl.float32)
        if FACTOR_AT != 0:
            in_batch *= tl.load(in_row + FACTOR_AT, inside & (source >= 0), other=0.0).to(tl.float32)
        in_window = tl.load(window + source * CHANNELS, inside & (source < 0) & (start > 0), other=0.0)
        x = tl.where(source >= 0, in_batch, in_window)
        total = tl.fma(x, tl.load(taps + (head * CONV_SIZE + tap) * CHANNELS + channels, inside, other=0.0), total)
        if back == 0:
            tl.store(record + channels, x, inside & (lineage != 0))
        if back < CONV_SIZE - 1:
            offsets = (tap - 1) * CHANNELS + channels
            tl.store(pending + offsets, x, inside & (place == num_known - 1))
            tl.store(states + (saved * HEADS + head) * STATE_SIZE + offsets, x, inside & (saved >= 0))
        source = _parent_of(source, lineage, num_known)
    return total, record


@triton.jit
def copy_window(target: tl.tensor, source: tl.tensor, WINDOW_SIZE: tl.constexpr) -> None:
    for first in range(0, WINDOW_SIZE, _WINDOW_TILE):
        part = first + tl.arange(0, _WINDOW_TILE)
        tl.store(target + part, tl.load(source + part, part < WINDOW_SIZE), part < WINDOW_SIZE)


@triton.jit
def segment_of(row: tl.tensor, row_starts: tl.tensor, segments: tl.tensor) -> tl.tensor:
    """The number of segments that end before the row."""
    count = tl.zeros([], tl.int32)
    for first in range(0, segments, _SEGMENT_TILE):
        indices = first + tl.arange(0, _SEGMENT_TILE)
        ends = tl.load(row_starts + indices + 1, indices < segments, other=2**30)
        count += tl.sum((ends <= row).to(tl.int32))
    return count


@triton.jit
def nodes_before(segment: tl.tensor, row_starts: tl.tensor, kv_starts: tl.tensor, tree_starts: tl.tensor) -> tl.tensor:
    count = tl.load(row_starts + segment)
    for first in range(0, segment, _SEGMENT_TILE):
        indices = first + tl.arange(0, _SEGMENT_TILE)
        earlier = indices < segment
        count -= tl.sum(
            tl.load(tree_starts + indices, earlier, other=0) - tl.load(kv_starts + indices, earlier, other=0)
        )
    return count.to(tl.int64)


@triton.jit
def _parent_of(place: tl.tensor, lineage: tl.tensor, num_known: tl.tensor) -> tl.tensor:
    """Of a row on the way to the node with these ancestors. Both are counted from the segment's first."""
    nodes = tl.arange(0, 64).to(tl.int64)
    is_before = ((lineage >> nodes & 1) != 0) & (nodes < place - num_known)
    return tl.where(place < num_known, place - 1, num_known + tl.max(tl.where(is_before, nodes, -1)))
