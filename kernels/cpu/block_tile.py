"""The inner loop of the product with block-quantized weights, written for each layout and instruction set.

A block is 32 inputs. Its sum is an exact integer, and an output is one float32 chain over the blocks in order. So its
bits depend neither on the number of rows nor on the instructions.

A panel is a few outputs. Each factor lies as [panels, groups, width], and the codes as [panels, blocks, bits, width]
words. A block is 8 steps of 4 inputs, one to each byte of a word. A code is cut into planes of 8, 4, 2 or 1 bits, and
each word of a plane holds as many steps as fit its bytes. Rounded activations lie as [blocks, rows, ROUNDED_BYTES].
"""

from functools import reduce
from itertools import product
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils

from ..block_quantized import BlockLayout, FactorLayout
from .integer_dots import PlainDots
from .vectors import call_intrinsic, splat

BLOCK = 32
STEPS = 8

# A block of rounded activations: 32 codes, their scale, and their negated sums: of all, and of each half.
SCALE_AT = 32
SUM_AT = 36
HALF_SUMS_AT = 40
ROUNDED_BYTES = 48

# The words that describe a packed weight. From STREAMS on, the codes and then each factor have two: their address, and
# their bytes for each panel.
TILE, WIDEN, WIDTH, MOST_ROWS, BLOCKS, STREAMS, PANEL_BYTES = range(7)

_CACHE_LINE = 64
_FACTOR_PREFETCH_DISTANCE = 256  # bytes
_INTO_L2 = 2  # a prefetch's locality. L2 can wait for more lines at once than L1, which is worth a tenth on Zen 4.
_SPARE_REGISTERS = 8  # for weights, inputs, scales and masks

_i8 = ir.IntType(8)
_i16 = ir.IntType(16)
_i32 = ir.IntType(32)
_i64 = ir.IntType(64)
_f32 = ir.FloatType()
_pointer = _i8.as_pointer()


class BitPlane(NamedTuple):
    bits: int
    lowest_bit: int  # of a code. It is also the plane's first word in a block.


def planes_of(bits: int) -> list[BitPlane]:
    sizes = [size for size in (8, 4, 2, 1) if bits & size]
    return [BitPlane(size, sum(sizes[:index])) for index, size in enumerate(sizes)]


def write_module(layout: BlockLayout, dots: PlainDots) -> ir.Module:
    """Has two functions, whose strides and offsets count bytes.

    tile(rows, out, out_stride, x, x_stride, panel, description, ahead, ahead_step) writes out[:rows, :width], and
    meanwhile prefetches codes from `ahead` past the panel's start, `ahead_step` further for each block.
    widen(out, panel, description, column) writes one output's weights, in whole blocks.
    """
    module = ir.Module()
    arguments = (_i64, _pointer, _i64, _pointer, _i64, _i64, _pointer, _i64, _i64)
    tile = ir.Function(module, ir.FunctionType(ir.VoidType(), arguments), "tile")
    builder = ir.IRBuilder(tile.append_basic_block())
    rows, out, out_stride, x, x_stride, panel, description, ahead, ahead_step = tile.args
    reader = _PanelReader(builder, layout, dots, panel, description)
    totals = builder.alloca(reader.floats, dots.most_rows * dots.vectors)
    for count in range(1, dots.most_rows + 1):
        with builder.if_then(builder.icmp_signed("==", rows, _i64(count))):
            _Tile(reader, count, totals).write(out, out_stride, x, x_stride, ahead, ahead_step)
            builder.ret_void()
    builder.ret_void()

    widen = ir.Function(module, ir.FunctionType(ir.VoidType(), (_pointer, _i64, _pointer, _i64)), "widen")
    builder = ir.IRBuilder(widen.append_basic_block())
    out, panel, description, column = widen.args
    _write_widen(_PanelReader(builder, layout, dots, panel, description), out, column)
    builder.ret_void()
    return module


class _PanelReader:
    """Writes the code that reads a vector of outputs, from `column` on."""

    def __init__(self, builder: ir.IRBuilder, layout: BlockLayout, dots: PlainDots, panel: Any, description: Any):
        self.builder = builder
        self.layout = layout
        self.dots = dots
        self.floats = ir.VectorType(_f32, dots.lanes)
        self.blocks = self.load(_i64, description, 8 * BLOCKS)
        starts = []
        for stream in range(1 + len(layout.factors)):
            address, panel_bytes = (self.load(_i64, description, 8 * (STREAMS + 2 * stream + at)) for at in range(2))
            starts.append(builder.inttoptr(builder.add(address, builder.mul(panel, panel_bytes)), _pointer))
        self._codes, *self._factors = starts
        self.in_halves = any(factor.group % BLOCK for factor in layout.factors)

        # The bytes that get multiplied are the levels plus `self.zero`.
        lowest = min(layout.levels) if layout.levels else 0
        highest = max(layout.levels) if layout.levels else 2**layout.bits - 1
        self.signed = highest - lowest > dots.largest_code
        self.largest = 128 if self.signed else highest - lowest
        shift = -lowest - 128 * self.signed
        self.zero = layout.zero + shift
        self._table = layout.levels and [(level + shift) % 256 for level in layout.levels]

    def at(self, pointer: Any, offset: Any) -> Any:
        return self.builder.gep(pointer, [_i64(offset) if isinstance(offset, int) else offset])

    def load(self, kind: ir.Type, pointer: Any, offset: Any) -> Any:
        return self.builder.load(self.builder.bitcast(self.at(pointer, offset), kind.as_pointer()), align=1)

    def store(self, value: Any, pointer: Any, offset: Any) -> None:
        self.builder.store(value, self.builder.bitcast(self.at(pointer, offset), value.type.as_pointer()), align=1)

    def spread(self, value: Any) -> Any:
        return splat(self.builder, value, self.dots.lanes)

    def weights(self, block: Any, step: int, column: Any) -> Any:
        builder = self.builder
        ints = self.dots.ints
        word_bytes = 4 * self.dots.width
        start = self.at(self._codes, builder.mul(block, _i64(self.layout.bits * word_bytes)))
        start = self.at(start, builder.mul(column, _i64(4)))
        parts = []
        for plane in planes_of(self.layout.bits):
            word, field = divmod(step * plane.bits, 8)
            part = self.load(ints, start, (plane.lowest_bit + word) * word_bytes)
            if distance := field - plane.lowest_bit:
                part = builder.lshr(part, ints(distance)) if distance > 0 else builder.shl(part, ints(-distance))
            parts.append(builder.and_(part, ints(0x01010101 * (2**plane.bits - 1 << plane.lowest_bit))))
        codes = reduce(builder.or_, parts)
        if self._table:
            return self.dots.look_up(builder, self._table, codes)
        return builder.xor(codes, ints(0x80808080)) if self.signed else codes

    def factors(self, block: Any, half: int, column: Any) -> tuple[Any, Any, Any]:
        """The scale, the zero and the min, as floats. A layout may have None for the last two."""
        layout = self.layout
        places = zip(layout.factors, self._factors, strict=True)
        values = [self._factor(factor, start, block, half, column) for factor, start in places]
        scale = reduce(self.builder.fmul, values[: len(layout.scales)])
        zero = values[len(layout.scales)] if layout.zeros else None
        minimum = reduce(self.builder.fmul, values[-len(layout.mins) :]) if layout.mins else None
        return scale, zero, minimum

    def prefetch(self, block: Any, ahead: Any) -> None:
        """A block's worth of each stream."""
        addresses = []
        for offset in range(0, 4 * self.layout.bits * self.dots.width, _CACHE_LINE):
            addresses.append(self.at(self.at(self._codes, ahead), offset))
        for factor, start in zip(self.layout.factors, self._factors, strict=True):
            row_bytes = self.dots.width * factor.dtype.itemsize * (2 if factor.group % BLOCK else 1)
            current = self._factor_address(factor, start, block, 0, _i64(0))
            for offset in range(0, row_bytes, _CACHE_LINE):
                addresses.append(self.at(current, _FACTOR_PREFETCH_DISTANCE + offset))
        for address in addresses:
            call_intrinsic(self.builder, "prefetch.p0", ir.VoidType(), address, _i32(0), _i32(_INTO_L2), _i32(1))

    def _factor_address(self, factor: FactorLayout, start: Any, block: Any, half: int, column: Any) -> Any:
        builder = self.builder
        if factor.nibbles:
            index = block
        elif factor.group % BLOCK:
            index = builder.udiv(builder.add(builder.mul(block, _i64(2)), _i64(half)), _i64(factor.group // 16))
        else:
            index = builder.udiv(block, _i64(factor.group // BLOCK)) if factor.group else _i64(0)
        index = builder.add(builder.mul(index, _i64(self.dots.width)), column)
        return self.at(start, builder.mul(index, _i64(factor.dtype.itemsize)))

    def _factor(self, factor: FactorLayout, start: Any, block: Any, half: int, column: Any) -> Any:
        builder = self.builder
        address = self._factor_address(factor, start, block, half, column)
        stored = self.load(ir.VectorType(ir.IntType(8 * factor.dtype.itemsize), self.dots.lanes), address, 0)
        if factor.nibbles:
            ints = self.dots.ints
            nibble = builder.and_(builder.lshr(builder.zext(stored, ints), ints(4 * half)), ints(15))
            return builder.sitofp(nibble, self.floats)
        return self._to_float(stored, factor.dtype)

    def _to_float(self, stored: Any, dtype: torch.dtype) -> Any:
        builder = self.builder
        ints = self.dots.ints
        match dtype:
            case torch.float32:
                return builder.bitcast(stored, self.floats)
            case torch.int8:
                return builder.sitofp(builder.sext(stored, ints), self.floats)
            case torch.uint8:
                return builder.sitofp(builder.zext(stored, ints), self.floats)
            case torch.bfloat16 | torch.float8_e8m0fnu:
                shift = 16 if dtype == torch.bfloat16 else 23
                return builder.bitcast(builder.shl(builder.zext(stored, ints), ints(shift)), self.floats)
            case torch.float16 if self.dots.converts_float16:
                halves = builder.bitcast(stored, ir.VectorType(ir.HalfType(), self.dots.lanes))
                return builder.fpext(halves, self.floats)
            case torch.float16:  # line the fields up with float32's, and make up for the exponent's bias
                bits = builder.and_(builder.shl(builder.sext(stored, ints), ints(13)), ints(0x8FFFE000))
                return builder.fmul(builder.bitcast(bits, self.floats), self.floats(2.0**112))
            case torch.float8_e4m3fn:  # likewise, with float16's
                shorts = ir.VectorType(_i16, self.dots.lanes)
                bits = builder.and_(builder.shl(builder.sext(stored, shorts), shorts(7)), shorts(0xBF80))
                return builder.fmul(self._to_float(bits, torch.float16), self.floats(256.0))
        raise ValueError(f"the CPU's kernels read no scales of {dtype}")


class _Tile:
    """Writes the loop for one number of rows. Its dictionaries are keyed by row and vector."""

    def __init__(self, reader: _PanelReader, rows: int, totals: Any) -> None:
        self._reader = reader
        self._builder = reader.builder
        self._dots = reader.dots
        self._rows = rows
        self._places = list(product(range(rows), range(self._dots.vectors)))
        self._columns = [_i64(vector * self._dots.lanes) for vector in range(self._dots.vectors)]
        self._slots = {place: self._builder.gep(totals, [_i64(index)]) for index, place in enumerate(self._places)}
        # If they do not fit beside the integer sums, the totals wait on the stack.
        self._in_registers = 2 * len(self._places) + _SPARE_REGISTERS <= self._dots.registers
        self._totals: dict[tuple[int, int], Any] = {}

    def write(self, out: Any, out_stride: Any, x: Any, x_stride: Any, ahead: Any, ahead_step: Any) -> None:
        builder = self._builder
        reader = self._reader
        for place in self._places:
            self._set_total(place, reader.floats(None))
        before = builder.block
        loop = builder.append_basic_block()
        builder.branch(loop)
        builder.position_at_end(loop)
        block = builder.phi(_i64)
        carried = {place: builder.phi(reader.floats) for place in self._totals}
        self._totals |= carried

        reader.prefetch(block, builder.add(ahead, builder.mul(block, ahead_step)))
        inputs = reader.at(x, builder.mul(block, x_stride))
        for half in range(2 if reader.in_halves else 1):
            self._add_group(block, half, inputs)

        following = builder.add(block, _i64(1))
        block.add_incoming(_i64(0), before)
        block.add_incoming(following, loop)
        for place, total in carried.items():
            total.add_incoming(reader.floats(None), before)
            total.add_incoming(self._totals[place], loop)
        after = builder.append_basic_block()
        builder.cbranch(builder.icmp_signed("<", following, reader.blocks), loop, after)
        builder.position_at_end(after)
        for row, vector in self._places:
            target = reader.at(out, builder.mul(out_stride, _i64(row)))
            reader.store(self._total((row, vector)), target, 4 * vector * self._dots.lanes)

    def _add_group(self, block: Any, half: int, inputs: Any) -> None:
        """Of a whole block, or of a half if some factor changes there."""
        builder = self._builder
        reader = self._reader
        steps = range(4 * half, 4 * half + 4) if reader.in_halves else range(STEPS)
        sum_at = HALF_SUMS_AT + 4 * half if reader.in_halves else SUM_AT

        def negated_sum(row: int) -> Any:
            return reader.spread(reader.load(_i32, inputs, row * ROUNDED_BYTES + sum_at))

        starts = {place: builder.mul(negated_sum(place[0]), self._dots.ints(reader.zero)) for place in self._places}
        sums = self._integer_sums(starts, block, steps, inputs)
        factors = [reader.factors(block, half, column) for column in self._columns]
        for row, vector in self._places:
            scale, zero, minimum = factors[vector]
            term = builder.fmul(builder.sitofp(sums[row, vector], reader.floats), scale)
            if offset := builder.fmul(zero, scale) if zero else minimum:
                term = self._fma(builder.sitofp(negated_sum(row), reader.floats), offset, term)
            input_scale = reader.spread(reader.load(_f32, inputs, row * ROUNDED_BYTES + SCALE_AT))
            self._set_total((row, vector), self._fma(term, input_scale, self._total((row, vector))))

    def _integer_sums(self, sums: dict[Any, Any], block: Any, steps: range, inputs: Any) -> dict[Any, Any]:
        builder = self._builder
        reader = self._reader
        dots = self._dots
        length = dots.run_length(reader.largest)
        for first in range(0, len(steps), length):
            partials = {place: dots.begin(total) for place, total in sums.items()}
            for step in steps[first : first + length]:
                weights = [reader.weights(block, step, column) for column in self._columns]
                for row in range(self._rows):
                    four = reader.spread(reader.load(_i32, inputs, row * ROUNDED_BYTES + 4 * step))
                    for vector, codes in enumerate(weights):
                        partials[row, vector] = dots.add(builder, partials[row, vector], codes, four, reader.signed)
            sums = {place: dots.end(builder, partials[place], total) for place, total in sums.items()}
        return sums

    def _total(self, place: tuple[int, int]) -> Any:
        return self._totals[place] if self._in_registers else self._builder.load(self._slots[place])

    def _set_total(self, place: tuple[int, int], value: Any) -> None:
        if self._in_registers:
            self._totals[place] = value
        else:
            self._builder.store(value, self._slots[place])

    def _fma(self, *operands: Any) -> Any:
        return call_intrinsic(self._builder, f"fmuladd.v{self._dots.lanes}f32", self._reader.floats, *operands)


def _write_widen(reader: _PanelReader, out: Any, column: Any) -> None:
    """It reads whole vectors from `column` on, and uses their first lanes."""
    builder = reader.builder
    ints = ir.VectorType(_i32, 4)
    floats = ir.VectorType(_f32, 4)

    def first(vector: Any) -> Any:
        return splat(builder, builder.extract_element(vector, _i32(0)), 4)

    with cgutils.for_range(builder, reader.blocks) as loop:
        target = reader.at(out, builder.mul(loop.index, _i64(4 * BLOCK)))
        for step in range(STEPS):
            word = builder.extract_element(reader.weights(loop.index, step, column), _i32(0))
            codes = builder.bitcast(word, ir.VectorType(_i8, 4))
            levels = builder.sext(codes, ints) if reader.signed else builder.zext(codes, ints)
            values = builder.sitofp(builder.sub(levels, ints(reader.zero)), floats)
            scale, zero, minimum = reader.factors(loop.index, step // 4, column)
            if zero:
                values = builder.fsub(values, first(zero))
            values = builder.fmul(values, first(scale))
            if minimum:
                values = builder.fsub(values, first(minimum))
            reader.store(values, target, 16 * step)
