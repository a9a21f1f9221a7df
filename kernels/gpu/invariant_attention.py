"""Attention that gives a token the same bits in any batch: as a prefill row, a decode or a draft node.

Everything follows from a key's position, not from its slot. Tiles of keys start at multiples of their size. Runs of
`_RUN` positions are dealt in turn to a fixed number of splits, which so share a context of any length evenly. Each
split is summed in order of position, and the splits are folded first to last: by a second launch if each had a
program, and otherwise in the registers of the only one. A tile or a split of which a lane sees nothing changes none
of its bits, so it does not matter what the other lanes see.

From the first draft node on, branches differ in the key at a position. Those tiles are gathered once for each branch.

A latent key is a value and then a tail. They are multiplied apart, since together they fit no tile.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata, KVCache
from .attention_arguments import CHANGING_GRID, CHANGING_INPUTS, grid_arguments, input_arguments
from .attention_plan import FIXED_SPLITS, plan_invariant_launch
from .attention_tiles import (
    NO_PEAK,
    absorb,
    empty_softmax,
    first_part,
    lane_offsets,
    load_kv,
    load_tails,
    locate_tile,
    score_drafts,
    score_keys,
    start_softmax,
    start_with_sinks,
    store_softmax,
)
from .chaining import await_previous, chained
from .tuning import Tuning

_RUN = tl.constexpr(128)
_SPLITS = tl.constexpr(FIXED_SPLITS)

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
    out = queries.new_empty(len(queries), shape.heads * group * shape.value_dim)
    tail = shape.head_dim - shape.value_dim
    launch = plan_invariant_launch(layout, shape, queries.dtype, group, tuning)
    # Left to itself, the compiler could fuse a product with a sum in one copy of a formula and not in another.
    tile = launch.tile
    grid = grid_arguments(out, layout, shape, group, launch) | {"enable_fp_fusion": False} | chained(out.device)
    _attend_by_position[launch.tiles, shape.heads, launch.splits](
        **input_arguments(queries, layout, cache, layer, window, scale, sinks, tuning),
        **grid,
        KEY_TILE=tile.keys,
        TAIL=tail,
        TAIL_TILE=max(16, triton.next_power_of_2(tail)),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    if launch.splits > 1:
        _fold_splits[launch.tiles, shape.heads, min(tile.lanes, layout.max_segment_rows * group)](**grid, num_warps=1)
    return out


@triton.jit(do_not_specialize=[*CHANGING_INPUTS, *CHANGING_GRID])
def _attend_by_position(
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
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One tile of lanes and one KV head, for one split or for all of them."""
    await_previous(CHAINED)
    segment, first_lane, end_lane = locate_tile(row_starts, segments, above, up_to, GROUP, LANES)
    if first_lane >= end_lane:
        return
    lanes = first_lane + tl.arange(0, LANES)
    live = lanes < end_lane
    lanes = tl.minimum(lanes, end_lane - 1)  # spare lanes repeat the last one, so only the stores need a mask
    rows = lanes // GROUP
    dims = tl.arange(0, DIM_TILE)[None, :]
    offsets = lane_offsets(lanes, KV_HEADS, GROUP, HEAD_DIM)[:, None] + dims
    queries += lane_offsets(lanes, KV_HEADS, GROUP, HEAD_DIM + TAIL)[:, None]
    query = tl.load(queries + dims, dims < HEAD_DIM, other=0.0)
    tail_dims = tl.arange(0, TAIL_TILE)[None, :]
    query_tail = tl.load(queries + HEAD_DIM + tail_dims, tail_dims < TAIL, other=0.0)
    position = tl.load(positions + rows)
    newest = tl.load(last_keys + rows)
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
            query, keys, values, table, position, first_key, KV_HEADS, HEAD_DIM, BLOCK_SIZE, TAIL
        )

    # Nothing outside [begin, end) is read. Every lane finds the same keys in the tiles before the fork.
    begin = tl.min(oldest)
    end = tl.max(newest) + 1
    first_tile = begin // KEY_TILE
    end_tile = tl.cdiv(end, KEY_TILE)
    fork_tile = tl.maximum(first_tile, tl.where(end > tree_start, tree_start // KEY_TILE, end_tile))
    for split in range(tl.program_id(2), tl.minimum(tl.cdiv(end, _RUN), _SPLITS), tl.num_programs(2)):
        split_peak, split_total, split_output = empty_softmax(LANES, DIM_TILE)
        fork = _tiles_before(fork_tile, split, KEY_TILE)
        for turn in range(_tiles_before(first_tile, split, KEY_TILE), fork):
            places = _positions_of(turn, split, KEY_TILE)
            present = (places >= begin) & (places < end)
            key, value = load_kv(keys, values, table, places, present, KV_HEADS, HEAD_DIM, DIM_TILE, BLOCK_SIZE, TAIL)
            seen = (places[None, :] >= oldest[:, None]) & (places[None, :] <= newest[:, None])
            scores = score_keys(query, key)
            if TAIL > 0:
                tails = load_tails(keys, table, places, present, HEAD_DIM, TAIL, TAIL_TILE, BLOCK_SIZE)
                scores = _add_tails(scores, query_tail, tails)
            scores = tl.where(seen, scores, -_INFINITY)
            split_peak, split_total, split_output = absorb(
                split_peak, split_total, split_output, scores, value.to(query.dtype), SCALE
            )

        # Each pass takes one tile and one branch, and serves the waiting lanes that lie on that branch.
        late_turn = fork
        end_turn = _tiles_before(end_tile, split, KEY_TILE)
        waiting = live
        while late_turn < end_turn:
            lineage = tl.load(ancestors + rows) & 0x7FFFFFFFFFFFFFFF  # a negative mask would wait for ever
            branch = tl.max(tl.where(waiting, lineage, 0))  # the last node, which has no descendant that still waits
            served = waiting & (lineage & ~branch == 0)
            places = _positions_of(late_turn, split, KEY_TILE)
            present = (places >= begin) & (places <= tl.max(tl.where(served, newest, 0)))
            indices = tl.where(places < tree_start, places, tree_start + _nodes_at(branch, places - tree_start))
            key, value = load_kv(keys, values, table, indices, present, KV_HEADS, HEAD_DIM, DIM_TILE, BLOCK_SIZE, TAIL)
            seen = (places[None, :] >= oldest[:, None]) & (places[None, :] <= tl.where(served, newest, -1)[:, None])
            scores, finite_value = score_drafts(query, key, value)
            if TAIL > 0:
                tails = load_tails(keys, table, indices, present, HEAD_DIM, TAIL, TAIL_TILE, BLOCK_SIZE)
                scores = _add_tails(scores, query_tail, tails)
            split_peak, split_total, split_output = absorb(
                split_peak, split_total, split_output, tl.where(seen, scores, -_INFINITY), finite_value, SCALE
            )
            waiting &= ~served
            finished = 1 - tl.max(waiting.to(tl.int32))
            waiting |= live & (finished == 1)
            late_turn += finished

        peak, total, kept, added = _fold(peak, total, split_peak, split_total)
        output = output * kept[:, None] + split_output * added[:, None]

    store_softmax(out + offsets, part_outputs, part_peaks, part_totals, peak, total, output, live, KV_HEADS, HEAD_DIM)


@triton.jit(do_not_specialize=CHANGING_GRID)
def _fold_splits(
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
    CHAINED: tl.constexpr,
) -> None:
    """One lane's output, by the very steps of a program that has all the splits."""
    await_previous(CHAINED)
    _, first_lane, end_lane = locate_tile(row_starts, segments, above, up_to, GROUP, LANES)
    lane = first_lane + tl.program_id(2)
    if lane >= end_lane:
        return
    dims = tl.arange(0, DIM_TILE)
    in_head = dims < HEAD_DIM
    parts = first_part(tl.program_id(2), _SPLITS, KV_HEADS, LANES)
    peak = tl.full([], NO_PEAK, tl.float32)
    total = tl.full([], 0, tl.float32)
    output = tl.zeros([DIM_TILE], tl.float32)
    for split in tl.static_range(_SPLITS):
        split_total = tl.load(part_totals + parts + split)
        # Masking by the total would make this load wait for that one.
        split_output = tl.load(part_outputs + (parts + split) * HEAD_DIM + dims, in_head)
        peak, total, kept, added = _fold(peak, total, tl.load(part_peaks + parts + split), split_total)
        output = output * kept + tl.where(split_total != 0, split_output, 0.0) * added
    tl.store(out + lane_offsets(lane, KV_HEADS, GROUP, HEAD_DIM) + dims, output / total, in_head)


@triton.jit
def _add_tails(scores: tl.tensor, query_tail: tl.tensor, tails: tl.tensor) -> tl.tensor:
    """As the product's own accumulator: a compiler would make it so in one loop and not in the other."""
    return tl.dot(query_tail, tl.trans(tails).to(query_tail.dtype), scores, input_precision="ieee")


@triton.jit
def _fold(
    peak: tl.tensor, total: tl.tensor, split_peak: tl.tensor, split_total: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The joint peak and total, and the factors for the two outputs."""
    new_peak = tl.maximum(peak, split_peak)
    kept = tl.exp2(peak - new_peak)
    added = tl.exp2(split_peak - new_peak)
    return new_peak, total * kept + split_total * added, kept, added


@triton.jit
def _tiles_before(tile: tl.tensor, split: tl.tensor, KEY_TILE: tl.constexpr) -> tl.tensor:
    """How many of the tiles of keys before this one belong to the split."""
    RUN: tl.constexpr = _RUN // KEY_TILE
    return tile // (RUN * _SPLITS) * RUN + tl.minimum(tl.maximum(tile % (RUN * _SPLITS) - split * RUN, 0), RUN)


@triton.jit
def _positions_of(turn: tl.tensor, split: tl.tensor, KEY_TILE: tl.constexpr) -> tl.tensor:
    """Of the split's tile number `turn`."""
    RUN: tl.constexpr = _RUN // KEY_TILE
    runs = turn // RUN
    return (runs * _SPLITS + split) * _RUN + (turn - runs * RUN) * KEY_TILE + tl.arange(0, KEY_TILE)


@triton.jit
def _nodes_at(branch: tl.tensor, levels: tl.tensor) -> tl.tensor:
    """The branch's node at each level, counted from 0: the place of that set bit of its mask."""
    reached = tl.cumsum(((branch >> tl.arange(0, 64).to(tl.int64)) & 1).to(tl.int32))
    return tl.sum((reached[None, :] <= levels[:, None]).to(tl.int32), axis=1)
