"""The inner loop of the matrix product and of attention: a few rows times a narrow panel, summed in registers.

Every output is one chain of multiply-adds in the order of the inner index. So its bits do not depend on the
number of rows, on its column, or on where the chain was cut and resumed.
"""

import platform
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

from .compiling import BFLOAT16, FLOAT16, FLOATS, INT, INT8
from .vectors import call_intrinsic, splat

NARROW = 16
FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDE = 32 if "+avx512f" in FEATURES else 16
TILE_ROWS = 12 if WIDE == 32 else 6  # two sums a row, two weights and an input must fit the 32 or 16 registers
CONVERTS_FLOAT16 = "+f16c" in FEATURES or platform.machine() != "x86_64"

_i32 = ir.IntType(32)
_i64 = ir.IntType(64)
_f32 = ir.FloatType()
_bytes = ir.IntType(8).as_pointer()


class Emitter:
    """Writes the LLVM code for a tile whose `width` is one or two vectors."""

    def __init__(self, builder: ir.IRBuilder, width: int, stored: Any) -> None:
        self.builder = builder
        self.lanes = WIDE // 2
        self.stored = stored
        self.vectors = range(width // self.lanes)
        self.floats = ir.VectorType(_f32, self.lanes)
        self.ints = ir.VectorType(_i32, self.lanes)
        # A shift and a mask widen pairs of bfloat16, which parts the even columns from the odd ones.
        self._splits_pairs = stored == BFLOAT16 and len(self.vectors) == 2
        self.columns = [*range(0, width, 2), *range(1, width, 2)] if self._splits_pairs else list(range(width))

    def tile(self, rows: int, args: Any) -> None:
        builder = self.builder
        _, out, out_stride, resume, x, x_stride, panel, panel_rows, depth, ahead, ahead_step = args
        outs = [builder.gep(out, [builder.mul(out_stride, _i64(row))]) for row in range(rows)]
        xs = [builder.gep(x, [builder.mul(x_stride, _i64(row))]) for row in range(rows)]
        sums = [[cgutils.alloca_once_value(builder, self.floats(None)) for _ in self.vectors] for _ in range(rows)]
        with builder.if_then(resume):
            for pair, row in zip(sums, outs, strict=True):
                halves = [builder.load(self.part(row, half, self.floats), align=4) for half in self.vectors]
                for total, value in zip(pair, self._shuffle(halves, self.columns), strict=True):
                    builder.store(value, total)
        with cgutils.for_range(builder, depth) as loop:
            if isinstance(panel_rows.type, ir.PointerType):
                later = builder.load(builder.gep(panel_rows, [builder.add(loop.index, ahead_step)]))
                self.prefetch(builder.gep(ahead, [later]), _i64(0))
                offset = builder.load(builder.gep(panel_rows, [loop.index]))
            else:
                self.prefetch(ahead, builder.mul(loop.index, ahead_step))
                offset = builder.mul(panel_rows, loop.index)
            weights = self._widen(builder.gep(panel, [offset]))
            for pair, row in zip(sums, xs, strict=True):
                value = self.spread(builder.load(builder.gep(row, [loop.index])))
                for total, weight in zip(pair, weights, strict=True):
                    builder.store(self._fma(value, weight, builder.load(total)), total)
            last_block = builder.block
        self.forbid_unrolling(last_block.terminator)
        in_order = [self.columns.index(column) for column in sorted(self.columns)]
        for pair, row in zip(sums, outs, strict=True):
            for half, value in enumerate(self._shuffle([builder.load(total) for total in pair], in_order)):
                builder.store(value, self.part(row, half, self.floats), align=4)

    def forbid_unrolling(self, back_edge: Any) -> None:
        """Unrolled, the loop can be scheduled in a way that spills the sums from their registers."""
        module = self.builder.module
        loop = module.add_metadata([module.get_unique_name("tile")])
        loop.operands = (loop, module.add_metadata(["llvm.loop.unroll.disable"]))
        back_edge.set_metadata("llvm.loop", loop)

    def part(self, pointer: Any, index: int, vector: ir.VectorType) -> Any:
        return self.builder.gep(self.builder.bitcast(pointer, vector.as_pointer()), [_i64(index)])

    def _widen(self, pointer: Any) -> list[Any]:
        builder = self.builder
        if self._splits_pairs:
            pairs = builder.load(self.part(pointer, 0, self.ints), align=2)
            parts = builder.shl(pairs, self.ints(16)), builder.and_(pairs, self.ints(-0x10000))
            return [builder.bitcast(part, self.floats) for part in parts]
        if self.stored == BFLOAT16:
            bits = builder.load(self.part(pointer, 0, ir.VectorType(ir.IntType(16), self.lanes)), align=2)
            return [builder.bitcast(builder.shl(builder.zext(bits, self.ints), self.ints(16)), self.floats)]
        if self.stored == INT8:
            codes = ir.VectorType(ir.IntType(8), self.lanes)
            parts = tuple(builder.load(self.part(pointer, half, codes), align=1) for half in self.vectors)
            return [builder.sitofp(builder.sext(part, self.ints), self.floats) for part in parts]
        if self.stored == FLOAT16:
            halves = ir.VectorType(ir.HalfType(), self.lanes)
            parts = tuple(builder.load(self.part(pointer, half, halves), align=2) for half in self.vectors)
            return [builder.fpext(part, self.floats) for part in parts]
        return [builder.load(self.part(pointer, half, self.floats), align=4) for half in self.vectors]

    def _shuffle(self, halves: list[Any], order: list[int]) -> list[Any]:
        if not self._splits_pairs:
            return halves
        return [self.builder.shuffle_vector(*halves, self.ints(order[at : at + self.lanes])) for at in (0, self.lanes)]

    def spread(self, value: Any) -> Any:
        return splat(self.builder, value, self.lanes)

    def _fma(self, *operands: Any) -> Any:
        return call_intrinsic(self.builder, f"fmuladd.v{self.lanes}f32", self.floats, *operands)

    def prefetch(self, start: Any, offset: Any) -> None:
        address = self.builder.gep(self.builder.bitcast(start, _bytes), [offset])
        call_intrinsic(self.builder, "prefetch.p0", ir.VoidType(), address, _i32(0), _i32(3), _i32(1))


def _tile_of_width(width: int) -> Any:
    @intrinsic
    def tile(
        typer: Any,
        rows: Any,
        out: Any,
        out_stride: Any,
        resume: Any,
        x: Any,
        x_stride: Any,
        panel: Any,
        panel_rows: Any,
        depth: Any,
        ahead: Any,
        ahead_step: Any,
    ) -> Any:
        """out[:rows, :width] = x[:rows, :depth] @ panel[:depth, :width], continuing the sums in `out` if `resume`.

        `panel_rows` is the stride of the panel, or a pointer to each row's offset in it.
        Meanwhile it prefetches from `ahead`: with a stride, `ahead_step` bytes further for each of the panel's rows;
        with offsets, at that of the row `ahead_step` later.
        """

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
            emitter = Emitter(builder, width, panel.dtype)
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", args[0], _i64(count))):
                    emitter.tile(count, args)

        row_type = panel_rows if isinstance(panel_rows, types.CPointer) else INT
        return types.void(INT, FLOATS, INT, types.boolean, FLOATS, INT, panel, row_type, INT, ahead, INT), generate

    return tile


narrow_tile = _tile_of_width(NARROW)
wide_tile = _tile_of_width(WIDE)
