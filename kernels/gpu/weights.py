"""Reading weights, quantized or not: what the host passes for one, and the functions for kernels to call."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import BlockScales, Scales
from .block_tiles import unpack_tile
from .widening import widen


def scale_data(scales: Scales | BlockScales | None) -> Tensor | None:
    """Those of an 8-bit weight. A block-quantized one is packed together with its scales."""
    return scales.data if isinstance(scales, Scales) else None


def scale_group(scales: Scales | BlockScales | None, inputs: int) -> int:
    """The inputs that share a scale of an 8-bit weight, or 0 if a whole row does, or there is none."""
    return scales.group if isinstance(scales, Scales) and scales.group < inputs else 0


def depth_within(group: int, depth: int) -> int:
    """The deepest tile, up to `depth`, that never spans two groups."""
    return min(depth, group & -group) if group else depth


@triton.jit
def add_tile_product(
    total: tl.tensor,
    matrix: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    depth: tl.tensor,
    columns: tl.tensor,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """total + matrix[outputs, depth:] @ `columns`, which is [depth tile, rows]. RAGGED tiles may pass INPUTS.

    The weights are the left operand. Hopper takes that one from registers, where they are widened, and then uses
    the same kind of instruction for any number of rows.
    """
    if PACKING is not None:
        values = unpack_tile(matrix, outputs, depth, PACKING, columns.dtype)
    else:
        depths = depth + tl.arange(0, columns.shape[0])[None, :]
        pointers = matrix + outputs[:, None] * INPUTS + depths
        values = widen(tl.load(pointers, depths < INPUTS, other=0.0) if RAGGED else tl.load(pointers), columns.dtype)
    if GROUP > 0:
        GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
        scale = tl.load(scales + outputs * GROUPS + tl.minimum(depth // GROUP, GROUPS - 1))
        total = tl.fma(tl.dot(values, columns, input_precision="ieee"), scale[:, None], total)
    else:
        total = tl.dot(values, columns, total, input_precision="ieee")
    return total


@triton.jit
def scale_outputs(total: tl.tensor, scales: tl.tensor, outputs: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """A scale that a whole row of the weight shares is applied once, to the finished sum."""
    if scales is not None:  # noqa: SIM102 (each is decided while compiling)
        if GROUP == 0:
            total *= tl.load(scales + outputs)
    return total
