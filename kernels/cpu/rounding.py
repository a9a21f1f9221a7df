"""Rounds activations to int8, with a scale for each block of 32, as `block_tile.py` reads them.

A block's bytes depend on that block alone. A NaN or an infinity reaches its scale, and so every output of its row.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .block_tile import BLOCK, HALF_SUMS_AT, ROUNDED_BYTES, SCALE_AT, SUM_AT
from .compiling import BYTES, FLOATS, INT, Pointer, kernel
from .scalars import ROUNDER, advance
from .vectors import call_intrinsic, splat

TASK_ROWS = 4  # they fill whole cache lines
_SMALLEST = 1e-30  # a block below this becomes zeros, since the inverse of its scale could overflow

_i32 = ir.IntType(32)
_i64 = ir.IntType(64)
_f32 = ir.FloatType()
_floats = ir.VectorType(_f32, BLOCK)
_ints = ir.VectorType(_i32, BLOCK)


def block_stride(rows: int) -> int:
    """An odd number of cache lines, so that a tile's blocks spread over the cache's sets."""
    return 64 * (-(-rows * ROUNDED_BYTES // 64) | 1)


@kernel(BYTES, INT, FLOATS, INT, INT, INT)
def round_rows(task: int, arguments: Pointer) -> None:
    out, out_stride, x, x_stride, rows, inputs = arguments[0]
    for row in range(task * TASK_ROWS, min(rows, (task + 1) * TASK_ROWS)):
        for block in range(-(-inputs // BLOCK)):
            target = advance(out, block * out_stride + row * ROUNDED_BYTES)
            _round_block(target, advance(x, row * x_stride + block * BLOCK), inputs - block * BLOCK)


@intrinsic
def _round_block(typer: Any, out: Any, x: Any, count: Any) -> Any:
    """Inputs past `count` are taken as 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, count = args

        def store(value: Any, offset: int) -> None:
            builder.store(value, builder.bitcast(builder.gep(target, [_i64(offset)]), value.type.as_pointer()), align=1)

        values = _load_block(builder, source, count)
        magnitudes = builder.and_(builder.bitcast(values, _ints), _ints(0x7FFFFFFF))
        largest = builder.bitcast(call_intrinsic(builder, f"vector.reduce.umax.v{BLOCK}i32", _i32, magnitudes), _f32)
        inverse = builder.fdiv(_f32(127), largest)
        inverse = builder.select(builder.fcmp_ordered(">", largest, _f32(_SMALLEST)), inverse, _f32(0))
        scaled = builder.fmul(values, splat(builder, inverse, BLOCK))
        rounder = _floats(float(ROUNDER))
        shifted = builder.bitcast(builder.fadd(scaled, rounder), _ints)
        codes = builder.sub(shifted, builder.bitcast(rounder, _ints))
        store(builder.trunc(codes, ir.VectorType(ir.IntType(8), BLOCK)), 0)
        store(builder.fmul(largest, _f32(1 / 127)), SCALE_AT)
        sums = []
        for half in range(2):
            lanes = ir.VectorType(_i32, 16)(list(range(16 * half, 16 * half + 16)))
            part = builder.shuffle_vector(codes, codes, lanes)
            sums.append(builder.neg(call_intrinsic(builder, "vector.reduce.add.v16i32", _i32, part)))
            store(sums[half], HALF_SUMS_AT + 4 * half)
        store(builder.add(*sums), SUM_AT)

    return types.void(BYTES, FLOATS, INT), generate


def _load_block(builder: ir.IRBuilder, source: Any, count: Any) -> Any:
    padded = cgutils.alloca_once(builder, _floats)
    is_short = builder.icmp_signed("<", count, _i64(BLOCK))
    with builder.if_then(is_short, likely=False):
        builder.store(_floats(None), padded)
        cgutils.raw_memcpy(builder, padded, source, count, 4)
    return builder.load(builder.select(is_short, padded, builder.bitcast(source, _floats.as_pointer())), align=4)
