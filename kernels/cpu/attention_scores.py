"""The first half of attention: the products of a task's queries with every key in some blocks."""

from typing import NamedTuple

import numpy as np

from .compiling import Pointer, called, inlined
from .latent_pages import latent_scales, native_latent_layout
from .pages import native_page_layout, page_scales
from .scalars import advance, item_size, load, start_of
from .tile import NARROW, TILE_ROWS, WIDE, narrow_tile, wide_tile

_PAGES_AHEAD = 2  # one page of a decode takes less time than a fetch from memory


class Lanes(NamedTuple):
    """A task's working memory. A lane is one query head of one token."""

    total: int
    queries: Pointer  # [lanes, head_dim]
    scores: Pointer  # [lanes, stride]
    sums: Pointer  # [lanes, width]
    value_scales: Pointer  # [stride] by KV index, for an int8 cache
    stride: int
    width: int


@called
def score(
    lanes: Lanes,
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
    # Each tile's part in fetching a later page's keys.
    share = values_at // tiles
    step = values_at * item_size(pages) // (head_dim * tiles)
    for block in range(blocks):
        page_at = np.int64(table[block]) * kv_heads * page_size
        next_page = advance(pages, np.int64(table[min(block + _PAGES_AHEAD, blocks - 1)]) * kv_heads * page_size)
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
def _scale_scores(lanes: Lanes, page: Pointer, first: int, head_dim: int, block_size: int) -> None:
    """Those of one int8 page, whose values' scales are noted for later."""
    key_scales, value_scales = page_scales(page, head_dim, block_size)
    for lane in range(lanes.total):
        scores = advance(lanes.scores, lane * lanes.stride + first)
        for slot in range(block_size):
            scores[slot] *= key_scales[slot]
    for slot in range(block_size):
        lanes.value_scales[first + slot] = value_scales[slot]


@called
def score_latent(
    lanes: Lanes, value_rows: Pointer, pages: Pointer, table: Pointer, blocks: int, head_dim: int, block_size: int
) -> None:
    """As `score`. These keys lie by slot, so the vectors run over the lanes, of which one key has many."""
    stride, page_size = native_latent_layout(head_dim, block_size, item_size(pages))
    width = lanes.total + -lanes.total % NARROW
    memory = np.zeros((head_dim + TILE_ROWS) * width + TILE_ROWS * head_dim, np.float32)
    queries = start_of(memory)
    products = advance(queries, head_dim * width)
    keys = advance(products, TILE_ROWS * width)
    for lane in range(lanes.total):
        for index in range(head_dim):
            queries[index * width + lane] = lanes.queries[lane * head_dim + index]
    height = -(-block_size // -(-block_size // TILE_ROWS))
    for block in range(blocks):
        page_at = np.int64(table[block]) * page_size
        next_page = advance(pages, np.int64(table[min(block + 1, blocks - 1)]) * page_size)
        scales = latent_scales(advance(pages, page_at), stride, block_size)
        for first in range(0, block_size, height):
            count = min(height, block_size - first)
            for row in range(count):
                value_rows[block * block_size + first + row] = page_at + (first + row) * stride
                stored = advance(pages, page_at + (first + row) * stride)
                for index in range(head_dim):
                    keys[row * head_dim + index] = load(stored, index)
            ahead = advance(next_page, first * stride)
            _multiply(products, keys, count, queries, head_dim, width, ahead, count * item_size(pages))
            for row in range(count):
                slot = block * block_size + first + row
                scale = scales[first + row] if item_size(pages) == 1 else np.float32(1)
                lanes.value_scales[slot] = scale
                for lane in range(lanes.total):
                    lanes.scores[lane * lanes.stride + slot] = products[row * width + lane] * scale
    memory[0] = 0  # keeps it alive until here


@inlined
def _multiply(
    out: Pointer, keys: Pointer, count: int, queries: Pointer, depth: int, width: int, ahead: Pointer, step: int
) -> None:
    """[count, depth] times [depth, width]."""
    end = width // WIDE * WIDE
    for lane in range(0, end, WIDE):
        wide_tile(
            count, advance(out, lane), width, False, keys, depth, advance(queries, lane), width, depth, ahead, step
        )
    if end < width:
        narrow_tile(
            count, advance(out, end), width, False, keys, depth, advance(queries, end), width, depth, ahead, step
        )
