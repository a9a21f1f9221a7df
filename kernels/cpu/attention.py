"""Paged tree attention.

A token's scores are laid out by logical position, with a draft node's ancestors right after the known tokens, and
every sum runs over exactly the keys that it sees, in that order. So it gets the same bits as a prefill row,
a decode row or a node on any branch, and whatever lies in other slots never touches it.

An int8 cache is multiplied as it is. A key's scale then goes into its score, and a value's into its weight.
"""

from typing import NamedTuple

import numpy as np

from .compiling import FLOATS, INT, INTS, LONGS, REAL, STORED, Pointer, called, inlined, kernel
from .elementwise import sum_of
from .pages import native_page_layout, page_scales
from .scalars import advance, exp, item_size, largest, start_of
from .tile import NARROW, TILE_ROWS, WIDE, narrow_tile, wide_tile

_TASK_TILES = 4  # tiles of lanes that share one pass over a KV head
_VALUE_SPAN = 64  # positions whose values stay in the L1 cache while every lane and column passes over them


class _Lanes(NamedTuple):
    """A task's working memory. A lane is one query head of one token."""

    total: int
    queries: Pointer  # [lanes, head_dim]
    scores: Pointer  # [lanes, stride]
    sums: Pointer  # [lanes, width]
    value_scales: Pointer  # [stride] by KV index, for an int8 cache
    stride: int
    width: int


def tokens_per_task(row_heads: int, group: int, threads: int) -> int:
    """Whole tiles of lanes: several if that still leaves each thread a few tasks."""
    tiles = min(_TASK_TILES, row_heads * group // (TILE_ROWS * 6 * threads) or 1)
    return tiles * TILE_ROWS // group or 1


@kernel(FLOATS, FLOATS, STORED, INTS, LONGS, *[INTS] * 6, *[INT] * 10, REAL)
def attend(task: int, arguments: Pointer) -> None:
    """There is a task for each KV head and row. One row in `task_tokens` does the work of those after it."""
    (
        out,
        queries,
        cache,
        positions,
        ancestors,
        row_starts,
        kv_starts,
        tree_starts,
        req_indices,
        block_tables,
        first_keys,
        has_first_keys,
        table_width,
        rows,
        segments,
        task_tokens,
        group,
        kv_heads,
        head_dim,
        block_size,
        window,
        scale,
    ) = arguments[0]
    head, row = divmod(task, rows)
    segment = _segment_of(row, row_starts, segments)
    if (row - row_starts[segment]) % task_tokens:
        return
    tokens = min(task_tokens, row_starts[segment + 1] - row)
    token_width = group * head_dim
    _, _, width, page_size = native_page_layout(head_dim, block_size, item_size(cache))
    pages = advance(cache, head * page_size)

    # KV indices and positions count from `origin`: the first block that one of these tokens sees.
    earliest = min(positions[row], tree_starts[segment])
    first_key = np.int64(first_keys[segment] if has_first_keys else 0)
    origin = _first_seen(earliest, window, first_key) // block_size * block_size
    table = advance(block_tables, req_indices[segment] * table_width + origin // block_size)
    end = kv_starts[segment] + row - row_starts[segment] + tokens
    if end <= tree_starts[segment]:  # padding rows stay at position 0, and may outnumber their table's slots
        end = positions[row + tokens - 1] + 1
    blocks = -(-(end - origin) // block_size)
    count = tokens * group
    stride = blocks * block_size + NARROW

    floats = np.empty(count * (head_dim + width + stride + 1) + stride, np.float32)
    offsets = np.empty(stride + 64, np.int64)
    sums = advance(start_of(floats), count * head_dim)
    scores = advance(sums, count * width)
    totals = advance(scores, count * stride)
    lanes = _Lanes(count, start_of(floats), scores, sums, advance(totals, count), stride, width)
    value_rows = start_of(offsets)
    for token in range(tokens):
        query = advance(queries, ((row + token) * kv_heads + head) * token_width)
        for index in range(token_width):
            lanes.queries[token * token_width + index] = query[index] * np.float32(scale)
    for index in range(count * width):
        sums[index] = 0

    _score(lanes, value_rows, pages, table, blocks, kv_heads, head_dim, block_size)
    _mix_values(
        lanes,
        totals,
        pages,
        value_rows,
        advance(positions, row),
        advance(ancestors, row),
        group,
        tree_starts[segment] - origin,
        origin,
        window,
        first_key,
    )
    for lane in range(count):
        target = advance(out, ((row + lane // group) * kv_heads + head) * token_width + lane % group * head_dim)
        for index in range(head_dim):
            target[index] = sums[lane * width + index] / totals[lane]
    floats[0] = offsets[0] = 0  # Numba frees an array after its last use, which a pointer is not


@called
def _score(
    lanes: _Lanes,
    value_rows: Pointer,
    pages: Pointer,
    table: Pointer,
    blocks: int,
    kv_heads: int,
    head_dim: int,
    block_size: int,
) -> None:
    """Score every lane against every slot of the blocks, and note where each slot's value lies."""
    key_stride, values_at, value_stride, page_size = native_page_layout(head_dim, block_size, item_size(pages))
    tiles = -(-lanes.total // TILE_ROWS)
    # Each tile's part in fetching the next page.
    share = page_size // tiles
    step = page_size * item_size(pages) // (head_dim * tiles)
    for block in range(blocks):
        page_at = np.int64(table[block]) * kv_heads * page_size
        next_page = advance(pages, np.int64(table[min(block + 1, blocks - 1)]) * kv_heads * page_size)
        value_row = page_at + values_at
        for slot in range(block * block_size, (block + 1) * block_size):
            value_rows[slot] = value_row
            value_row += value_stride
        for column in range(0, block_size, NARROW):
            for tile in range(tiles):
                lane = tile * TILE_ROWS
                scores = advance(lanes.scores, lane * lanes.stride + block * block_size + column)
                narrow_tile(
                    min(TILE_ROWS, lanes.total - lane),
                    scores,
                    lanes.stride,
                    False,
                    advance(lanes.queries, lane * head_dim),
                    head_dim,
                    advance(pages, page_at + column),
                    key_stride,
                    head_dim,
                    advance(next_page, share * tile),
                    step,
                )
        if item_size(pages) == 1:
            _scale_scores(lanes, advance(pages, page_at), block * block_size, head_dim, block_size)


@inlined
def _scale_scores(lanes: _Lanes, page: Pointer, first: int, head_dim: int, block_size: int) -> None:
    """Those of one int8 page, whose values' scales are noted for later."""
    key_scales, value_scales = page_scales(page, head_dim, block_size)
    for lane in range(lanes.total):
        scores = advance(lanes.scores, lane * lanes.stride + first)
        for slot in range(block_size):
            scores[slot] *= key_scales[slot]
    for slot in range(block_size):
        lanes.value_scales[first + slot] = value_scales[slot]


@called
def _mix_values(
    lanes: _Lanes,
    totals: Pointer,
    pages: Pointer,
    value_rows: Pointer,
    positions: Pointer,
    ancestors: Pointer,
    group: int,
    tree_start: int,
    origin: int,
    window: int,
    first_key: int,
) -> None:
    """The keys that all the tokens see are summed for all at once. Each sums those before and after by itself."""
    tokens = lanes.total // group
    path_rows = advance(value_rows, lanes.stride)
    shared_first = 0
    for token in range(tokens):
        shared_first = max(shared_first, _first_seen(positions[token], window, first_key) - origin)
    shared_end = max(shared_first, min(positions[0] + 1 - origin, tree_start))

    for token in range(tokens):
        first = _first_seen(positions[token], window, first_key) - origin
        end = positions[token] + 1 - origin
        for lane in range(token * group, (token + 1) * group):
            scores = advance(lanes.scores, lane * lanes.stride)
            _follow_path(advance(scores, tree_start), advance(scores, tree_start), ancestors[token])
            totals[lane] = _exponentiate(advance(scores, first), end - first)
            if item_size(pages) == 1:
                _scale_weights(scores, lanes.value_scales, first, min(end, tree_start), tree_start, ancestors[token])
        _add_values(lanes, token * group, group, pages, value_rows, first, min(end, tree_start, shared_first))
    _add_values(lanes, np.int64(0), lanes.total, pages, value_rows, shared_first, shared_end)
    for token in range(tokens):
        first = _first_seen(positions[token], window, first_key) - origin
        end = positions[token] + 1 - origin
        _add_values(lanes, token * group, group, pages, value_rows, max(first, shared_end), min(end, tree_start))
        _follow_path(path_rows, advance(value_rows, tree_start), ancestors[token])
        _add_values(lanes, token * group, group, pages, advance(path_rows, -tree_start), max(first, tree_start), end)


@inlined
def _segment_of(row: int, row_starts: Pointer, segments: int) -> int:
    low = 0
    high = segments
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if row_starts[middle] <= row else (low, middle)
    return low


@inlined
def _first_seen(position: int, window: int, first_key: int) -> int:
    return max(min(first_key, position), position + 1 - window if window else 0)


@inlined
def _follow_path(by_depth: Pointer, by_node: Pointer, ancestors: int) -> None:
    """Works in place too, since a node's depth never exceeds its index."""
    depth = node = 0
    while ancestors >> node:
        if ancestors >> node & 1:
            by_depth[depth] = by_node[node]
            depth += 1
        node += 1


@inlined
def _scale_weights(weights: Pointer, scales: Pointer, first: int, end: int, tree_start: int, ancestors: int) -> None:
    """Of the known tokens from `first` to `end`, and of the path, whose weights lie by depth and scales by node."""
    known = advance(weights, first)
    known_scales = advance(scales, first)
    for index in range(end - first):
        known[index] *= known_scales[index]
    depth = node = 0
    while ancestors >> node:
        if ancestors >> node & 1:
            weights[tree_start + depth] *= scales[tree_start + node]
            depth += 1
        node += 1


@inlined
def _exponentiate(scores: Pointer, count: int) -> np.float32:
    top = largest(scores, count)
    for index in range(count):
        scores[index] = exp(scores[index] - top)
    return sum_of(scores, count)


@called
def _add_values(
    lanes: _Lanes, first_lane: int, count: int, pages: Pointer, rows: Pointer, first: int, end: int
) -> None:
    wide_end = lanes.width // WIDE * WIDE
    for start in range(first, end, _VALUE_SPAN):
        depth = min(_VALUE_SPAN, end - start)
        offsets = advance(rows, start)
        for lane in range(first_lane, first_lane + count, TILE_ROWS):
            height = min(TILE_ROWS, first_lane + count - lane)
            sums = advance(lanes.sums, lane * lanes.width)
            weights = advance(lanes.scores, lane * lanes.stride + start)
            for column in range(0, wide_end, WIDE):
                wide_tile(
                    height,
                    advance(sums, column),
                    lanes.width,
                    True,
                    weights,
                    lanes.stride,
                    advance(pages, column),
                    offsets,
                    depth,
                    sums,
                    0,
                )
            if WIDE > NARROW and wide_end < lanes.width:
                narrow_tile(
                    height,
                    advance(sums, wide_end),
                    lanes.width,
                    True,
                    weights,
                    lanes.stride,
                    advance(pages, wide_end),
                    offsets,
                    depth,
                    sums,
                    0,
                )
