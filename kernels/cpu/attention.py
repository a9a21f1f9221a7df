"""Paged tree attention.

A token's scores are laid out by logical position, with a draft node's ancestors right after the known tokens, and
every sum runs over exactly the keys that it sees, in that order. So it gets the same bits as a prefill row,
a decode row or a node on any branch, and whatever lies in other slots never touches it.
"""

import numpy as np

from .compiling import FLOATS, INT, INTS, LONGS, STORED, Pointer, inlined, kernel
from .elementwise import sum_of
from .pages import native_page_layout
from .scalars import advance, exp, largest, start_of
from .tile import NARROW, TILE_ROWS, narrow_tile

_TASK_TOKENS = 12  # consecutive tokens of a segment that share one pass over a KV head
_VALUE_SPAN = 64  # positions whose values stay in the L1 cache while every row and column passes over them


@kernel(FLOATS, FLOATS, STORED, INTS, LONGS, INTS, INTS, INTS, INTS, INTS, INT, INT, INT, INT, INT, INT, INT, INT, INT)
def attend(task: int, arguments: Pointer) -> None:
    """There is a task for each KV head and row. One row in _TASK_TOKENS does the work of those after it."""
    (out, queries, cache, positions, ancestors, row_starts, kv_starts, tree_starts, seats, block_tables, table_width,
     rows, segments, group, kv_heads, head_dim, block_size, item_size, window) = arguments[0]  # fmt: skip
    head, row = divmod(task, rows)
    segment = _segment_of(row, row_starts, segments)
    if (row - row_starts[segment]) % _TASK_TOKENS:
        return
    tokens = min(_TASK_TOKENS, row_starts[segment + 1] - row)
    lanes, token_width = tokens * group, group * head_dim  # a lane is one query head of one token
    positions, ancestors = advance(positions, row), advance(ancestors, row)
    tree_start = np.int64(tree_starts[segment])
    key_stride, values_at, value_stride, page_size = native_page_layout(head_dim, block_size)
    pages = advance(cache, head * page_size)

    # From here on, KV indices and positions count from the first block that one of these tokens sees.
    earliest = min(positions[0], tree_start)
    skipped = max(0, earliest + 1 - window) // block_size if window else 0
    table, origin = advance(block_tables, seats[segment] * table_width + skipped), skipped * block_size
    length = kv_starts[segment] + row - row_starts[segment] + tokens - origin
    blocks = -(-length // block_size)
    stride = blocks * block_size + NARROW

    scratch = np.empty(lanes * (head_dim + value_stride + stride + 1), np.float32)
    indices = np.empty(blocks * block_size + 64, np.int64)
    scaled = start_of(scratch)
    sums = advance(scaled, lanes * head_dim)
    scores = advance(sums, lanes * value_stride)
    totals = advance(scores, lanes * stride)
    value_rows = start_of(indices)
    path_rows = advance(value_rows, blocks * block_size)

    scale = np.float32(head_dim**-0.5)
    for token in range(tokens):
        query = advance(queries, ((row + token) * kv_heads + head) * token_width)
        for index in range(token_width):
            scaled[token * token_width + index] = query[index] * scale

    tiles = -(-lanes // TILE_ROWS)
    for block in range(blocks):
        page_at = np.int64(table[block]) * kv_heads * page_size
        next_page = advance(pages, np.int64(table[min(block + 1, blocks - 1)]) * kv_heads * page_size)
        for offset in range(block_size):
            value_rows[block * block_size + offset] = page_at + values_at + offset * value_stride
        for column in range(0, block_size, NARROW):
            keys = advance(pages, page_at + column)
            for tile in range(tiles):
                lane = tile * TILE_ROWS
                narrow_tile(
                    min(TILE_ROWS, lanes - lane), advance(scores, lane * stride + block * block_size + column), stride,
                    False, advance(scaled, lane * head_dim), head_dim, keys, key_stride, head_dim,
                    advance(next_page, page_size * tile // tiles), page_size * item_size // (head_dim * tiles),
                )  # fmt: skip

    # All the tokens see the keys from `shared_first` to `shared_end`; each takes the others by itself.
    shared_first, shared_end = 0, min(earliest + 1, tree_start) - origin
    for token in range(tokens):
        shared_first = max(shared_first, _first_seen(positions[token], window) - origin)
    shared_end = max(shared_first, shared_end)

    for index in range(lanes * value_stride):
        sums[index] = 0
    for part in range(3):  # before the shared keys, the shared keys, and after them
        for token in range(1 if part == 1 else tokens):
            first, end = _first_seen(positions[token], window) - origin, positions[token] + 1 - origin
            own_scores, own_sums = advance(scores, token * group * stride), advance(sums, token * group * value_stride)
            known = min(end, tree_start - origin)
            if part == 0:
                for lane in range(group):
                    lane_scores = advance(own_scores, lane * stride)
                    _follow_path(advance(lane_scores, known), advance(lane_scores, known), ancestors[token])
                    totals[token * group + lane] = _exponentiate(advance(lane_scores, first), end - first)
                end = min(end, shared_first)
            elif part == 1:
                first, end = shared_first, shared_end
            else:
                first = max(first, shared_end)
            _follow_path(path_rows, advance(value_rows, known), ancestors[token])
            while first < end:
                if first < known:
                    count, at = min(_VALUE_SPAN, min(end, known) - first), advance(value_rows, first)
                else:
                    count, at = end - first, advance(path_rows, first - known)
                _add_values(
                    own_sums, value_stride, advance(own_scores, first), stride,
                    lanes if part == 1 else group, pages, at, count,
                )  # fmt: skip
                first += count

    for lane in range(lanes):
        target = advance(out, ((row + lane // group) * kv_heads + head) * token_width + lane % group * head_dim)
        for index in range(head_dim):
            target[index] = sums[lane * value_stride + index] / totals[lane]
    scratch[0] = indices[0] = 0  # Numba frees an array after its last use, which a pointer is not


@inlined
def _segment_of(row: int, row_starts: Pointer, segments: int) -> int:
    low, high = 0, segments
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if row_starts[middle] <= row else (low, middle)
    return low


@inlined
def _first_seen(position: int, window: int) -> int:
    return max(0, position + 1 - window) if window else 0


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
def _exponentiate(scores: Pointer, count: int) -> np.float32:
    top = largest(scores, count)
    for index in range(count):
        scores[index] = exp(scores[index] - top)
    return sum_of(scores, count)


@inlined
def _add_values(
    sums: Pointer, width: int, weights: Pointer, stride: int, lanes: int, pages: Pointer, rows: Pointer, count: int
) -> None:
    for lane in range(0, lanes, TILE_ROWS):
        for column in range(0, width, NARROW):
            narrow_tile(
                min(TILE_ROWS, lanes - lane), advance(sums, lane * width + column), width, True,
                advance(weights, lane * stride), stride, advance(pages, column), rows, count, sums, 0,
            )  # fmt: skip
