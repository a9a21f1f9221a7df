"""The noise that `kernels/noise.py` defines, as a function for kernels to call."""

import triton
import triton.language as tl

from .. import noise

_MIX_1 = tl.constexpr(noise.MIX_1)
_MIX_2 = tl.constexpr(noise.MIX_2)
_POSITION_OFFSET = tl.constexpr(noise.POSITION_OFFSET)
_SMALLEST_COMPLEMENT = tl.constexpr(1 - noise.LARGEST_UNIFORM)


@triton.jit
def gumbel_noise(key: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first = _mix(key.to(tl.uint32) ^ _mix(position.to(tl.uint32) + _POSITION_OFFSET))
    second = _mix((key >> 32).to(tl.uint32) + first)
    return gumbel_from_bits(_mix(_mix(tokens.to(tl.uint32) ^ first) + second))


@triton.jit
def gumbel_from_bits(bits: tl.tensor) -> tl.tensor:
    """-log(-log(1 - u)), keeping float32's precision at both ends of u.

    Near 0, 1 - u would round u away, so a series stands in for the logarithm. Elsewhere 1 - u comes straight from
    the inverted bits.
    """
    u = _uniform(bits)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u * (1 / 5 + u * (1 / 6))))))
    complement = tl.maximum(_uniform(bits ^ 0xFFFFFFFF), _SMALLEST_COMPLEMENT)
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(complement)))


@triton.jit
def _uniform(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.float32) + 0.5) * (1 / 4294967296)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * _MIX_1
    x = (x ^ (x >> 15)) * _MIX_2
    return x ^ (x >> 16)
