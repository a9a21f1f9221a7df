"""LoRA's two small products. A program takes one slot's rows of a tile, so those share one read of its factors.

The grid depends on no data, and a program whose tile has no such row reads nothing. The first product is cut into parts
of a fixed depth, which the second adds in order, so a row's bits do not depend on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import LOW_RANK_MULTIPLE, LoRAStack

_ROWS = tl.constexpr(16)
_RANKS = tl.constexpr(LOW_RANK_MULTIPLE)
_DEPTH = tl.constexpr(64)
_SPLIT_DEPTH = tl.constexpr(1024)
_OUTPUTS = tl.constexpr(128)


def add_low_rank(out: Tensor, x: Tensor, stack: LoRAStack, slots: Tensor) -> None:
    count, parts, max_rank, inputs = stack.down.shape
    rows, outputs = out.shape
    tiles = triton.cdiv(rows, _ROWS.value)
    splits = triton.cdiv(inputs, _SPLIT_DEPTH.value)
    sums = x.new_empty(rows, parts, splits, max_rank, dtype=torch.float32)
    sizes = {"PARTS": parts, "MAX_RANK": max_rank, "SPLITS": splits}
    _project_down[tiles, count, parts * splits](x, stack.down, stack.ranks, slots, sums, rows, inputs, **sizes)
    _project_up[tiles, count, triton.cdiv(outputs, _OUTPUTS.value)](
        out, stack.up, stack.ranks, stack.scales, stack.bounds, slots, sums, rows, outputs, **sizes
    )


@triton.jit
def _rows_of_slot(slots: tl.tensor, row_count: tl.int32) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    slot = tl.program_id(1).to(tl.int64)
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    return slot, rows, tl.load(slots + rows, rows < row_count, other=-1) == slot


@triton.jit(do_not_specialize=["slots", "row_count"])
def _project_down(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    row_count: tl.int32,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    slot, rows, in_slot = _rows_of_slot(slots, row_count)
    part = tl.program_id(2) // SPLITS
    split = tl.program_id(2) % SPLITS
    rank = tl.load(ranks + slot * PARTS + part) * tl.max(in_slot.to(tl.int32))
    for first in range(0, rank, _RANKS):
        columns = first + tl.arange(0, _RANKS)[None, :]
        total = tl.zeros([_ROWS, _RANKS], tl.float32)
        factors = down + ((slot * PARTS + part) * MAX_RANK + columns) * INPUTS
        for depth in range(split * _SPLIT_DEPTH, tl.minimum(INPUTS, (split + 1) * _SPLIT_DEPTH), _DEPTH):
            depths = depth + tl.arange(0, _DEPTH)
            left = tl.load(x + rows * INPUTS + depths[None, :], in_slot & (depths[None, :] < INPUTS), other=0.0)
            right = tl.load(factors + depths[:, None], depths[:, None] < INPUTS, other=0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        tl.store(sums + ((rows * PARTS + part) * SPLITS + split) * MAX_RANK + columns, total, in_slot)


@triton.jit(do_not_specialize=["slots", "row_count"])
def _project_up(
    out: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    scales: tl.tensor,
    bounds: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    row_count: tl.int32,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    slot, rows, in_slot = _rows_of_slot(slots, row_count)
    if tl.max(in_slot.to(tl.int32)) > 0:
        outputs = tl.program_id(2) * _OUTPUTS + tl.arange(0, _OUTPUTS)[None, :]
        total = tl.load(out + rows * OUTPUTS + outputs, in_slot & (outputs < OUTPUTS), other=0.0).to(tl.float32)
        for part in range(PARTS):
            inside = (outputs >= tl.load(bounds + part)) & (outputs < tl.load(bounds + part + 1))
            rank = tl.load(ranks + slot * PARTS + part) * tl.max(inside.to(tl.int32))
            update = tl.zeros([_ROWS, _OUTPUTS], tl.float32)
            for first in range(0, rank, _RANKS):
                columns = first + tl.arange(0, _RANKS)
                left = tl.zeros([_ROWS, _RANKS], tl.float32)
                for split in range(SPLITS):
                    place = ((rows * PARTS + part) * SPLITS + split) * MAX_RANK
                    left += tl.load(sums + place + columns[None, :], in_slot, other=0.0)
                right = tl.load(up + (slot * MAX_RANK + columns[:, None]) * OUTPUTS + outputs, inside, other=0.0)
                update = tl.dot(left.to(right.dtype), right, update, input_precision="ieee")
            total += update * tl.load(scales + slot * PARTS + part)
        tl.store(out + rows * OUTPUTS + outputs, total, in_slot & (outputs < OUTPUTS))
