"""The product with float weights. They lie in panels of a few outputs, [panels, inputs, WIDE], and stream by once.

On some processors, bfloat16 weights lie in pairs: see `paired_tile.py`.
"""

from typing import NamedTuple

import numpy as np

from .compiling import FLOATS, INT, INTS, STORED, Pointer, inlined, kernel, pasted
from .paired_tile import is_paired, paired_tile
from .scalars import advance, load, start_of
from .tile import TILE_ROWS, WIDE, wide_tile

_PREFETCH_DISTANCE = 1024  # elements
_X_BLOCK_BYTES = 256 << 10  # the rows of x that stay in a core's L2 cache while panels stream by
_TASK_WEIGHTS = 32 << 10  # small enough that the threads end a product together

PANEL_FIELDS = (STORED, INT, INT)


class Panels(NamedTuple):
    """A kernel's arguments hold these as PANEL_FIELDS."""

    weights: Pointer
    inputs: int
    item_size: int


def task_shape(inputs: int) -> tuple[int, int]:
    """The most rows and panels in one task of a product."""
    return max(4, _X_BLOCK_BYTES // (4 * inputs * TILE_ROWS)) * TILE_ROWS, _TASK_WEIGHTS // (WIDE * inputs) or 1


@kernel(FLOATS, FLOATS, INT, INT, INT, INT, *PANEL_FIELDS)
def multiply(task: int, arguments: Pointer) -> None:
    out, x, rows, panels, block_rows, task_panels, weights, inputs, item_size = arguments[0]
    block, part = divmod(task, -(-panels // task_panels))
    row = block * block_rows
    first = part * task_panels
    multiply_panels(
        advance(out, (row * panels + first) * WIDE),
        panels * WIDE,
        advance(x, row * inputs),
        min(block_rows, rows - row),
        Panels(weights, inputs, item_size),
        first,
        min(task_panels, panels - first),
    )


@kernel(FLOATS, FLOATS, *[INT] * 8, *PANEL_FIELDS)
def multiply_by_head(task: int, arguments: Pointer) -> None:
    """One head and one block of rows, which pass through scratch memory since the tiles take no strides."""
    out, x, out_row, out_head, x_row, x_head, rows, block_rows, outputs, panels, weights, inputs, item_size = arguments[
        0
    ]
    head, block = divmod(task, -(-rows // block_rows))
    first = block * block_rows
    count = min(block_rows, rows - first)
    memory = np.empty(count * (inputs + panels * WIDE), np.float32)
    gathered = start_of(memory)
    products = advance(gathered, count * inputs)
    for row in range(count):
        source = advance(x, (first + row) * x_row + head * x_head)
        for index in range(inputs):
            gathered[row * inputs + index] = source[index]
    multiply_panels(products, panels * WIDE, gathered, count, Panels(weights, inputs, item_size), head * panels, panels)
    for row in range(count):
        target = advance(out, (first + row) * out_row + head * out_head)
        for index in range(outputs):
            target[index] = products[row * panels * WIDE + index]
    memory[0] = 0  # keeps it alive until here


@pasted
def multiply_panels(
    out: Pointer, out_stride: int, x: Pointer, rows: int, matrix: Panels, first: int, panels: int
) -> None:
    """`out` starts at the first of these panels' outputs."""
    inputs = matrix.inputs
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
def _place_of(packed: Pointer, panel: int, index: int, column: int, inputs: int) -> int:
    in_pair = index & 1 if is_paired(packed, inputs) else 0
    return (panel * inputs + index - in_pair) * WIDE + (2 * column + in_pair if is_paired(packed, inputs) else column)


@kernel(STORED, STORED, INT, INT)
def pack(panel: int, arguments: Pointer) -> None:
    packed, weight, outputs, inputs = arguments[0]
    for column in range(min(WIDE, outputs - panel * WIDE)):
        for index in range(inputs):
            packed[_place_of(packed, panel, index, column, inputs)] = weight[(panel * WIDE + column) * inputs + index]


@kernel(FLOATS, INTS, INT, INT, STORED, INT)
def gather(row: int, arguments: Pointer) -> None:
    """Reads embeddings from the packed layout, so that a tied output head shares their memory."""
    out, tokens, first, outputs, packed, inputs = arguments[0]
    held = first <= tokens[row] < first + outputs
    panel, column = divmod(tokens[row] - first, WIDE)
    for index in range(inputs):
        value = load(packed, _place_of(packed, panel, index, column, inputs)) if held else np.float32(0)
        out[row * inputs + index] = value


@kernel(FLOATS, INT, FLOATS, INT, FLOATS, INT)
def trim(row: int, arguments: Pointer) -> None:
    """Drops a row's padding, and adds the bias."""
    out, width, padded, stride, bias, has_bias = arguments[0]
    target = advance(out, row * width)
    source = advance(padded, row * stride)
    if has_bias:
        for index in range(width):
            target[index] = source[index] + bias[index]
    else:
        for index in range(width):
            target[index] = source[index]
