"""The product's inner loop on Zen 4 and later, whose bfloat16 instruction does twice the work of a multiply-add.

It takes inputs in pairs, so a panel lies as [inputs / 2, width, 2]. It rounds x to bfloat16, as on a GPU.
As in `tile.py`, every output is one float32 chain in the order of the inputs, whatever the number of rows.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic

from .compiling import BFLOAT16, FLOATS, INT
from .tile import FEATURES, TILE_ROWS, WIDE, Emitter
from .vectors import call_intrinsic

# Intel's processors have the instruction too, but are not known to gain by it.
HAS_FAST_DOT = "+avx512bf16" in FEATURES and (config.CPU_NAME or binding.get_host_cpu_name()).startswith("znver")
_RUN = 32  # inputs that one instruction rounds

_i32 = ir.IntType(32)
_i64 = ir.IntType(64)


class _PairEmitter(Emitter):
    def paired_tile(self, rows: int, args: Any) -> None:
        builder = self.builder
        _, out, out_stride, x, panel, inputs, ahead, ahead_step = args
        sums = [[cgutils.alloca_once_value(builder, self.floats(None)) for _ in self.vectors] for _ in range(rows)]
        rounded = cgutils.alloca_once(builder, self.ints, size=rows)
        with cgutils.for_range(builder, builder.sdiv(inputs, _i64(_RUN))) as run:
            first = builder.mul(run.index, _i64(_RUN))
            for row in range(rows):
                source = builder.gep(x, [builder.add(first, builder.mul(inputs, _i64(row)))])
                builder.store(self._round(source), builder.gep(rounded, [_i64(row)]))
            with cgutils.for_range(builder, _i64(_RUN // 2)) as pair:
                index = builder.add(first, builder.mul(pair.index, _i64(2)))
                for place in (index, builder.add(index, _i64(1))):
                    self.prefetch(ahead, builder.mul(place, ahead_step))
                stored = builder.gep(panel, [builder.mul(index, _i64(WIDE))])
                weights = [builder.load(self.part(stored, vector, self.ints), align=2) for vector in self.vectors]
                pairs = builder.gep(builder.bitcast(rounded, _i32.as_pointer()), [pair.index])
                for row, totals in enumerate(sums):
                    value = self.spread(builder.load(builder.gep(pairs, [_i64(row * self.lanes)])))
                    for total, weight in zip(totals, weights, strict=True):
                        operands = builder.load(total), weight, value
                        added = call_intrinsic(builder, "x86.avx512bf16.dpbf16ps.512", self.floats, *operands)
                        builder.store(added, total)
                last_block = builder.block
            self.forbid_unrolling(last_block.terminator)
        for row, totals in enumerate(sums):
            target = builder.gep(out, [builder.mul(out_stride, _i64(row))])
            for vector, total in enumerate(totals):
                builder.store(builder.load(total), self.part(target, vector, self.floats), align=4)

    def _round(self, source: Any) -> Any:
        low, high = (self.builder.load(self.part(source, half, self.floats), align=4) for half in range(2))
        shorts = ir.VectorType(ir.IntType(16), _RUN)
        halves = call_intrinsic(self.builder, "x86.avx512bf16.cvtne2ps2bf16.512", shorts, high, low)
        return self.builder.bitcast(halves, self.ints)


@intrinsic
def is_paired(typer: Any, weights: Any, inputs: Any) -> Any:
    """Whether such weights lie in pairs."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        whole_runs = builder.icmp_signed("==", builder.srem(args[1], _i64(_RUN)), _i64(0))
        return whole_runs if HAS_FAST_DOT and weights.dtype == BFLOAT16 else cgutils.false_bit

    return types.boolean(weights, INT), generate


@intrinsic
def paired_tile(
    typer: Any, rows: Any, out: Any, out_stride: Any, x: Any, panel: Any, inputs: Any, ahead: Any, ahead_step: Any
) -> Any:
    """out[:rows, :WIDE] = x[:rows] @ panel. It prefetches as the other tiles do."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if HAS_FAST_DOT and panel.dtype == BFLOAT16:  # or else it is never reached
            emitter = _PairEmitter(builder, WIDE, BFLOAT16)
            for count in range(1, TILE_ROWS + 1):
                with builder.if_then(builder.icmp_signed("==", args[0], _i64(count))):
                    emitter.paired_tile(count, args)

    return types.void(INT, FLOATS, INT, FLOATS, panel, INT, panel, INT), generate
