"""Paged tree attention.

A token's scores are laid out by logical position, with a draft node's ancestors right after the known tokens, and
every sum runs over exactly the keys that it sees, in that order. So it gets the same bits as a prefill row,
a decode row or a node on any branch, and whatever lies in other slots never touches it.

An int8 cache is multiplied as it is. A key's scale then goes into its score, and a value's into its weight.
"""

import numpy as np

from .attention_scores import Lanes, score, score_latent
from .compiling import FLOATS, INT, INTS, LONGS, REAL, STORED, Pointer, called, inlined, kernel
from .elementwise import sum_of
from .pages import native_page_layout
from .scalars import advance, exp, item_size, largest, start_of
from .tile import NARROW, TILE_ROWS, WIDE, narrow_tile, wide_tile

_TASK_HEADS = 4, 32  # the fewest and the most query heads, where tasks share out those of one KV head
_TASK_TILES = 4  # tiles of lanes that share one pass over a KV head
_VALUE_SPAN = 64  # positions whose values stay in the L1 cache while every lane and column passes over them


def heads_per_task(row_heads: int, group: int, threads: int) -> int:
    """A decode with few KV heads would leave threads idle."""
    fewest, most = _TASK_HEADS
    parts = max(min(-(-threads // max(row_heads, 1)), group // fewest), -(-group // most))
    return -(-group // parts)


def tokens_per_task(row_heads: int, group: int, threads: int) -> int:
    """Whole tiles of lanes: several if that still leaves each thread a few tasks."""
    tiles = min(_TASK_TILES, row_heads * group // (TILE_ROWS * 6 * threads) or 1)
    return tiles * TILE_ROWS // group or 1


@kernel(FLOATS, FLOATS, STORED, INTS, INTS, LONGS, *[INTS] * 6, INT, FLOATS, *[INT] * 12, REAL)
def attend(task: int, arguments: Pointer) -> None:
    """There is a task for each row and some query heads. One row in `task_tokens` does the work of those after it."""
    (
        out,
        queries,
        cache,
        positions,
        last_keys,
        ancestors,
        row_starts,
        kv_starts,
        tree_starts,
        req_indices,
        block_tables,
        first_keys,
        has_first_keys,
        sinks,
        has_sinks,
        table_width,
        rows,
        segments,
        task_tokens,
        task_heads,
        whole_group,
        kv_heads,
        head_dim,
        value_dim,
        block_size,
        window,
        scale,
    ) = arguments[0]
    share, row = divmod(task, rows)
    head, part = divmod(share, -(-whole_group // task_heads))
    first_head = head * whole_group + part * task_heads
    group = min(task_heads, whole_group - part * task_heads)
    segment = _segment_of(row, row_starts, segments)
    if (row - row_starts[segment]) % task_tokens:
        return
    tokens = min(task_tokens, row_starts[segment + 1] - row)
    token_width = group * head_dim
    width = value_dim + -value_dim % NARROW
    _, _, _, page_size = native_page_layout(head_dim, block_size, item_size(cache))
    pages = advance(cache, head * page_size)

    # KV indices and positions count from `origin`: the first block that one of these tokens sees.
    earliest = min(positions[row], tree_starts[segment])
    first_key = np.int64(first_keys[segment] if has_first_keys else 0)
    origin = _first_seen(earliest, window, first_key) // block_size * block_size
    table = advance(block_tables, req_indices[segment] * table_width + origin // block_size)
    end = kv_starts[segment] + row - row_starts[segment] + tokens
    if end <= tree_starts[segment]:  # padding rows stay at position 0, and may outnumber their table's slots
        end = last_keys[row + tokens - 1] + 1
    blocks = -(-(end - origin) // block_size)
    count = tokens * group
    stride = blocks * block_size + NARROW

    floats = np.empty(count * (head_dim + width + stride + 1) + stride, np.float32)
    offsets = np.empty(stride + 64 + _VALUE_SPAN, np.int64)  # values are prefetched a span ahead, even past the end
    sums = advance(start_of(floats), count * head_dim)
    scores = advance(sums, count * width)
    totals = advance(scores, count * stride)
    lanes = Lanes(count, start_of(floats), scores, sums, advance(totals, count), stride, width)
    value_rows = start_of(offsets)
    for token in range(tokens):
        query = advance(queries, ((row + token) * kv_heads * whole_group + first_head) * head_dim)
        for index in range(token_width):
            lanes.queries[token * token_width + index] = query[index] * np.float32(scale)
    for index in range(count * width):
        sums[index] = 0
    for lane in range(count):  # each is replaced by its softmax's total
        totals[lane] = sinks[first_head + lane % group] if has_sinks else -np.inf

    if value_dim < head_dim:
        score_latent(lanes, value_rows, pages, table, blocks, head_dim, block_size)
    else:
        score(lanes, value_rows, pages, table, blocks, kv_heads, head_dim, block_size)
    _mix_values(
        lanes,
        totals,
        pages,
        value_rows,
        advance(positions, row),
        advance(last_keys, row),
        advance(ancestors, row),
        group,
        tree_starts[segment] - origin,
        origin,
        window,
        first_key,
    )
    for lane in range(count):
        target = advance(out, ((row + lane // group) * kv_heads * whole_group + first_head + lane % group) * value_dim)
        for index in range(value_dim):
            target[index] = sums[lane * width + index] / totals[lane]
    floats[0] = offsets[0] = 0  # Numba frees an array after its last use, which a pointer is not


@called
def _mix_values(
    lanes: Lanes,
    totals: Pointer,
    pages: Pointer,
    value_rows: Pointer,
    positions: Pointer,
    last_keys: Pointer,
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
    shared_end = max(shared_first, min(last_keys[0] + 1 - origin, tree_start))

    for token in range(tokens):
        first = _first_seen(positions[token], window, first_key) - origin
        end = last_keys[token] + 1 - origin
        for lane in range(token * group, (token + 1) * group):
            scores = advance(lanes.scores, lane * lanes.stride)
            _follow_path(advance(scores, tree_start), advance(scores, tree_start), ancestors[token])
            totals[lane] = _exponentiate(advance(scores, first), end - first, totals[lane])
            if item_size(pages) == 1:
                _scale_weights(scores, lanes.value_scales, first, min(end, tree_start), tree_start, ancestors[token])
        _add_values(lanes, token * group, group, pages, value_rows, first, min(end, tree_start, shared_first))
    _add_values(lanes, np.int64(0), lanes.total, pages, value_rows, shared_first, shared_end)
    for token in range(tokens):
        first = _first_seen(positions[token], window, first_key) - origin
        end = last_keys[token] + 1 - origin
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
def _exponentiate(scores: Pointer, count: int, sink: np.float32) -> np.float32:
    top = max(largest(scores, count), sink)
    for index in range(count):
        scores[index] = exp(scores[index] - top)
    return sum_of(scores, count) + exp(sink - top)


@called
def _add_values(lanes: Lanes, first_lane: int, count: int, pages: Pointer, rows: Pointer, first: int, end: int) -> None:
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
                    advance(pages, column),
                    _VALUE_SPAN,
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
                    advance(pages, wide_end),
                    _VALUE_SPAN,
                )
