"""Rounds weights to 8 or 4 bits and back, a few rows at a time, so that no matrix ever exists in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .block_quantized import BlockQuantized, Factor
from .interface import Quantized, Weight

EIGHT_BIT_TYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
_LARGEST = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
INT4_GROUP = 32
_INT4_ZERO = 8
_CPU_CHUNK = 1 << 17  # elements that stay in a core's cache
_GPU_CHUNK = 1 << 24  # enough to fill a GPU


def quantize(
    weight: Weight, stored: torch.dtype, dtype: torch.dtype, group: int = 0, device: torch.device | None = None
) -> Quantized:
    """Round to the nearest, with each group's largest magnitude at the end of the range. Group 0 is a whole row.

    `dtype` is the model's. The work is done on `device`, and the result is on the CPU.
    """
    outputs, inputs = weight.shape
    group = min(group or inputs, inputs)
    values = torch.empty(outputs, inputs, dtype=stored)
    scales = torch.empty(outputs, -(-inputs // group))
    for rows in _chunks(weight, _GPU_CHUNK if device and device.type == "cuda" else _CPU_CHUNK):
        groups = _grouped(_float_rows(weight, rows, device), group)
        steps = groups.abs().amax(-1, keepdim=True) / _LARGEST[stored]
        groups /= steps.clamp(min=torch.finfo(torch.float32).tiny)  # a row of zeros stays zeros
        rounded = groups.round_() if stored == torch.int8 else groups
        values[rows], scales[rows] = rounded.flatten(1)[:, :inputs].to(stored), steps[..., 0]
    return Quantized(values, scales, group, dtype)


def quantize_int4(weight: Weight, dtype: torch.dtype, device: torch.device | None = None) -> BlockQuantized:
    """Each group's largest magnitude takes the level -8, whatever its sign. Its scale is then fitted to its levels."""
    outputs, inputs = weight.shape
    codes = torch.empty(outputs, inputs, dtype=torch.uint8)
    scales = torch.empty(outputs, -(-inputs // INT4_GROUP), dtype=torch.float16)
    for rows in _chunks(weight, _GPU_CHUNK if device and device.type == "cuda" else _CPU_CHUNK):
        groups = _grouped(_float_rows(weight, rows, device), INT4_GROUP)
        lowest = groups.amin(-1, keepdim=True)
        highest = groups.amax(-1, keepdim=True)
        steps = torch.where(highest > -lowest, highest, lowest) / -_INT4_ZERO
        levels = (groups / steps).nan_to_num_(0).round_().clamp_(-_INT4_ZERO, _INT4_ZERO - 1)
        scales[rows] = (groups * levels).sum(-1) / levels.square().sum(-1).clamp_(min=1)
        codes[rows] = levels.add_(_INT4_ZERO).flatten(1)[:, :inputs]
    return BlockQuantized(codes=codes, bits=4, zero=_INT4_ZERO, scales=(Factor(scales, INT4_GROUP),), dtype=dtype)


def dequantize(weight: Weight, dtype: torch.dtype) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    wide = torch.empty(weight.shape, dtype=dtype)
    for rows in _chunks(weight, _CPU_CHUNK):
        wide[rows] = _float_rows(weight, rows)
    return wide


def _chunks(weight: Weight, elements: int) -> Iterator[slice]:
    outputs, inputs = weight.shape
    step = elements // inputs or 1
    return (slice(first, first + step) for first in range(0, outputs, step))


def _float_rows(weight: Weight, rows: slice, device: torch.device | None = None) -> Tensor:
    """Always a copy."""
    if isinstance(weight, Tensor):
        return weight[rows].to(device).to(torch.float32, copy=True)
    if isinstance(weight, BlockQuantized):
        return weight.rows(rows).to(device).widened()
    groups = _grouped(weight.values[rows].to(device).float(), weight.group)
    return groups.mul_(weight.scales[rows, :, None].to(device)).flatten(1)[:, : weight.shape[1]]


def _grouped(rows: Tensor, group: int) -> Tensor:
    missing = -rows.shape[1] % group
    return (functional.pad(rows, (0, missing)) if missing else rows).unflatten(1, (-1, group))
