"""Rounds activations to FP8, so that FP8 weights meet them on the tensor cores with nothing widened."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .chaining import await_previous, chained


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and each row's float32 scale. That is a power of two, so it adds no rounding of its own."""
    rows, width = x.shape
    values = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, dtype=torch.float32)
    tile = triton.next_power_of_2(width)
    warps = min(max(tile // 512, 1), 16)
    _round_row[(rows,)](x, values, scales, WIDTH=width, TILE=tile, num_warps=warps, **chained(x.device))
    return values, scales


@triton.jit
def _round_row(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, CHAINED: tl.constexpr
) -> None:
    await_previous(CHAINED)
    columns = tl.arange(0, TILE)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + offsets, columns < WIDTH, other=0.0).to(tl.float32)
    # The largest comes to lie between 128 and 256, and the format ends at 448.
    exponent = tl.maximum((tl.max(tl.abs(row)).to(tl.int32, bitcast=True) >> 23) - 7, 1)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(values + offsets, (row * inverse).to(tl.float8e4nv), columns < WIDTH)
    tl.store(scales + tl.program_id(0), (exponent << 23).to(tl.float32, bitcast=True))
