"""The one form that every block-quantized format is read into, with nothing rounded.

    weight = product of scales * (level of code - zero) - product of mins

It spends a byte on each code, so that slicing and joining are plain indexing. A back end packs it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

GROUP_MULTIPLE = 16
E2M1_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""FP4's levels as whole numbers. A format that uses them halves one of its scales."""


class FactorLayout(NamedTuple):
    dtype: torch.dtype
    group: int  # 0 if a whole row shares a value
    nibbles: bool


class BlockLayout(NamedTuple):
    """All that a kernel is compiled for. Weights with equal layouts can be joined."""

    bits: int
    levels: tuple[int, ...] | None
    zero: int
    scales: tuple[FactorLayout, ...]
    zeros: FactorLayout | None
    mins: tuple[FactorLayout, ...]

    @property
    def factors(self) -> tuple[FactorLayout, ...]:
        """In the order of `BlockQuantized.factors`."""
        return (*self.scales, *([self.zeros] if self.zeros else []), *self.mins)


@dataclass(frozen=True, slots=True)
class Factor:
    """A number for each output and each group of inputs, in the type that the file has for it."""

    values: Tensor  # [outputs, ceil(inputs / group)]: a float of 8 to 32 bits, int8 or uint8
    group: int = 0  # 16 or a multiple of 32; 0 is a whole row
    nibbles: bool = False  # uint8 below 16 in groups of 16, which a back end may keep two to a byte

    @property
    def layout(self) -> FactorLayout:
        return FactorLayout(self.values.dtype, self.group, self.nibbles)

    def rows(self, index: slice | Tensor) -> "Factor":
        return replace(self, values=as_integers(self.values)[index].view(self.values.dtype))

    def columns(self, start: int, stop: int) -> "Factor":
        return self.take_columns(torch.arange(start, stop), start)

    def take_columns(self, columns: Tensor, unit: int) -> "Factor":
        """`columns` run on between multiples of `unit`. A group that they part is repeated, in smaller groups."""
        if not self.group:
            return self
        group = math.gcd(unit, self.group)
        if group % 32:
            group = GROUP_MULTIPLE
        index = columns[::group] // self.group
        return replace(self, values=as_integers(self.values)[:, index].view(self.values.dtype), group=group)

    def spread(self, inputs: int) -> Tensor:
        """As float32 that broadcasts over [outputs, inputs]."""
        wide = self.values.float()
        return wide.repeat_interleave(self.group, -1)[..., :inputs] if self.group else wide


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockQuantized:
    """A weight of shape [outputs, inputs]. Products of factors are taken in float32, from the first to the last."""

    codes: Tensor  # [outputs, inputs] uint8, below 2**bits
    bits: int  # 2, 3, 4, 5, 6 or 8
    scales: tuple[Factor, ...]
    dtype: torch.dtype  # of the model
    levels: tuple[int, ...] | None = None  # of the 16 codes of 4 bits, in int8's range; None if a code is its own level
    zero: int = 0  # of every group
    zeros: Factor | None = None  # uint8, in place of `zero`
    mins: tuple[Factor, ...] = ()  # with neither `levels` nor `zeros`

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """Once packed."""
        factor_bytes = sum(factor.values.nbytes // (1 + factor.nibbles) for factor in self.factors)
        return self.codes.numel() * self.bits // 8 + factor_bytes

    @property
    def factors(self) -> tuple[Factor, ...]:
        return (*self.scales, *([self.zeros] if self.zeros else []), *self.mins)

    @property
    def layout(self) -> BlockLayout:
        return BlockLayout(
            bits=self.bits,
            levels=self.levels,
            zero=self.zero,
            scales=tuple(factor.layout for factor in self.scales),
            zeros=self.zeros.layout if self.zeros else None,
            mins=tuple(factor.layout for factor in self.mins),
        )

    @staticmethod
    def of(layout: BlockLayout, codes: Tensor, factors: Sequence[Tensor], dtype: torch.dtype) -> "BlockQuantized":
        """`factors` has the values of each of `layout.factors`."""
        remaining = iter(factors)

        def take(factor: FactorLayout) -> Factor:
            return Factor(next(remaining), factor.group, factor.nibbles)

        return BlockQuantized(
            codes=codes,
            bits=layout.bits,
            levels=layout.levels,
            zero=layout.zero,
            scales=tuple(map(take, layout.scales)),
            zeros=take(layout.zeros) if layout.zeros else None,
            mins=tuple(map(take, layout.mins)),
            dtype=dtype,
        )

    def rows(self, index: slice | Tensor) -> "BlockQuantized":
        return self._with(self.codes[index], lambda factor: factor.rows(index))

    def columns(self, start: int, stop: int) -> "BlockQuantized | Tensor":
        """No kernel has groups so small that they could start just anywhere. Such a cut gives float32."""
        if start % GROUP_MULTIPLE:
            return self.widened()[:, start:stop].contiguous()
        return self._with(self.codes[:, start:stop], lambda factor: factor.columns(start, stop))

    def take_columns(self, columns: Tensor, unit: int) -> "BlockQuantized | Tensor":
        """`columns` come in runs of `unit`, each from a multiple of it."""
        if unit % GROUP_MULTIPLE:
            return self.widened()[:, columns]
        return self._with(self.codes[:, columns], lambda factor: factor.take_columns(columns, unit))

    def to(self, device: torch.device | None) -> "BlockQuantized":
        return self._with(self.codes.to(device), lambda factor: replace(factor, values=factor.values.to(device)))

    def widened(self) -> Tensor:
        """In float32, all at once. `dequantize` takes a few rows at a time."""
        inputs = self.shape[-1]
        wide = self._levels().float()
        if self.zeros:
            wide -= self.zeros.spread(inputs)
        wide *= _product(self.scales, inputs)
        if self.mins:
            wide -= _product(self.mins, inputs)
        return wide

    def in_common_layout(self) -> "BlockQuantized":
        """The same values at 12 bits each, in a layout that holds those of any other."""
        outputs, inputs = self.shape
        scales = _product(self.scales, inputs).expand(self.shape)[:, ::GROUP_MULTIPLE].contiguous()
        mins = torch.zeros(outputs, 1)
        if self.mins:
            mins = _product(self.mins, inputs)
        mins = mins.expand(self.shape)[:, ::GROUP_MULTIPLE]
        if self.zeros:
            mins = scales * self.zeros.spread(inputs).expand(self.shape)[:, ::GROUP_MULTIPLE]
        levels = self._levels()
        if levels.max() > 127:
            levels -= 128
            mins = mins - 128 * scales
        return BlockQuantized(
            codes=(levels + 128).to(torch.uint8),
            bits=8,
            zero=128,
            scales=(Factor(scales, GROUP_MULTIPLE),),
            mins=(Factor(mins.contiguous(), GROUP_MULTIPLE),),
            dtype=self.dtype,
        )

    def _levels(self) -> Tensor:
        """Less the constant zero, as int16."""
        if self.levels:
            return torch.tensor(self.levels, dtype=torch.int16, device=self.codes.device)[self.codes.int()]
        return self.codes.to(torch.int16) - self.zero

    def _with(self, codes: Tensor, change: Callable[[Factor], Factor]) -> "BlockQuantized":
        return replace(
            self,
            codes=codes,
            scales=tuple(map(change, self.scales)),
            zeros=change(self.zeros) if self.zeros else None,
            mins=tuple(map(change, self.mins)),
        )


def as_integers(tensor: Tensor) -> Tensor:
    """A view that torch can index and join, which it cannot do with every 8-bit float."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _product(factors: Sequence[Factor], inputs: int) -> Tensor:
    return reduce(torch.mul, (factor.spread(inputs) for factor in factors))
