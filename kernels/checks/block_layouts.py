"""The layouts that real formats are read into, and random weights in any layout."""

import math

import torch
from torch import Tensor

from ..block_quantized import E2M1_DOUBLED, BlockLayout, BlockQuantized, FactorLayout

_IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TYPICAL_INTEGER = 32


def _factor(dtype: torch.dtype, group: int = 0, nibbles: bool = False) -> FactorLayout:
    return FactorLayout(dtype, group, nibbles)


def _layout(
    bits: int,
    *scales: FactorLayout,
    zero: int = 0,
    levels: tuple[int, ...] | None = None,
    zeros: FactorLayout | None = None,
    mins: tuple[FactorLayout, ...] = (),
) -> BlockLayout:
    return BlockLayout(bits, levels, zero, scales, zeros, mins)


_PER_BLOCK = _factor(torch.float16, 32)
_PER_SUPER_BLOCK = _factor(torch.float16, 256)
_Q2_K = _PER_SUPER_BLOCK, _factor(torch.uint8, 16, nibbles=True)
_Q4_K = _PER_SUPER_BLOCK, _factor(torch.uint8, 32)
_Q6_K = _PER_SUPER_BLOCK, _factor(torch.int8, 16)

REAL_LAYOUTS = {
    "Q4_0": _layout(4, _PER_BLOCK, zero=8),
    "Q4_1": _layout(4, _PER_BLOCK, mins=(_PER_BLOCK,)),
    "Q5_0": _layout(5, _PER_BLOCK, zero=16),
    "Q5_1": _layout(5, _PER_BLOCK, mins=(_PER_BLOCK,)),
    "Q8_0": _layout(8, _PER_BLOCK, zero=128),
    "Q2_K": _layout(2, *_Q2_K, mins=_Q2_K),
    "Q3_K": _layout(3, *_Q6_K, zero=4),
    "Q4_K": _layout(4, *_Q4_K, mins=_Q4_K),
    "Q5_K": _layout(5, *_Q4_K, mins=_Q4_K),
    "Q6_K": _layout(6, *_Q6_K, zero=32),
    "IQ4_NL": _layout(4, _PER_BLOCK, levels=_IQ4_LEVELS),
    "IQ4_XS": _layout(4, _PER_SUPER_BLOCK, _factor(torch.int8, 32), levels=_IQ4_LEVELS),
    "AWQ": _layout(4, _factor(torch.float16, 128), zeros=_factor(torch.uint8, 128)),
    "W4A16": _layout(4, _factor(torch.bfloat16, 128), zero=8),
    "W8A16": _layout(8, _factor(torch.bfloat16), zero=128),
    "NVFP4": _layout(4, _factor(torch.float32), _factor(torch.float8_e4m3fn, 16), levels=E2M1_DOUBLED),
    "MXFP4": _layout(4, _factor(torch.float32), _factor(torch.float8_e8m0fnu, 32), levels=E2M1_DOUBLED),
}


def random_blocks(
    layout: BlockLayout, outputs: int, inputs: int, dtype: torch.dtype, generator: torch.Generator | None = None
) -> BlockQuantized:
    """On the host. Every code occurs, neighbouring groups differ, and products are about as large as their inputs."""

    def shape_of(factor: FactorLayout) -> tuple[int, int]:
        return outputs, -(-inputs // (factor.group or inputs))

    def draw(factors: tuple[FactorLayout, ...], product: float) -> list[Tensor]:
        sizes = _typical_sizes(factors, product)
        return [_draw(factor, shape_of(factor), size, generator) for factor, size in zip(factors, sizes, strict=True)]

    count = 2**layout.bits
    largest_level = max(map(abs, layout.levels)) if layout.levels else count / 2
    codes = torch.randint(count, (outputs, inputs), dtype=torch.uint8, generator=generator)
    factors = draw(layout.scales, inputs**-0.5 / largest_level)
    if layout.zeros:
        factors.append(torch.randint(count, shape_of(layout.zeros), dtype=torch.uint8, generator=generator))
    factors += draw(layout.mins, inputs**-0.5)
    return BlockQuantized.of(layout, codes, factors, dtype)


def _typical_sizes(factors: tuple[FactorLayout, ...], product: float) -> list[float]:
    """Integers fill their range, and the widest float brings the product to its size."""
    sizes = [1.0 if one.dtype.is_floating_point else 8.0 if one.nibbles else _TYPICAL_INTEGER for one in factors]
    if floats := [index for index, factor in enumerate(factors) if factor.dtype.is_floating_point]:
        sizes[max(floats, key=lambda index: factors[index].dtype.itemsize)] = product / math.prod(sizes)
    return sizes


def _draw(factor: FactorLayout, shape: tuple[int, int], size: float, generator: torch.Generator | None) -> Tensor:
    values = size * (0.4 + 1.5 * torch.rand(shape, generator=generator))
    if factor.dtype not in (torch.uint8, torch.float8_e8m0fnu):
        values *= 2 * torch.randint(2, shape, generator=generator) - 1
    return values.to(factor.dtype)
