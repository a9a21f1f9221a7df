"""The grids of attention.

The query heads that share a KV head are packed into the rows of a matrix product. Call each (row, head of the group)
a lane: a segment's lanes are cut into tiles, and a program attends for one tile and one KV head. A launch with too
few programs to fill the GPU also splits the keys, and then merges the parts.

A plan holds for every layout with the same numbers of rows and segments and the same bounds, as a CUDA graph needs.
"""

from dataclasses import dataclass, replace

import torch
import triton

from ..interface import AttentionMetadata, KVShape
from .tuning import AttentionTile, Tuning

NARROW_LANES = 16  # the fewest rows that tensor cores multiply
SPLIT_GRAIN = 64  # keys are split only at multiples of this KV index
MOST_SPLITS = 32
FIXED_SPLITS = 16

_PROGRAMS_PER_PROCESSOR = 4
_FLOAT32_TILE = AttentionTile(16, 16, warps=4, stages=3)  # with no tensor cores, any larger one spills registers


@dataclass(frozen=True, slots=True)
class Launch:
    """It serves the segments that have more than `above` lanes, and at most `up_to`."""

    tile: AttentionTile
    tiles: int
    splits: int
    above: int = 0
    up_to: int = 2**30


def plan_launches(
    layout: AttentionMetadata, shape: KVShape, dtype: torch.dtype, group: int, window: int, tuning: Tuning
) -> list[Launch]:
    """Decodes take narrow tiles, and the rest wide ones. A small batch is not worth two launches."""
    rows = len(layout.positions)
    segments = len(layout.req_indices)
    longest_span = min(layout.max_kv_length, window + layout.max_segment_rows)
    most_splits = min(MOST_SPLITS, triton.cdiv(longest_span, SPLIT_GRAIN))

    def launch(tile: AttentionTile, tiles: int) -> Launch:
        splits = min(most_splits, _PROGRAMS_PER_PROCESSOR * tuning.processors // (tiles * shape.heads))
        return Launch(tile, tiles, max(1, splits))

    narrow = replace(launch(_fitted(tuning.decode, shape, dtype), segments), up_to=NARROW_LANES)
    if layout.max_segment_rows * group <= NARROW_LANES:
        return [narrow]

    full_tiles = (rows - segments) * group // tuning.prefill.lanes
    is_prefill = 2 * full_tiles >= segments and 4 * full_tiles * shape.heads >= 3 * tuning.processors
    tile = _fitted(tuning.prefill if is_prefill and shape.head_dim <= 128 else tuning.verify, shape, dtype)
    wide = launch(tile, _most_tiles(layout, group, tile))
    if is_prefill:
        wide = replace(wide, splits=1)  # the parts of so many lanes would cost more than they save
    fewest_segment_rows = max(1, rows - (segments - 1) * layout.max_segment_rows)
    if fewest_segment_rows * group <= NARROW_LANES and (is_prefill or segments * shape.heads > tuning.processors):
        return [narrow, replace(wide, above=NARROW_LANES)]
    return [wide]


def plan_invariant_launch(
    layout: AttentionMetadata, shape: KVShape, dtype: torch.dtype, group: int, tuning: Tuning
) -> Launch:
    """One tile for every batch, since its shape decides the order in which a GPU sums along a row."""
    tile = _fitted(tuning.verify, shape, dtype)
    tiles = _most_tiles(layout, group, tile)
    busy_tiles = max(len(layout.req_indices), len(layout.positions) * group // tile.lanes)
    return Launch(tile, tiles, FIXED_SPLITS if busy_tiles * shape.heads <= tuning.processors else 1)


def _most_tiles(layout: AttentionMetadata, group: int, tile: AttentionTile) -> int:
    """See `locate_tile`."""
    extra = 0 if layout.max_segment_rows * group <= tile.lanes else len(layout.positions) * group // tile.lanes
    return len(layout.req_indices) + extra


def _fitted(tile: AttentionTile, shape: KVShape, dtype: torch.dtype) -> AttentionTile:
    if torch.float32 in (dtype, shape.dtype):
        return _FLOAT32_TILE
    shrink = max(1, triton.next_power_of_2(shape.head_dim) // 128)
    return replace(tile, lanes=max(NARROW_LANES, tile.lanes // shrink), keys=max(16, tile.keys // shrink))
