"""Published FP8 checkpoints, with a scale for each matrix, row or block.

Their lists of modules left in 16 bits are not read: each tensor's type says that.
"""

import math
from typing import Any

import torch

from ....kernels.interface import Ops, Quantized, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.weights import FLOAT_TYPES, Weights
from ...core.errors import StartupError
from .base import LinearMethod, QuantConfig, Shard

Block = tuple[int, int]
"""The outputs and inputs that share a scale."""

_FP8 = torch.float8_e4m3fn
_SCALE_TYPES = (*FLOAT_TYPES, torch.float8_e8m0fnu)
_SCALE_NAMES = ("weight_scale", "weight_scale_inv")  # both multiply, whatever the second suggests
_GROUP_MULTIPLE = 16  # as `Quantized` demands


class Fp8Config(QuantConfig):
    kept_as = "fp8"
    # Activations and KV are not quantized, and symmetric weights have their zero at 0.
    unused_suffixes = (
        *(".input_scale", ".input_scale_ub", ".activation_scale", ".output_scale"),
        *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
        *(".weight_zero_point", ".input_zero_point"),
    )

    def __init__(self, settings: HFConfig) -> None:
        self._block = self.read_block(settings)
        if self._block and self._block[1] % _GROUP_MULTIPLE == 0:
            self.scale_group = self._block[1]

    def read_block(self, settings: HFConfig) -> Block | None:
        """None if a scale covers a whole row or matrix."""
        block = settings.get("weight_block_size")
        return None if block is None else checked_block(block)

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return Fp8LinearMethod(ops, dtype, self._block)

    def warning(self, ops: Ops, dtype: torch.dtype) -> str | None:
        if ops.reads_fp8:
            return None
        name = str(dtype).removeprefix("torch.")
        return (
            f"a CPU does not run FP8, so the checkpoint's weights are widened to {name}; quantization int8 keeps 8 bits"
        )


class Fp8LinearMethod(LinearMethod):
    def __init__(self, ops: Ops, dtype: torch.dtype, block: Block | None) -> None:
        super().__init__(ops, dtype)
        self._block = block

    def read(self, weights: Weights, shard: Shard) -> Weight:
        name = f"{shard.name}.weight"
        values = weights.take(name, shard.shape, shard.part, shard.dim, dtypes=(*FLOAT_TYPES, _FP8))
        if values.dtype != _FP8:
            return values
        stored_names = [f"{shard.name}.{scale}" for scale in _SCALE_NAMES if f"{shard.name}.{scale}" in weights]
        if not stored_names:
            raise StartupError(f"{name} is stored in FP8, but the checkpoint has no {name}_scale or _scale_inv")
        stored = weights.take(stored_names[0], None, dtypes=_SCALE_TYPES).float()
        height, width = self._block_of(stored_names[0], list(stored.shape), *shard.shape)
        grid = stored.view(math.ceil(shard.shape[0] / height), -1)

        # Groups start at the shard's first column, and none may straddle two blocks.
        columns = shard.columns
        in_one_block = columns.start // width == (columns.stop - 1) // width
        group = len(columns) if in_one_block else math.gcd(columns.start, width)
        block_rows = torch.arange(shard.rows.start, shard.rows.stop) // height
        block_columns = torch.arange(columns.start, columns.stop, group) // width
        return Quantized(values, grid[block_rows][:, block_columns], group, self.dtype)

    def convert(self, weight: Weight) -> Weight:
        if self.ops.reads_fp8 and fits_fp8_kernels(weight):
            return weight
        return super().convert(weight)

    def _block_of(self, name: str, found: list[int], outputs: int, inputs: int) -> Block:
        """How much of a matrix each number covers in the scale `name`, which has the shape `found`."""
        expected = [outputs, 1]
        if self._block:
            expected = [math.ceil(outputs / self._block[0]), math.ceil(inputs / self._block[1])]
            if found == expected:
                return self._block
        if found in ([], [1], [1, 1]):
            return outputs, inputs
        if found in ([outputs], [outputs, 1]):
            return 1, inputs
        raise StartupError(f"{name} has the shape {found}, but config.json implies {expected} or a single number")


def fits_fp8_kernels(weight: Weight) -> bool:
    """A rank's shard may start anywhere in a block, which can leave groups of any size."""
    if not isinstance(weight, Quantized) or weight.values.dtype != _FP8:
        return False
    return weight.group % _GROUP_MULTIPLE == 0 or weight.group == weight.shape[1]


def checked_block(block: Any) -> Block:
    match block:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0:
            return outputs, inputs
    raise StartupError(f"config.json needs two positive whole numbers for the size of FP8 blocks, not {block!r}")
