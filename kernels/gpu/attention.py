"""Paged tree attention: prefill, decoding and verification in one batch, on the grids of `attention_plan.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata, KVCache
from .attention_arguments import CHANGING_GRID, CHANGING_INPUTS, NO_WINDOW, grid_arguments, input_arguments
from .attention_plan import MOST_SPLITS, SPLIT_GRAIN, plan_launches
from .attention_tiles import (
    NO_PEAK,
    absorb,
    empty_softmax,
    first_part,
    lane_offsets,
    load_kv,
    locate_tile,
    score_drafts,
    score_keys,
    start_softmax,
    start_with_sinks,
    store_softmax,
)
from .tuning import Tuning

_SPLIT_GRAIN = tl.constexpr(SPLIT_GRAIN)
_NODE_TILE = 32

_INFINITY = tl.constexpr(float("inf"))


def attend(
    queries: Tensor,
    layout: AttentionMetadata,
    cache: KVCache,
    layer: int,
    window: int,
    scale: float,
    sinks: Tensor | None,
    tuning: Tuning,
) -> Tensor:
    shape = cache.shape
    group = queries.shape[1] // (shape.heads * shape.head_dim)
    inputs = input_arguments(queries, layout, cache, layer, window, scale, sinks, tuning)
    out = torch.empty_like(queries)
    for launch in plan_launches(layout, shape, queries.dtype, group, window or NO_WINDOW, tuning):
        tile = launch.tile
        grid = grid_arguments(out, layout, shape, group, launch)
        _attend[launch.tiles, shape.heads, launch.splits](
            layout.kv_starts,
            **inputs,
            **grid,
            KEY_TILE=tile.keys,
            NODE_TILE=min(tile.keys, _NODE_TILE),
            SKIP_MASKS=tile == tuning.prefill,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        if launch.splits > 1:
            used_lanes = min(tile.lanes, layout.max_segment_rows * group)
            _merge_splits[launch.tiles, shape.heads, used_lanes](launch.splits, **grid, SPLIT_TILE=MOST_SPLITS)
    return out


@triton.jit(do_not_specialize=["kv_starts", *CHANGING_INPUTS, *CHANGING_GRID])
def _attend(
    kv_starts: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    last_keys: tl.tensor,
    ancestors: tl.tensor,
    tree_starts: tl.tensor,
    first_keys: tl.tensor,
    sinks: tl.tensor,
    req_indices: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.int32,
    window: tl.int32,
    out: tl.tensor,
    part_outputs: tl.tensor,
    part_peaks: tl.tensor,
    part_totals: tl.tensor,
    row_starts: tl.tensor,
    segments: tl.int32,
    above: tl.int32,
    up_to: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    LANES: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    NODE_TILE: tl.constexpr,
    SKIP_MASKS: tl.constexpr,
) -> None:
    """One tile of lanes, one KV head and one split of the keys."""
    segment, first_lane, end_lane = locate_tile(row_starts, segments, above, up_to, GROUP, LANES)
    if first_lane >= end_lane:
        return
    lanes = first_lane + tl.arange(0, LANES)
    live = lanes < end_lane
    lanes = tl.minimum(lanes, end_lane - 1)  # spare lanes repeat the last one, so only the stores need a mask
    rows = lanes // GROUP
    dims = tl.arange(0, DIM_TILE)[None, :]
    offsets = lane_offsets(lanes, KV_HEADS, GROUP, HEAD_DIM)[:, None] + dims
    query = tl.load(queries + offsets, dims < HEAD_DIM, other=0.0)
    position = tl.load(positions + rows)
    oldest = position - window + 1
    tree_start = tl.load(tree_starts + segment)
    table = block_tables + tl.load(req_indices + segment).to(tl.int64) * table_stride
    if first_keys is None:
        oldest = tl.maximum(oldest, 0)
        peak, total, output = empty_softmax(LANES, DIM_TILE)
        if sinks is not None:
            peak, total = start_with_sinks(sinks, lanes, GROUP)
    else:
        first_key = tl.load(first_keys + segment)
        oldest = tl.maximum(oldest, first_key)
        peak, total, output = start_softmax(
            query, keys, values, table, position, first_key, KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )

    # Known tokens. Nothing outside [begin, end) is read: not its slot, nor its entry in the block table.
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    newest = tl.minimum(tl.load(last_keys + rows), tree_start - 1)
    begin, end = _share_of_keys(tl.min(oldest), tl.max(newest) + 1, split, splits)
    clear_begin = 0
    clear_length = 0
    if SKIP_MASKS:
        # Where arithmetic is the limit, the tiles that every lane sees whole get a loop with no masks.
        clear_begin = tl.cdiv(tl.maximum(begin, tl.max(oldest)), KEY_TILE) * KEY_TILE
        clear_length = tl.maximum(tl.minimum(end, tl.min(newest) + 1) - clear_begin, 0) // KEY_TILE * KEY_TILE
        everywhere = tl.full([KEY_TILE], 1, tl.int1)
        for first in range(clear_begin, clear_begin + clear_length, KEY_TILE):
            indices = first + tl.arange(0, KEY_TILE)
            key, value = load_kv(keys, values, table, indices, everywhere, KV_HEADS, HEAD_DIM, DIM_TILE, BLOCK_SIZE)
            peak, total, output = absorb(peak, total, output, score_keys(query, key), value.to(query.dtype), SCALE)
    for first in range(begin // KEY_TILE * KEY_TILE, end - clear_length, KEY_TILE):
        indices = first + tl.where(first < clear_begin, 0, clear_length) + tl.arange(0, KEY_TILE)
        present = (indices >= begin) & (indices < end)
        key, value = load_kv(keys, values, table, indices, present, KV_HEADS, HEAD_DIM, DIM_TILE, BLOCK_SIZE)
        seen = indices[None, :] >= tl.maximum(oldest, begin)[:, None]
        seen &= indices[None, :] <= tl.minimum(newest, end - 1)[:, None]
        scores = tl.where(seen, score_keys(query, key), -_INFINITY)
        peak, total, output = absorb(peak, total, output, scores, value.to(query.dtype), SCALE)

    # Draft nodes, up to the tile's last row. They go to the last split, which has the fewest known tokens.
    # Node 0 lies before the segment's first row if an earlier call stored it.
    row_of_node_0 = tl.load(row_starts + segment) + tree_start - tl.load(kv_starts + segment)
    node_count = tl.where(split == splits - 1, (end_lane - 1) // GROUP + 1 - row_of_node_0, 0)
    lineage = _drop_oldest(tl.load(ancestors + rows), oldest - tree_start)
    for first in tl.range(0, node_count, NODE_TILE, num_stages=1):
        nodes = first + tl.arange(0, NODE_TILE)
        present = nodes < node_count
        indices = tree_start + nodes
        key, value = load_kv(keys, values, table, indices, present, KV_HEADS, HEAD_DIM, DIM_TILE, BLOCK_SIZE)
        seen = (lineage[:, None] >> nodes[None, :].to(tl.int64)) & 1 != 0
        scores, finite_value = score_drafts(query, key, value)
        peak, total, output = absorb(peak, total, output, tl.where(seen, scores, -_INFINITY), finite_value, SCALE)

    store_softmax(out + offsets, part_outputs, part_peaks, part_totals, peak, total, output, live, KV_HEADS, HEAD_DIM)


@triton.jit(do_not_specialize=["splits", *CHANGING_GRID])
def _merge_splits(
    splits: tl.int32,
    out: tl.tensor,
    part_outputs: tl.tensor,
    part_peaks: tl.tensor,
    part_totals: tl.tensor,
    row_starts: tl.tensor,
    segments: tl.int32,
    above: tl.int32,
    up_to: tl.int32,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    LANES: tl.constexpr,
    SPLIT_TILE: tl.constexpr,
) -> None:
    """One lane's output, from its splits weighted by their share of the softmax."""
    _, first_lane, end_lane = locate_tile(row_starts, segments, above, up_to, GROUP, LANES)
    lane = first_lane + tl.program_id(2)
    if lane >= end_lane:
        return
    dims = tl.arange(0, DIM_TILE)
    in_head = dims < HEAD_DIM
    parts = first_part(tl.program_id(2), splits, KV_HEADS, LANES) + tl.arange(0, SPLIT_TILE)
    peaks = tl.load(part_peaks + parts, tl.arange(0, SPLIT_TILE) < splits, other=NO_PEAK)
    totals = tl.load(part_totals + parts, tl.arange(0, SPLIT_TILE) < splits, other=0.0)
    written = (totals != 0)[:, None] & in_head[None, :]
    outputs = tl.load(part_outputs + parts[:, None] * HEAD_DIM + dims[None, :], written, other=0.0)
    weights = tl.exp2(peaks - tl.max(peaks))
    merged = tl.sum(outputs * weights[:, None], axis=0) / tl.sum(totals * weights)
    tl.store(out + lane_offsets(lane, KV_HEADS, GROUP, HEAD_DIM) + dims, merged, in_head)


@triton.jit
def _share_of_keys(
    begin: tl.tensor, end: tl.tensor, split: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One split's part of [begin, end). Sized on the device, so a captured graph suits every context length."""
    base = begin // _SPLIT_GRAIN * _SPLIT_GRAIN
    span = tl.cdiv(tl.maximum(end - base, 0), splits * _SPLIT_GRAIN) * _SPLIT_GRAIN
    return tl.maximum(begin, base + split * span), tl.minimum(end, base + (split + 1) * span)


@triton.jit
def _drop_oldest(lineage: tl.tensor, counts: tl.tensor) -> tl.tensor:
    """Clear each mask's lowest bits, which are the ancestors that its window has passed."""
    for dropped in range(tl.max(counts)):
        lineage = tl.where(dropped < counts, lineage & (lineage - 1), lineage)
    return lineage
