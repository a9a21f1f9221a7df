"""Unpacks a tile of a block-quantized weight in registers, as functions for kernels to call.

At 4 bits a processor has time for about two instructions a weight. So codes stay in pairs, two to a register, and are
never converted: they are read as subnormal 16-bit floats, and the arithmetic that follows takes both at once.

Triton keeps all this in registers only if every operand comes from a load or a constant. One `tl.arange` or scalar
among them would send the whole tile through shared memory.

Triton 3.6 passes a part of PACKING to a function only once it has a name as a `tl.constexpr`.
"""

import triton
import triton.language as tl

from .widening import widen

_BOTH_HALVES = tl.constexpr(0x10001)


@triton.jit
def unpack_tile(
    words: tl.tensor, outputs: tl.tensor, depth: tl.tensor, PACKING: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """The weights [outputs, PACKING.depth] from input `depth` on. Past the last input they are finite but arbitrary.

    In float32 they are exact. In 16 bits, a group's scale and min may be rounded to DTYPE before the weights are,
    and in float16 a scale must be below 128.
    """
    SCALES: tl.constexpr = PACKING.scales
    ZEROS: tl.constexpr = PACKING.zeros
    MINS: tl.constexpr = PACKING.mins
    tile = tl.minimum(depth // PACKING.depth, PACKING.tiles - 1)
    pairs = _code_pairs(words, outputs, tile, PACKING)
    scales = _product(words, outputs, tile, PACKING, SCALES, len(SCALES))
    if ZEROS is None:
        zeros = tl.full(scales.shape, PACKING.zero, tl.float32)
    else:
        zeros = _factor(words, outputs, tile, PACKING, ZEROS) + PACKING.zero
    if len(MINS) == 0:
        mins = tl.zeros(scales.shape, tl.float32)
    else:
        mins = _product(words, outputs, tile, PACKING, MINS, len(MINS))

    if DTYPE.is_fp32() or (PACKING.levels is not None and not PACKING.is_e2m1):
        weights = ((_float32_levels(pairs, PACKING) - zeros) * scales - mins).to(DTYPE)
    else:
        if PACKING.is_e2m1:
            pairs = _e2m1_in_place(pairs, DTYPE)
        UNIT: tl.constexpr = 1 if PACKING.is_e2m1 else 1 << (DTYPE.fp_mantissa_width - 1)
        subnormals = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
        # The largest power of two brings each to its level divided by UNIT, exactly.
        largest = tl.full(scales.shape, 2.0**DTYPE.exponent_bias, DTYPE)
        levels = _paired_fma(subnormals, largest, (zeros * (-1 / UNIT)).to(DTYPE))
        weights = _paired_fma(levels, (scales * UNIT).to(DTYPE), (-mins).to(DTYPE))
    return weights


@triton.jit
def _code_pairs(words: tl.tensor, outputs: tl.tensor, tile: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    """[outputs, depth / 2], with a code at the bottom of each half."""
    rows = tile.to(tl.int64) * PACKING.outputs + outputs
    FIRST: tl.constexpr = PACKING.planes[0]
    pairs = _plane_pairs(words, rows, FIRST)
    if len(PACKING.planes) > 1:
        SECOND: tl.constexpr = PACKING.planes[1]
        pairs |= _plane_pairs(words, rows, SECOND)
    return pairs


@triton.jit
def _plane_pairs(words: tl.tensor, rows: tl.tensor, PLANE: tl.constexpr) -> tl.tensor:
    packed = tl.load(words + PLANE.start + rows[:, None] * PLANE.words + tl.arange(0, PLANE.words)[None, :])
    fields = _fields(packed, PLANE.bits, 16 // PLANE.bits) & ((1 << PLANE.bits) - 1) * _BOTH_HALVES
    by_thread = tl.reshape(fields, [rows.shape[0], PLANE.threads, PLANE.words // PLANE.threads, 16 // PLANE.bits])
    in_order = tl.permute(by_thread, [0, 3, 2, 1])
    return tl.reshape(in_order, [rows.shape[0], PLANE.words * 16 // PLANE.bits]) << PLANE.shift


@triton.jit
def _fields(packed: tl.tensor, BITS: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """Each word COUNT times along the last axis, with one field after another in its lowest bits."""
    if COUNT > 1:
        wide = _fields(packed, 2 * BITS, COUNT // 2)
        packed = tl.interleave(wide, wide >> BITS)
    return packed


@triton.jit
def _paired_fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c. With `tl.fma` the compiler picks pairs of its own, and spends as much again on moving halves."""
    CODE: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if a.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [a, b, c], a.dtype, is_pure=True, pack=2)


@triton.jit
def _e2m1_in_place(pairs: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Lines FP4's sign, exponent and mantissa up with DTYPE's."""
    magnitudes = (pairs & 7 * _BOTH_HALVES) << (DTYPE.fp_mantissa_width - 1)
    return magnitudes | (pairs & 8 * _BOTH_HALVES) << 12


@triton.jit
def _float32_levels(pairs: tl.tensor, PACKING: tl.constexpr) -> tl.tensor:
    codes = tl.interleave(pairs & 0xFFFF, pairs >> 16)
    if PACKING.levels is not None:
        low = tl.where(codes < 4, PACKING.levels[0], PACKING.levels[1])
        high = tl.where(codes < 12, PACKING.levels[2], PACKING.levels[3])
        codes = tl.where(codes < 8, low, high) << (24 - 8 * (codes & 3)) >> 24
    return codes.to(tl.float32)


@triton.jit
def _product(
    words: tl.tensor,
    outputs: tl.tensor,
    tile: tl.tensor,
    PACKING: tl.constexpr,
    FACTORS: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:
    """Of the first COUNT factors."""
    LAST: tl.constexpr = FACTORS[COUNT - 1]
    if COUNT == 1:
        product = _factor(words, outputs, tile, PACKING, LAST)
    else:
        product = _product(words, outputs, tile, PACKING, FACTORS, COUNT - 1)
        product *= _factor(words, outputs, tile, PACKING, LAST)
    return product


@triton.jit
def _factor(
    words: tl.tensor, outputs: tl.tensor, tile: tl.tensor, PACKING: tl.constexpr, FACTOR: tl.constexpr
) -> tl.tensor:
    """As float32 [outputs, depth]. The compiler works only once on what a thread holds several times."""
    PER_WORD: tl.constexpr = 32 // FACTOR.bits
    VALUES: tl.constexpr = FACTOR.tile_words * FACTOR.tile_values
    first_inputs = tile * PACKING.depth + tl.arange(0, FACTOR.tile_words)[None, :] * (
        PACKING.depth // FACTOR.tile_words
    )
    groups = first_inputs.to(tl.uint32) // FACTOR.group
    packed = tl.load(words + FACTOR.start + (groups // PER_WORD).to(tl.int64) * PACKING.outputs + outputs[:, None])
    if FACTOR.shifts_by_tile:
        packed >>= tl.load(words + PACKING.shifts_start + groups % PER_WORD * (FACTOR.bits // 4))
    values = _decode(_fields(packed, FACTOR.bits, FACTOR.tile_values), FACTOR)
    spread = tl.broadcast_to(values[:, :, None], [outputs.shape[0], VALUES, PACKING.depth // VALUES])
    return tl.reshape(spread, [outputs.shape[0], PACKING.depth])


@triton.jit
def _decode(fields: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """The number in each word's lowest bits, as float32."""
    if FACTOR.kind == "float32":
        values = fields.to(tl.float32, bitcast=True)
    elif FACTOR.kind == "float16":
        values = fields.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FACTOR.kind == "bfloat16":
        values = (fields << 16).to(tl.float32, bitcast=True)
    elif FACTOR.kind == "e4m3":
        values = widen(fields.to(tl.uint8), tl.float32)
    elif FACTOR.kind == "e8m0":
        values = tl.maximum((fields & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)  # 0 is the subnormal 2**-127
    elif FACTOR.kind == "signed":
        values = (fields << 24 >> 24).to(tl.float32)
    else:
        values = (fields & (1 << FACTOR.bits) - 1).to(tl.float32)
    return values
