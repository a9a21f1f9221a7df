"""Act-order weights, whose groups are scattered over the inputs.

Their columns are sorted by group as they load, and each product gathers its input to match.
"""

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels.block_quantized import BlockQuantized
from ....kernels.interface import Matrix, Weight
from ...checkpoint.weights import Weights
from .base import ExpertShards, LinearMethod, Shard

logger = logging.getLogger(__name__)


class ColumnOrder(NamedTuple):
    """Columns sorted by group. Each group fills whole blocks, with copies of its last column as padding."""

    inputs: Tensor  # [columns] the input that each multiplies
    columns: Tensor  # [inputs] the column of each
    block_groups: Tensor  # [blocks] the group of each

    @staticmethod
    def of(groups: Tensor, block_size: int) -> "ColumnOrder":
        """`groups` has the group of each input."""
        sizes = groups.bincount()
        num_blocks = -(-sizes // block_size)
        block_groups = torch.repeat_interleave(num_blocks)
        column_groups = block_groups.repeat_interleave(block_size)
        offsets = torch.arange(len(column_groups)) - block_size * _starts(num_blocks)[column_groups]
        last_offsets = sizes[column_groups] - 1
        by_group = groups.argsort(stable=True)
        inputs = by_group[_starts(sizes)[column_groups] + offsets.minimum(last_offsets)]
        columns = torch.empty_like(groups)
        columns[by_group] = (offsets <= last_offsets).nonzero()[:, 0]
        return ColumnOrder(inputs, columns, block_groups)

    def padding(self) -> Tensor:
        """The columns that must hold zeros."""
        return (self.columns[self.inputs] != torch.arange(len(self.inputs))).nonzero()[:, 0]


@dataclass(frozen=True)
class SortedWeight:
    weight: BlockQuantized
    order: ColumnOrder


@dataclass(frozen=True)
class SortedMatrix:
    matrix: Matrix
    inputs: Tensor  # as in `ColumnOrder`, on the device
    columns: Tensor

    @property
    def outputs(self) -> int:
        return self.matrix.outputs


class ActOrderLinearMethod(LinearMethod):
    """For a format in which a layer may be in act-order."""

    _widened_any = False

    @abstractmethod
    def read_sorted(self, weights: Weights, shard: Shard) -> Weight | SortedWeight:
        """As `read`, but an act-order layer stays packed."""

    def read(self, weights: Weights, shard: Shard) -> Weight:
        stored = self.read_sorted(weights, shard)
        if not isinstance(stored, SortedWeight):
            return stored
        self._widened_any = True
        return stored.weight.widened().index_select(1, stored.order.columns)

    def load(self, weights: Weights, shards: Sequence[Shard], padding: int = 0) -> Any:
        parts = [_in_order(self.read_sorted(weights, shard), shard) for shard in shards]
        runs = [list(alike) for _, alike in groupby(parts, _order_of)]
        matrices = [matrix for run in runs for matrix in self._prepare_run(run, padding if run is runs[-1] else 0)]
        return matrices[0] if len(matrices) == 1 else matrices

    def load_experts(self, weights: Weights, experts: Sequence[ExpertShards]) -> Any:
        """One launch runs all experts on one input, so it cannot be gathered for each."""
        loaded = super().load_experts(weights, experts)
        if self._widened_any:
            layer = experts[0].name.rpartition(".")[0]
            logger.warning("%s are in act-order, so they are widened; quantization int8 keeps 8 bits", layer)
        return loaded

    def apply(self, x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        if isinstance(matrix, SortedMatrix):
            return self.ops.linear(x.index_select(1, matrix.inputs), matrix.matrix, bias)
        return super().apply(x, matrix, bias)

    def embed(self, tokens: Tensor, matrix: Any, first: int) -> Tensor:
        if isinstance(matrix, SortedMatrix):
            return self.ops.embed(tokens, matrix.matrix, first).index_select(1, matrix.columns)
        return super().embed(tokens, matrix, first)

    def _prepare_run(self, run: Sequence[Weight | SortedWeight], padding: int) -> Sequence[Matrix | SortedMatrix]:
        """All parts have their columns in one order."""
        matrices = self.prepare((part.weight if isinstance(part, SortedWeight) else part for part in run), padding)
        if not isinstance(run[0], SortedWeight):
            return matrices
        inputs = run[0].order.inputs.to(self.ops.device)
        columns = run[0].order.columns.to(self.ops.device)
        return [SortedMatrix(matrix, inputs, columns) for matrix in matrices]


def _in_order(part: Weight | SortedWeight, shard: Shard) -> Weight | SortedWeight:
    if isinstance(part, SortedWeight):
        return SortedWeight(shard.in_order(part.weight), part.order)
    return shard.in_order(part)


def _order_of(part: Weight | SortedWeight) -> list[int] | None:
    return part.order.inputs.tolist() if isinstance(part, SortedWeight) else None


def _starts(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes
