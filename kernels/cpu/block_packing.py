"""Lays block-quantized weights out in the panels that `block_tile.py` describes."""

import math
from functools import cache, partial

import torch
from numba.core.compiler_lock import global_compiler_lock
from torch import Tensor
from torch.nn import functional

from ..block_quantized import BlockLayout, BlockQuantized, Factor, FactorLayout, as_integers
from ..interface import BlockScales, Matrix, Quantized
from .block_tile import BLOCK, STEPS, write_module
from .compiling import INT, INTS, Pointer, inlined, kernel
from .integer_dots import PlainDots
from .memory import Arena
from .native import NativeModule
from .pool import ThreadPool
from .scalars import advance

_SLACK = 64  # bytes, since `widen` reads whole vectors from any output on


class BlockPacker:
    """A matrix's `data` is [..., panels, bytes], and its scales' is the words that describe it and then its factors."""

    def __init__(self, pool: ThreadPool, arena: Arena, dots: PlainDots) -> None:
        self._run = pool.run
        self._arena = arena
        self._dots = dots

    def room_for(self, stack: tuple[int, ...], weight: BlockQuantized) -> Matrix:
        outputs, inputs = weight.shape
        dots = self._dots
        blocks = -(-inputs // BLOCK)
        panels = (*stack, -(-outputs // dots.width))
        sizes = [blocks * weight.bits * 4]
        for factor in weight.layout.factors:
            sizes.append(_num_groups(factor, blocks) // (1 + factor.nibbles) * factor.dtype.itemsize)
        codes, *factors = streams = [self._zeros((*panels, size * dots.width)) for size in sizes]
        code = _compiled(weight.layout, dots)
        words = [code.address("tile"), code.address("widen"), dots.width, dots.most_rows, blocks]
        for stream in streams:
            words += stream.data_ptr(), stream.shape[-1]
        description = torch.tensor(words)
        return Matrix(codes, outputs, inputs, BlockScales((description, *factors), weight.layout, weight.dtype))

    def fill(self, room: Matrix, place: tuple[int, ...], weight: BlockQuantized) -> None:
        assert isinstance(room.scales, BlockScales)
        _check_factors(weight)
        panels = room.data[place]
        blocks = -(-room.inputs // BLOCK)
        width = self._dots.width
        for factor, stream in zip(weight.factors, room.scales.data[1:], strict=True):
            values = _padded(as_integers(factor.values), len(panels) * width, _num_groups(factor.layout, blocks))
            if factor.nibbles:
                values = values[:, 0::2] | values[:, 1::2] << 4
            target = stream[place].view(values.dtype).unflatten(1, (-1, width))
            target.copy_(values.unflatten(0, (-1, width)).transpose(1, 2))
        codes = _padded(weight.codes, room.outputs, blocks * BLOCK).contiguous()
        sizes = room.outputs, blocks, weight.bits, width
        self._run(pack_codes, torch.float32, len(panels), panels.data_ptr(), codes.data_ptr(), *sizes)

    def _zeros(self, shape: tuple[int, ...]) -> Tensor:
        size = math.prod(shape)
        return self._arena.zeros((size + _SLACK,), torch.uint8)[:size].view(shape)


def int8_as_blocks(weight: Quantized) -> BlockQuantized:
    if weight.values.dtype != torch.int8:
        raise ValueError(f"the CPU's kernels read int8, but not {weight.values.dtype}")
    scales = Factor(weight.scales, weight.group if weight.group < weight.shape[1] else 0)
    codes = weight.values.view(torch.uint8) ^ 128
    return BlockQuantized(codes=codes, bits=8, zero=128, scales=(scales,), dtype=weight.dtype)


@kernel(INTS, INTS, INT, INT, INT, INT)
def pack_codes(panel: int, arguments: Pointer) -> None:
    packed, codes, outputs, blocks, bits, width = arguments[0]
    for column in range(min(width, outputs - panel * width)):
        for block in range(blocks):
            source = advance(codes, ((panel * width + column) * blocks + block) * STEPS)
            target = advance(packed, (panel * blocks + block) * bits * width + column)
            _pack_plane(target, width, source, bits, 8)
            _pack_plane(target, width, source, bits, 4)
            _pack_plane(target, width, source, bits, 2)
            _pack_plane(target, width, source, bits, 1)


@inlined
def _pack_plane(words: Pointer, stride: int, steps: Pointer, code_bits: int, bits: int) -> None:
    """If such codes have a plane of `bits`."""
    if not code_bits & bits:
        return
    lowest_bit = code_bits & -2 * bits
    mask = 0x01010101 * ((1 << bits) - 1)
    for word in range(bits):
        fields = 0
        for field in range(8 // bits):
            fields |= (steps[word * (8 // bits) + field] >> lowest_bit & mask) << field * bits
        words[(lowest_bit + word) * stride] = fields


@global_compiler_lock  # or two threads could each compile it, and the code that the cache dropped would be freed
@cache
def _compiled(layout: BlockLayout, dots: PlainDots) -> NativeModule:
    return NativeModule(repr((layout, dots.name)), partial(write_module, layout, dots))


def _num_groups(factor: FactorLayout, blocks: int) -> int:
    return -(-blocks * BLOCK // factor.group) if factor.group else 1


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    if values.shape == (rows, columns):
        return values
    return functional.pad(values, (0, columns - values.shape[1], 0, rows - len(values)))


def _check_factors(weight: BlockQuantized) -> None:
    outputs, inputs = weight.shape
    for factor in weight.factors:
        groups = -(-inputs // factor.group) if factor.group else 1
        if factor.values.shape != (outputs, groups) or factor.group % 16:
            raise ValueError(f"{factor.values.shape} in groups of {factor.group} does not fit {weight.shape}")
