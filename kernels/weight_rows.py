"""Takes and joins the rows of a weight, whatever form it has."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .block_quantized import BlockQuantized, as_integers
from .interface import Quantized, Weight


def form_of(weight: Weight) -> Hashable:
    """Weights of one form can be joined, or stacked as experts."""
    if isinstance(weight, BlockQuantized):
        return weight.layout
    if isinstance(weight, Quantized):
        return weight.values.dtype, weight.group
    return weight.dtype


def tensors_of(weight: Weight) -> list[Tensor]:
    """Each has a row for each output. The values or codes come first."""
    if isinstance(weight, BlockQuantized):
        return [weight.codes, *(factor.values for factor in weight.factors)]
    if isinstance(weight, Quantized):
        return [weight.values, weight.scales]
    return [weight]


def with_tensors(weight: Weight, tensors: Sequence[Tensor]) -> Weight:
    """A weight of the same form, from what stands in place of `tensors_of(weight)`."""
    if isinstance(weight, BlockQuantized):
        return BlockQuantized.of(weight.layout, tensors[0], tensors[1:], weight.dtype)
    if isinstance(weight, Quantized):
        return replace(weight, values=tensors[0], scales=tensors[1])
    return tensors[0]


def take_rows(weight: Weight, index: slice | Tensor) -> Weight:
    return with_tensors(weight, [as_integers(tensor)[index].view(tensor.dtype) for tensor in tensors_of(weight)])


def join_rows(parts: Sequence[Weight]) -> Weight:
    """All must have one form."""
    if len(parts) == 1:
        return parts[0]
    columns = zip(*map(tensors_of, parts), strict=True)
    return with_tensors(parts[0], [_join(tensors) for tensors in columns])


def pad_rows(weight: Weight, count: int) -> Weight:
    """The new rows' bytes are all 0."""
    if not count:
        return weight
    zeros = [as_integers(tensor).new_zeros(count, tensor.shape[1]).view(tensor.dtype) for tensor in tensors_of(weight)]
    return join_rows([weight, with_tensors(weight, zeros)])


def _join(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([as_integers(tensor) for tensor in tensors]).view(tensors[0].dtype)
