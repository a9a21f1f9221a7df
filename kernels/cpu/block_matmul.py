"""The kernels around `block_tile.py`. They reach a layout's own code through the words that describe the weight."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .block_tile import BLOCK, BLOCKS, MOST_ROWS, PANEL_BYTES, ROUNDED_BYTES, TILE, WIDEN, WIDTH
from .compiling import BYTES, FLOATS, INT, INTS, LONGS, Pointer, inlined, kernel
from .mixture import share_of
from .scalars import advance

_PREFETCH_DISTANCE = 8192  # bytes
_X_BLOCK_BYTES = 256 << 10  # the rows of x that stay in a core's L2 cache while panels stream by
_TASK_BYTES = 32 << 10  # small enough that the threads end a product together


def task_shape(blocks: int, panel_bytes: int, tile_rows: int) -> tuple[int, int]:
    """The most rows and panels in one task of a product."""
    tiles = max(4, _X_BLOCK_BYTES // (blocks * ROUNDED_BYTES * tile_rows))
    return tiles * tile_rows, _TASK_BYTES // panel_bytes or 1


@kernel(FLOATS, BYTES, INT, INT, INT, INT, INT, LONGS)
def multiply(task: int, arguments: Pointer) -> None:
    out, x, x_stride, rows, panels, block_rows, task_panels, description = arguments[0]
    block, part = divmod(task, -(-panels // task_panels))
    row = block * block_rows
    width = description[WIDTH]
    for panel in range(part * task_panels, min(panels, (part + 1) * task_panels)):
        _multiply_panel(
            advance(out, (row * panels + panel) * width),
            panels * width,
            advance(x, row * ROUNDED_BYTES),
            x_stride,
            min(block_rows, rows - row),
            panel,
            description,
        )


@kernel(FLOATS, BYTES, INT, INTS, INT, INT, LONGS)
def multiply_experts(task: int, arguments: Pointer) -> None:
    """`blocks` are those of `mixture.sort_pairs`, and each expert has `panels`."""
    out, x, x_stride, blocks, panels, task_panels, description = arguments[0]
    expert, place, rows, first_panel, end_panel = share_of(task, blocks, panels, task_panels)
    if not rows:
        return
    width = description[WIDTH]
    for panel in range(first_panel, end_panel):
        _multiply_panel(
            advance(out, (place * panels + panel) * width),
            panels * width,
            advance(x, place * ROUNDED_BYTES),
            x_stride,
            rows,
            expert * panels + panel,
            description,
        )


@inlined
def _multiply_panel(
    out: Pointer, out_stride: int, x: Pointer, x_stride: int, rows: int, panel: int, description: Pointer
) -> None:
    tiles = -(-rows // description[MOST_ROWS])
    size = description[PANEL_BYTES]
    # One tile reads at memory speed and fetches just ahead of itself. Several share out fetching the next panel.
    distance = _PREFETCH_DISTANCE if tiles == 1 else size
    step = size // (description[BLOCKS] * tiles)
    row = 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        target = advance(out, row * out_stride)
        source = advance(x, row * ROUNDED_BYTES)
        ahead = distance + size * tile // tiles
        _call(description[TILE], (count, target, 4 * out_stride, source, x_stride, panel, description, ahead, step))
        row += count


@kernel(FLOATS, INTS, INT, INT, LONGS)
def gather(row: int, arguments: Pointer) -> None:
    """Rows of `out` are padded to whole blocks."""
    out, tokens, first, outputs, description = arguments[0]
    inputs = description[BLOCKS] * BLOCK
    target = advance(out, row * inputs)
    if first <= tokens[row] < first + outputs:
        panel, column = divmod(tokens[row] - first, description[WIDTH])
        _call(description[WIDEN], (target, panel, description, column))
    else:
        for index in range(inputs):
            target[index] = 0


@intrinsic
def _call(typer: Any, function: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        values = [builder.extract_value(args[1], index) for index in range(len(arguments))]
        kind = ir.FunctionType(ir.VoidType(), [value.type for value in values])
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), values)

    return types.void(INT, arguments), generate
