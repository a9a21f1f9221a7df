"""What AWQ, GPTQ and compressed-tensors' integers share: weight = scale * (code - zero point), for each group."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from ....kernels.block_quantized import BlockQuantized, Factor
from ....kernels.interface import Quantized, Weight
from ...checkpoint.weights import Weights
from ...core.errors import StartupError
from .act_order import ColumnOrder, SortedWeight
from .base import Shard
from .bit_fields import num_words
from .blocks import block_weight
from .settings import WHOLE_ROW

SCALE_TYPES = (torch.bfloat16, torch.float16, torch.float32)
BLOCK_INPUTS = 32
"""The smallest group that the kernels multiply at full speed."""


@dataclass(frozen=True)
class IntegerSchemes:
    """The widths and group sizes that a checkpoint declares. A layer's shapes tell which of them it has."""

    widths: Collection[int]
    groups: Collection[int]

    def bits_of(self, weights: Weights, name: str, dim: int, inputs: int) -> int:
        """The tensor `name` has a row's words along `dim`."""
        return _only_fit(weights, name, dim, {bits: num_words(inputs, bits) for bits in self.widths})

    def group_of(self, weights: Weights, name: str, dim: int, inputs: int) -> int:
        """The tensor `name` has a row's scales along `dim`."""
        groups = {group if group < inputs else WHOLE_ROW for group in self.groups}
        return _only_fit(weights, name, dim, {group: num_groups(inputs, group) for group in groups})


@dataclass(frozen=True, kw_only=True)
class IntegerShard:
    shard: Shard
    codes: Tensor  # [the shard's rows, its columns] uint8
    bits: int
    group: int
    scales: Tensor  # [the shard's rows, all groups]
    zeros: Tensor | None  # likewise, uint8; None puts them in the middle of the codes' range

    def weight(self, dtype: torch.dtype, groups: Tensor | None = None) -> Weight | SortedWeight:
        """`groups` is from `take_act_order`."""
        return self.in_order(dtype) if groups is None else self._sorted(dtype, groups)

    def in_order(self, dtype: torch.dtype) -> Weight:
        middle = middle_code(self.bits)
        if self.bits == 8 and self.group == WHOLE_ROW and self.zeros is None:
            values = (self.codes ^ middle).view(torch.int8).contiguous()
            return Quantized(values, self.scales.float().contiguous(), values.shape[1], dtype)
        scales = Factor(self.scales.contiguous(), self.group)
        zeros = middle if self.zeros is None else Factor(self.zeros.contiguous(), self.group)
        return block_weight(self.codes, self.shard.columns, bits=self.bits, scales=[scales], zeros=zeros, dtype=dtype)

    def _sorted(self, dtype: torch.dtype, groups: Tensor) -> SortedWeight:
        columns = self.shard.columns
        # A rank with some of the inputs has a few of every group, and small blocks spend the least on padding.
        block_size = self.group if len(columns) == len(groups) else min(self.group, BLOCK_INPUTS)
        order = ColumnOrder.of(groups[columns.start : columns.stop], block_size)
        codes = self.codes.index_select(1, order.inputs)
        padding = order.padding()
        middle = middle_code(self.bits)
        zeros = None if self.zeros is None else Factor(self.zeros[:, order.block_groups].contiguous(), block_size)
        codes[:, padding] = zeros.values[:, padding // block_size] if zeros else middle
        weight = BlockQuantized(
            codes=codes,
            bits=self.bits,
            scales=(Factor(self.scales[:, order.block_groups].contiguous(), block_size),),
            zero=0 if zeros else middle,
            zeros=zeros,
            dtype=dtype,
        )
        return SortedWeight(weight, order)


def middle_code(bits: int) -> int:
    return 1 << (bits - 1)


def num_groups(inputs: int, group: int) -> int:
    return math.ceil(inputs / (group or inputs))


def take_act_order(weights: Weights, name: str, inputs: int, group: int) -> Tensor | None:
    """The group of each input, which the tensor `name` may hold. None if the groups lie one after another."""
    if name not in weights:
        return None
    groups = weights.take(name, (inputs,), dtypes=(torch.int32, torch.int64)).long()
    in_order = torch.arange(inputs) // (group or inputs)
    if torch.equal(groups, in_order):
        return None
    if not torch.equal(groups.sort().values, in_order):
        raise StartupError(f"{name} does not put {group or inputs} inputs in each group, as config.json implies")
    return groups


def _only_fit(weights: Weights, name: str, dim: int, sizes: dict[int, int]) -> int:
    """`sizes` has what each choice would make the tensor's size along `dim`."""
    found = list(weights.shape_of(name))
    fitting = [choice for choice, size in sizes.items() if len(found) == 2 and found[dim] == size]
    if len(fitting) > 1:
        raise StartupError(f"{name} has the shape {found}, which fits more than one of config.json's schemes")
    if not fitting:
        expected = " or ".join(map(str, sorted(sizes.values()))) or "no"
        raise StartupError(
            f"{name} has the shape {found}, but config.json implies {expected} {('rows', 'columns')[dim]}"
        )
    return fitting[0]
