"""The packed matrix product. Weights lie in panels of a few outputs, [panels, inputs, width], and stream by once.

Beside int8 weights lie their scales, [panels, groups, width]. A group's sum is one chain, and is scaled at its end.
On some processors, bfloat16 weights lie in pairs: see `paired_tile.py`.
"""

from typing import NamedTuple

import numpy as np
import torch

from .compiling import FLOATS, INT, INTS, STORED, Pointer, inlined, kernel, pasted
from .paired_tile import is_paired, paired_tile
from .scalars import advance, load
from .tile import INT8_WIDE, TILE_ROWS, WHOLE_PANEL_ROWS, WIDE, int8_tile, is_int8, wide_tile

_PREFETCH_DISTANCE = 1024  # elements
_INT8_PREFETCH_DISTANCE = 2048
_X_BLOCK_BYTES = 256 << 10  # the rows of x that stay in a core's L2 cache while panels stream by
_TASK_WEIGHTS = 32 << 10  # small enough that the threads end a product together

PANEL_FIELDS = (STORED, FLOATS, INT, INT, INT)


class Panels(NamedTuple):
    """A kernel's arguments hold these as PANEL_FIELDS. The scales and their group mean something only for int8."""

    weights: Pointer
    scales: Pointer
    group: int
    inputs: int
    item_size: int


def panel_width(stored: torch.dtype) -> int:
    return INT8_WIDE if stored == torch.int8 else WIDE


@inlined
def width_of(weights: Pointer) -> int:
    return INT8_WIDE if is_int8(weights) else WIDE


def task_shape(inputs: int) -> tuple[int, int]:
    """The most rows and panels in one task of a product. An int8 panel has as many bytes as a 16-bit one."""
    return max(4, _X_BLOCK_BYTES // (4 * inputs * TILE_ROWS)) * TILE_ROWS, _TASK_WEIGHTS // (WIDE * inputs) or 1


@kernel(FLOATS, FLOATS, INT, INT, INT, INT, *PANEL_FIELDS)
def multiply(task: int, arguments: Pointer) -> None:
    out, x, rows, panels, block_rows, task_panels, weights, scales, group, inputs, item_size = arguments[0]
    block, part = divmod(task, -(-panels // task_panels))
    row = block * block_rows
    first = part * task_panels
    width = width_of(weights)
    multiply_panels(
        advance(out, (row * panels + first) * width),
        panels * width,
        advance(x, row * inputs),
        min(block_rows, rows - row),
        Panels(weights, scales, group, inputs, item_size),
        first,
        min(task_panels, panels - first),
    )


@pasted
def multiply_panels(
    out: Pointer, out_stride: int, x: Pointer, rows: int, matrix: Panels, first: int, panels: int
) -> None:
    """`out` starts at the first of these panels' outputs."""
    inputs = matrix.inputs
    if is_int8(matrix.weights):
        for index in range(panels):
            _multiply_int8_panel(advance(out, index * INT8_WIDE), out_stride, x, rows, matrix, first + index)
        return
    tiles = -(-rows // TILE_ROWS)
    panel_size = inputs * WIDE
    # One tile reads at memory speed and fetches just ahead of itself. Several share out fetching the next panel.
    distance = _PREFETCH_DISTANCE if tiles == 1 else panel_size
    step = -(-WIDE * matrix.item_size // tiles)
    for index in range(panels):
        panel = advance(matrix.weights, (first + index) * panel_size)
        row = 0
        for tile in range(tiles):
            count = (rows - row) // (tiles - tile)
            target = advance(out, row * out_stride + index * WIDE)
            source = advance(x, row * inputs)
            ahead = advance(panel, distance + panel_size * tile // tiles)
            if is_paired(panel, inputs):
                paired_tile(count, target, out_stride, source, panel, inputs, ahead, step)
            else:
                wide_tile(count, target, out_stride, False, source, inputs, panel, WIDE, inputs, ahead, step)
            row += count


@inlined
def _multiply_int8_panel(out: Pointer, out_stride: int, x: Pointer, rows: int, matrix: Panels, index: int) -> None:
    """A few rows take the panel whole, in one pass. More take it a half at a time."""
    inputs = matrix.inputs
    group = matrix.group
    whole = rows <= WHOLE_PANEL_ROWS
    tiles = -(-rows // TILE_ROWS)
    halves = 1 if whole else 2
    panel_size = inputs * INT8_WIDE
    panel = advance(matrix.weights, index * panel_size)
    scales = advance(matrix.scales, index * -(-inputs // group) * INT8_WIDE)
    ahead = advance(panel, _INT8_PREFETCH_DISTANCE if whole else panel_size)
    step = -(-INT8_WIDE // (tiles * halves))
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        for column in range(0, halves * WIDE, WIDE):
            target = advance(out, row * out_stride + column)
            scale = advance(scales, column)
            start = 0
            while start < inputs:
                depth = min(group, inputs - start)
                int8_tile(
                    count,
                    whole,
                    target,
                    out_stride,
                    start > 0,
                    advance(x, row * inputs + start),
                    inputs,
                    advance(panel, start * INT8_WIDE + column),
                    scale,
                    depth,
                    ahead,
                    step,
                )
                start = start + depth
                scale = advance(scale, INT8_WIDE)
                ahead = advance(ahead, depth * step)
        row += count


@inlined
def _place_of(packed: Pointer, panel: int, index: int, column: int, inputs: int, width: int) -> int:
    in_pair = index & 1 if is_paired(packed, inputs) else 0
    return (panel * inputs + index - in_pair) * width + (2 * column + in_pair if is_paired(packed, inputs) else column)


@kernel(STORED, STORED, INT, INT, INT)
def pack(panel: int, arguments: Pointer) -> None:
    packed, weight, outputs, inputs, width = arguments[0]
    for column in range(min(width, outputs - panel * width)):
        for index in range(inputs):
            value = weight[(panel * width + column) * inputs + index]
            packed[_place_of(packed, panel, index, column, inputs, width)] = value


@kernel(FLOATS, INTS, INT, INT, *PANEL_FIELDS)
def gather(row: int, arguments: Pointer) -> None:
    """Reads embeddings from the packed layout, so that a tied output head shares their memory."""
    out, tokens, first, outputs, packed, scales, group, inputs, _ = arguments[0]
    held = first <= tokens[row] < first + outputs
    width = width_of(packed)
    panel, column = divmod(tokens[row] - first, width)
    for index in range(inputs):
        value = load(packed, _place_of(packed, panel, index, column, inputs, width)) if held else np.float32(0)
        if held and is_int8(packed):
            value *= scales[(panel * -(-inputs // group) + index // group) * width + column]
        out[row * inputs + index] = value
