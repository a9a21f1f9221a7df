"""Packs block-quantized weights for a GPU, into one array of 32-bit words. `block_tiles.py` reads it.

Codes come first, as one or two planes of 1, 2, 4 or 8 bits, each [tiles of inputs, outputs, words]. Two neighbouring
inputs take the same place in the two halves of a word, and the pairs that one thread gives a tensor core lie in
consecutive words. So one load, and then a shift and a mask for each pair, put them where they are wanted. Each factor
follows as [words, outputs], with consecutive groups sharing a word: a GPU copies nothing narrower in the background.

A stack of experts is one weight, with their outputs one after another.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
import triton
from torch import Tensor
from torch.nn import functional

from ..block_quantized import E2M1_DOUBLED, BlockLayout, BlockQuantized, FactorLayout
from ..interface import BlockScales, Experts, Matrix, Scales, Weight
from .tuning import Tuning

_PLANE_BITS = {2: (2,), 3: (2, 1), 4: (4,), 5: (4, 1), 6: (4, 2), 8: (8,)}
_FACTOR_KINDS = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e8m0fnu: "e8m0",
    torch.int8: "signed",
    torch.uint8: "unsigned",
}
_DEPTHS = (128, 64, 32)
_MOST_PADDING = 1 / 32  # of the inputs, unless even the shallowest tile needs more
_THREADS_PER_OUTPUT = 4  # in an operand of a tensor core, where they take turns at pairs of inputs
_SHIFTS = range(0, 32, 4)  # `block_tiles.py` says why a kernel loads these and does not compute them
_SHIFT_BYTES = 256  # enough for those of one tile
_CHUNK = 1 << 24  # codes that are packed at a time


@dataclass(frozen=True)
class Plane:
    start: int  # in words
    bits: int
    shift: int  # of its bits within a code
    words: int  # for one output and one tile
    threads: int  # among which those are shared


@dataclass(frozen=True)
class PackedFactor:
    start: int
    kind: str
    bits: int
    group: int
    words: int  # for one output
    tile_words: int  # that a tile reads for one output
    tile_values: int  # that it takes from each of those
    shifts_by_tile: bool  # whether the first of these moves within its word


@dataclass(frozen=True)
class Packing:
    """Where everything lies. Kernels take it as a constant."""

    outputs: int
    depth: int  # of a tile
    tiles: int
    shifts_start: int  # of _SHIFTS, which end the array
    bits: int
    zero: int
    levels: tuple[int, ...] | None  # four signed bytes to a word
    is_e2m1: bool
    planes: tuple[Plane, ...]
    scales: tuple[PackedFactor, ...]
    zeros: PackedFactor | None
    mins: tuple[PackedFactor, ...]

    @property
    def factors(self) -> tuple[PackedFactor, ...]:
        return (*self.scales, *([self.zeros] if self.zeros else []), *self.mins)


def packing_of(scales: Scales | BlockScales | None, outputs: int, inputs: int) -> Packing | None:
    """None for a weight that is not in blocks."""
    return _plan(scales.layout, scales.dtype, outputs, inputs) if isinstance(scales, BlockScales) else None


def stages_within(packing: Packing | None, outputs: int, rows: int, stages: int, tuning: Tuning) -> int:
    """Fewer than `stages`, if the tiles in flight of a wide layout would not fit in shared memory."""
    if packing is None:
        return stages
    words = sum(plane.words for plane in packing.planes) + sum(factor.tile_words for factor in packing.factors)
    stage_bytes = 4 * words * outputs + 2 * packing.depth * rows + _SHIFT_BYTES
    return min(stages, 1 + tuning.shared_bytes // stage_bytes)


def pack_matrix(weight: BlockQuantized, device: torch.device) -> Matrix:
    stack = _Stack(weight, 1, device)
    stack.put(0, weight)
    outputs, inputs = weight.shape
    return Matrix(stack.words, outputs, inputs, stack.scales)


def pack_experts(count: int, experts: Iterable[tuple[Weight, Weight]], device: torch.device) -> Experts:
    for index, (gate_up, down) in enumerate(experts):
        assert isinstance(gate_up, BlockQuantized) and isinstance(down, BlockQuantized)
        if index == 0:
            gate_ups = _Stack(gate_up, count, device)
            downs = _Stack(down, count, device)
        gate_ups.put(index, gate_up)
        downs.put(index, down)
    hidden, inner = down.shape
    return Experts(gate_ups.words, downs.words, count, hidden, inner, gate_ups.scales, downs.scales)


class _Stack:
    """Room for `count` weights like one."""

    def __init__(self, like: BlockQuantized, count: int, device: torch.device) -> None:
        outputs, inputs = like.shape
        self._packing = _plan(like.layout, like.dtype, count * outputs, inputs)
        self.words = torch.empty(self._packing.shifts_start + len(_SHIFTS), dtype=torch.int32, device=device)
        self.words[self._packing.shifts_start :] = torch.tensor(_SHIFTS)
        self.scales = BlockScales((), like.layout, like.dtype)

    def put(self, index: int, weight: BlockQuantized) -> None:
        outputs, inputs = weight.shape
        step = _CHUNK // inputs or 1
        for first in range(0, outputs, step):
            self._put_rows(index * outputs + first, weight.rows(slice(first, first + step)).to(self.words.device))

    def _put_rows(self, first: int, weight: BlockQuantized) -> None:
        packing = self._packing
        rows = slice(first, first + weight.shape[0])
        codes = _padded(weight.codes, packing.tiles * packing.depth)
        for plane in packing.planes:
            fields = (codes >> plane.shift) & (2**plane.bits - 1)
            pairs = fields.unflatten(1, (packing.tiles, 16 // plane.bits, -1, plane.threads, 2))
            halves = _merged(pairs.permute(1, 0, 4, 3, 5, 2).to(torch.int16), plane.bits)
            self._section(plane.start, packing.tiles, plane.words)[:, rows] = halves.view(torch.int32).flatten(2)
        for packed, factor in zip(packing.factors, weight.factors, strict=True):
            stored = factor.values.flatten().contiguous().view(torch.uint8).view(len(codes), -1)
            if factor.nibbles:
                stored = _merged(_padded(stored, 8 * packed.words).unflatten(1, (-1, 2)), 4)
            words = _padded(stored, 4 * packed.words).view(torch.int32)
            self._section(packed.start, packed.words, 1)[:, rows, 0] = words.T

    def _section(self, start: int, count: int, width: int) -> Tensor:
        return self.words[start : start + count * self._packing.outputs * width].view(count, -1, width)


@cache
def _plan(layout: BlockLayout, dtype: torch.dtype, outputs: int, inputs: int) -> Packing:
    if layout.bits not in _PLANE_BITS:
        raise ValueError(f"the GPU's kernels read no codes of {layout.bits} bits")
    depth = _tile_depth(dtype, inputs)
    tiles = triton.cdiv(inputs, depth)
    size = 0
    planes = list[Plane]()
    for bits in _PLANE_BITS[layout.bits]:
        words = depth * bits // 32
        shift = sum(plane.bits for plane in planes)
        planes.append(Plane(size, bits, shift, words, min(words, _THREADS_PER_OUTPUT)))
        size += tiles * outputs * words

    def place(factor: FactorLayout) -> PackedFactor:
        nonlocal size
        packed = _plan_factor(factor, size, inputs, depth)
        size += packed.words * outputs
        return packed

    scales = tuple(map(place, layout.scales))
    zeros = place(layout.zeros) if layout.zeros else None
    mins = tuple(map(place, layout.mins))
    levels = None
    if layout.levels:
        levels = tuple(torch.tensor(layout.levels, dtype=torch.int8).view(torch.int32).tolist())
    return Packing(
        outputs=outputs,
        depth=depth,
        tiles=tiles,
        shifts_start=size,
        bits=layout.bits,
        zero=0 if levels else layout.zero,
        levels=levels,
        is_e2m1=layout.levels == E2M1_DOUBLED,
        planes=tuple(planes),
        scales=scales,
        zeros=zeros,
        mins=mins,
    )


def _tile_depth(dtype: torch.dtype, inputs: int) -> int:
    if dtype == torch.float32:  # with no tensor cores, a deeper tile spills registers
        return _DEPTHS[-1]
    return next((depth for depth in _DEPTHS if -inputs % depth <= _MOST_PADDING * inputs), _DEPTHS[-1])


def _plan_factor(factor: FactorLayout, start: int, inputs: int, depth: int) -> PackedFactor:
    if factor.dtype not in _FACTOR_KINDS:
        raise ValueError(f"the GPU's kernels read no scales in {factor.dtype}")
    bits = 4 if factor.nibbles else 8 * factor.dtype.itemsize
    padded_inputs = triton.cdiv(inputs, depth) * depth
    group = factor.group if 0 < factor.group < inputs else padded_inputs
    values = depth // math.gcd(depth, group)
    # Only if groups divide a tile do its values keep the same places in their words from one tile to the next.
    tile_values = min(values, 32 // bits) if depth % group == 0 else 1
    return PackedFactor(
        start=start,
        kind=_FACTOR_KINDS[factor.dtype],
        bits=bits,
        group=group,
        words=triton.cdiv(triton.cdiv(padded_inputs, group) * bits, 32),
        tile_words=values // tile_values,
        tile_values=tile_values,
        shifts_by_tile=tile_values * bits < 32 and group < padded_inputs,
    )


def _padded(rows: Tensor, width: int) -> Tensor:
    return functional.pad(rows, (0, width - rows.shape[1]))


def _merged(fields: Tensor, bits: int) -> Tensor:
    """The last axis as the bit fields of one number, lowest first."""
    shifts = bits * torch.arange(fields.shape[-1], dtype=fields.dtype, device=fields.device)
    return (fields << shifts).sum(-1, dtype=fields.dtype).contiguous()
