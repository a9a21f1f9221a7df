"""The product with a small matrix for each head. It has one tile, so a row's bits do not depend on its batch."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Matrix

_ROW_TILE = tl.constexpr(32)
_OUTPUT_TILE = tl.constexpr(64)
_DEPTH_TILE = tl.constexpr(32)


def linear_by_head(x: Tensor, weight: Matrix, out: Tensor) -> None:
    rows, heads, outputs = out.shape
    _head_product[triton.cdiv(rows, _ROW_TILE.value), heads, triton.cdiv(outputs, _OUTPUT_TILE.value)](
        x, weight.data, out, rows, *x.stride()[:2], *out.stride()[:2], weight.inputs, outputs, weight.outputs // heads
    )


@triton.jit(do_not_specialize=["row_count"])
def _head_product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_count: tl.int32,
    X_ROW: tl.constexpr,
    X_HEAD: tl.constexpr,
    OUT_ROW: tl.constexpr,
    OUT_HEAD: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PADDED_OUTPUTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * _ROW_TILE + tl.arange(0, _ROW_TILE)[:, None]
    head = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * _OUTPUT_TILE + tl.arange(0, _OUTPUT_TILE)[None, :]
    x += rows * X_ROW + head * X_HEAD
    weight += (head * PADDED_OUTPUTS + columns) * INPUTS
    total = tl.zeros([_ROW_TILE, _OUTPUT_TILE], tl.float32)
    for first in range(0, INPUTS, _DEPTH_TILE):
        depths = first + tl.arange(0, _DEPTH_TILE)
        left = tl.load(x + depths[None, :], (rows < row_count) & (depths[None, :] < INPUTS), other=0.0)
        right = tl.load(weight + depths[:, None], (columns < OUTPUTS) & (depths[:, None] < INPUTS), other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(out + rows * OUT_ROW + head * OUT_HEAD + columns, total, (rows < row_count) & (columns < OUTPUTS))
