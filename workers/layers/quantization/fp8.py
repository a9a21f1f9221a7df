"""Published FP8 checkpoints, with a scale for each matrix, row or block.

Their lists of modules left in 16 bits are not read: each tensor's type says that.
"""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ....kernels.block_quantized import GROUP_MULTIPLE
from ....kernels.interface import Ops, Quantized, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.weights import FLOAT_TYPES, Weights
from ...core.errors import StartupError
from .base import LinearMethod, QuantConfig, Shard

Block = tuple[int, int]
"""The outputs and inputs that share a scale."""

FP8 = torch.float8_e4m3fn
MX_BLOCK = (1, 32)
ACTIVATION_SCALES = (
    *(".input_scale", ".input_scale_ub", ".input_global_scale", ".activation_scale", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
    *(".input_zero_point", ".output_zero_point", ".q_zero_point", ".k_zero_point", ".v_zero_point"),
)
"""Of activations and KV, which are never rounded by a checkpoint's scales."""

_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both multiply, whatever the second suggests


class Fp8Config(QuantConfig):
    kept_as = "fp8"
    unused_suffixes = ACTIVATION_SCALES

    def __init__(self, settings: HFConfig) -> None:
        block = settings.get("weight_block_size")
        self._blocks = [] if block is None else [checked_block(block)]
        self.scale_group = scale_group_of(self._blocks)

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return Fp8LinearMethod(ops, dtype, self._blocks)


class Fp8LinearMethod(LinearMethod):
    def __init__(self, ops: Ops, dtype: torch.dtype, blocks: Collection[Block]) -> None:
        super().__init__(ops, dtype)
        self._blocks = blocks

    def read(self, weights: Weights, shard: Shard) -> Weight:
        values = shard.take(weights, "weight", (*FLOAT_TYPES, FP8))
        return with_fp8_scales(weights, shard, values, self._blocks, self.dtype) if values.dtype == FP8 else values


def with_fp8_scales(
    weights: Weights, shard: Shard, values: Tensor, blocks: Collection[Block], dtype: torch.dtype
) -> Quantized:
    """The scales' shape tells whether each covers the matrix, a row, or one of `blocks`."""
    name = next((name for suffix in _SCALE_NAMES if (name := f"{shard.name}.{suffix}") in weights), None)
    if name is None:
        weight = f"{shard.name}.weight"
        raise StartupError(f"{weight} is stored in FP8, but the checkpoint has no {weight}_scale or _scale_inv")
    stored = weights.take(name, None, dtypes=(*_SCALE_TYPES, torch.uint8) if MX_BLOCK in blocks else _SCALE_TYPES)
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    if stored.ndim == 4:  # as ModelOpt writes blocks
        stored = stored.squeeze((1, 3))
    height, width = _block_of(name, list(stored.shape), blocks, *shard.shape)
    grid = stored.float().view(math.ceil(shard.shape[0] / height), -1)
    drop_blank_zero_point(weights, shard)

    # Groups start at the shard's first column, and none may straddle two blocks.
    columns = shard.columns
    in_one_block = columns.start // width == (columns.stop - 1) // width
    group = len(columns) if in_one_block else math.gcd(columns.start, width)
    block_rows = torch.arange(shard.rows.start, shard.rows.stop) // height
    block_columns = torch.arange(columns.start, columns.stop, group) // width
    return Quantized(values, grid[block_rows][:, block_columns], group, dtype)


def drop_blank_zero_point(weights: Weights, shard: Shard) -> None:
    """Some writers store zero points beside floats too."""
    name = f"{shard.name}.weight_zero_point"
    if name in weights and weights.take(name, None, dtypes=(*FLOAT_TYPES, FP8, torch.int8)).float().any():
        raise StartupError(f"{name} is not 0, and floats with a zero point are not supported")


def scale_group_of(blocks: Collection[Block]) -> int:
    """For `QuantConfig.scale_group`."""
    return min((width for _, width in blocks if width % GROUP_MULTIPLE == 0), default=0)


def checked_block(block: Any) -> Block:
    match block:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise StartupError(f"config.json needs two positive whole numbers for the size of FP8 blocks, not {block!r}")


def _block_of(name: str, found: list[int], blocks: Collection[Block], outputs: int, inputs: int) -> Block:
    """How much of a matrix each number covers in the scale `name`, which has the shape `found`."""
    grids = {
        (min(height, outputs), min(width, inputs)): [math.ceil(outputs / height), math.ceil(inputs / width)]
        for height, width in blocks
    }
    fitting = [block for block, grid in grids.items() if grid == found]
    if len(fitting) > 1:
        raise StartupError(f"{name} has the shape {found}, which fits more than one of config.json's schemes")
    if fitting:
        return fitting[0]
    if found in ([], [1], [1, 1]):
        return outputs, inputs
    if found in ([outputs], [outputs, 1]):
        return 1, inputs
    expected = " or ".join(map(str, grids.values())) or [outputs, 1]
    raise StartupError(f"{name} has the shape {found}, but config.json implies {expected} or a single number")
