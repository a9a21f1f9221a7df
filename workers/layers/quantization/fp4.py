"""NVFP4 and MXFP4: two 4-bit floats in a byte, with the even input in the low half, and a byte of scale for a group."""

import torch
from torch import Tensor

from ....kernels.block_quantized import E2M1_DOUBLED, Factor
from ....kernels.interface import Weight
from ...checkpoint.weights import FLOAT_TYPES, Weights
from ...core.errors import StartupError
from .base import Shard
from .bit_fields import unpack
from .blocks import block_weight
from .integers import num_groups

NVFP4_GROUP = 16
MX_GROUP = 32


def packed_fp4_shape(shard: Shard) -> tuple[int, int]:
    outputs, inputs = shard.shape
    return outputs, num_groups(inputs, 2)


def take_global_scale(weights: Weights, name: str) -> Tensor:
    """NVFP4's one number for a whole matrix."""
    scale = weights.take(name, None, dtypes=FLOAT_TYPES).float()
    if scale.numel() != 1:
        raise StartupError(f"{name} has the shape {list(scale.shape)}, but must be a single number")
    return scale.view(())


def read_nvfp4(weights: Weights, shard: Shard, suffix: str, global_scale: Tensor, dtype: torch.dtype) -> Weight:
    """`suffix` names the codes. Each row keeps `global_scale`, so that layers with different ones can be merged."""
    scales = _take_scales(weights, shard, NVFP4_GROUP, (torch.float8_e4m3fn,))
    return _read(weights, shard, suffix, global_scale, Factor(scales, NVFP4_GROUP), dtype)


def read_mxfp4(weights: Weights, shard: Shard, suffix: str, dtype: torch.dtype) -> Weight:
    exponents = _take_scales(weights, shard, MX_GROUP, (torch.uint8, torch.float8_e8m0fnu))
    return _read(weights, shard, suffix, torch.ones(()), Factor(exponents.view(torch.float8_e8m0fnu), MX_GROUP), dtype)


def _take_scales(weights: Weights, shard: Shard, group: int, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    outputs, inputs = shard.shape
    return weights.take(f"{shard.name}.weight_scale", (outputs, num_groups(inputs, group)), shard.rows, dtypes=dtypes)


def _read(
    weights: Weights, shard: Shard, suffix: str, global_scale: Tensor, scales: Factor, dtype: torch.dtype
) -> Weight:
    columns = shard.columns
    first_byte, skipped = divmod(columns.start, 2)
    part = range(first_byte, num_groups(columns.stop, 2)) if shard.dim == 1 else shard.rows
    packed = weights.take(f"{shard.name}.{suffix}", packed_fp4_shape(shard), part, shard.dim, (torch.uint8,))
    codes = unpack(packed, 4)[:, skipped : skipped + len(columns)]
    row_scales = Factor((global_scale / 2).repeat(len(codes), 1))  # halved, since the levels are doubled
    return block_weight(codes, columns, bits=4, levels=E2M1_DOUBLED, scales=[row_scales, scales], dtype=dtype)
