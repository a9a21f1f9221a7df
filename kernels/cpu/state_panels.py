"""The inner loops of the delta rule, on a panel of a state: [key_dim, PANEL] for PANEL of a head's values.

A panel fits the first-level cache, and its columns never mix. It is equally wide on every CPU, so that states can pass
between machines.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import FLOATS, INT
from .vectors import call_intrinsic, splat

PANEL = 32
_ROW = ir.VectorType(ir.FloatType(), PANEL)
_AHEAD_ROWS = 32  # a state comes from memory in every step, and the processor's own prefetching stops at each page
_i32 = ir.IntType(32)
_i64 = ir.IntType(64)


@intrinsic
def project(typer: Any, out: Any, panel: Any, query: Any, key: Any, key_dim: Any) -> Any:
    """`out` gets query @ panel, and then key @ panel."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        out, panel, query, key, key_dim = args
        sums = [cgutils.alloca_once_value(builder, _ROW(None)) for _ in range(2)]
        for total in sums:
            builder.store(_ROW(None), total)
        with cgutils.for_range(builder, key_dim) as loop:
            _prefetch(builder, _row(builder, panel, builder.add(loop.index, _i64(_AHEAD_ROWS))))
            row = builder.load(_row(builder, panel, loop.index), align=4)
            for total, vector in zip(sums, (query, key), strict=True):
                builder.store(_fma(builder, _element(builder, vector, loop.index), row, builder.load(total)), total)
        for index, total in enumerate(sums):
            builder.store(builder.load(total), _row(builder, out, _i64(index)), align=4)

    return types.void(FLOATS, FLOATS, FLOATS, FLOATS, INT), generate


@intrinsic
def update(typer: Any, target: Any, source: Any, decay: Any, key: Any, delta: Any, key_dim: Any) -> Any:
    """target = decay * source + outer(key, delta). The pass and the replay both come here, so they round alike."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, decay, key, delta, key_dim = args
        decays = splat(builder, decay, PANEL)
        deltas = builder.load(_row(builder, delta, _i64(0)), align=4)
        with cgutils.for_range(builder, key_dim) as loop:
            _prefetch(builder, _row(builder, source, builder.add(loop.index, _i64(_AHEAD_ROWS))))
            decayed = builder.fmul(decays, builder.load(_row(builder, source, loop.index), align=4))
            updated = _fma(builder, _element(builder, key, loop.index), deltas, decayed)
            builder.store(updated, _row(builder, target, loop.index), align=4)

    return types.void(FLOATS, FLOATS, types.float32, FLOATS, FLOATS, INT), generate


def _row(builder: ir.IRBuilder, panel: Any, index: Any) -> Any:
    return builder.gep(builder.bitcast(panel, _ROW.as_pointer()), [index])


def _element(builder: ir.IRBuilder, vector: Any, index: Any) -> Any:
    return splat(builder, builder.load(builder.gep(vector, [index])), PANEL)


def _fma(builder: ir.IRBuilder, *operands: Any) -> Any:
    return call_intrinsic(builder, f"fmuladd.v{PANEL}f32", _ROW, *operands)


def _prefetch(builder: ir.IRBuilder, row: Any) -> None:
    for line in (0, 64):
        address = builder.gep(builder.bitcast(row, ir.IntType(8).as_pointer()), [_i64(line)])
        call_intrinsic(builder, "prefetch.p0", ir.VoidType(), address, _i32(0), _i32(3), _i32(1))
