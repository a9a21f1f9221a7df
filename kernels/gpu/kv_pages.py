"""The pages of an 8-bit KV cache, laid out as in `plain_cache.py`: functions for kernels to call."""

import triton
import triton.language as tl

_TINY = tl.constexpr(2.0**-126)
_ROUNDER = tl.constexpr(1.5 * 2**23)  # adding this rounds to a whole number, ties to even, left in the low bits


@triton.jit
def locate_slots(
    plane: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    heads: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the first code and to the scale, among one layer's keys or values."""
    SCALES_AT: tl.constexpr = (BLOCK_SIZE * HEAD_DIM + 15) // 16 * 16
    PAGE_SIZE: tl.constexpr = SCALES_AT + (4 * BLOCK_SIZE + 15) // 16 * 16
    pages = blocks.to(tl.int64) * KV_HEADS + heads
    scales = plane.to(tl.pointer_type(tl.float32)) + pages * (PAGE_SIZE // 4) + SCALES_AT // 4 + offsets
    return plane + pages * PAGE_SIZE + offsets * HEAD_DIM, scales


@triton.jit
def scale_for(left: tl.tensor, right: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """Of heads that are held in two halves, [heads, 1]. It is NaN for one that is not finite, which a maximum hides."""
    largest = tl.max(tl.maximum(tl.abs(left), tl.abs(right)), axis=1, keep_dims=True)
    damage = tl.sum(left * 0.0 + right * 0.0, axis=1, keep_dims=True)
    return tl.div_rn(largest + damage, 127.0 if CODE.is_int8() else 448.0)


@triton.jit
def encode(values: tl.tensor, scale: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """The nearest int8, or as uint8 the bits of the nearest float8_e4m3fn, which not every GPU converts to."""
    levels = tl.div_rn(values, tl.maximum(scale, _TINY))
    if CODE.is_int8():
        codes = (levels + _ROUNDER).to(tl.int32, bitcast=True)
    else:
        magnitudes = tl.abs(levels)
        bits = magnitudes.to(tl.int32, bitcast=True)
        # 20 bits of the mantissa go, ties to even, and the exponents' biases differ by 120.
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        subnormal = (magnitudes * 2**9 + _ROUNDER).to(tl.int32, bitcast=True)
        codes = tl.where(magnitudes < 2**-6, subnormal, normal) | ((levels.to(tl.int32, bitcast=True) >> 24) & 0x80)
    return codes.to(CODE)
