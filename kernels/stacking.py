"""The plain layout of weights, which the reference and the GPU share: as loaded, and experts one after another."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .block_quantized import BlockQuantized
from .interface import BlockScales, Experts, Matrix, Quantized, Scales, Weight
from .weight_rows import tensors_of


def plain_matrix(weight: Weight, device: torch.device) -> Matrix:
    values, *scales = (
        tensor.to(device, copy=True, memory_format=torch.contiguous_format) for tensor in tensors_of(weight)
    )
    outputs, inputs = weight.shape
    return Matrix(values, outputs, inputs, _scales(weight, scales))


def stack_experts(count: int, experts: Iterable[tuple[Weight, Weight]], device: torch.device) -> Experts:
    for index, (gate_up, down) in enumerate(experts):
        if index == 0:
            gate_ups, downs = (
                [tensor.new_empty(count, *tensor.shape, device=device) for tensor in tensors_of(weight)]
                for weight in (gate_up, down)
            )
        for stack, tensor in zip(gate_ups + downs, tensors_of(gate_up) + tensors_of(down), strict=True):
            stack[index] = tensor
    hidden, inner = down.shape
    scales = _scales(gate_up, gate_ups[1:]), _scales(down, downs[1:])
    return Experts(gate_ups[0], downs[0], count, hidden, inner, *scales)


def _scales(weight: Weight, data: list[Tensor]) -> Scales | BlockScales | None:
    if isinstance(weight, BlockQuantized):
        return BlockScales(tuple(data), weight.layout, weight.dtype)
    return Scales(data[0], weight.group, weight.dtype) if isinstance(weight, Quantized) else None
