"""Makes a shard's `BlockQuantized` from its codes, and from factors that cover the layer's whole rows."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ....kernels.block_quantized import GROUP_MULTIPLE, BlockQuantized, Factor
from ....kernels.interface import Weight


def block_weight(
    codes: Tensor,
    columns: range,
    *,
    bits: int,
    scales: Sequence[Factor],
    dtype: torch.dtype,
    levels: tuple[int, ...] | None = None,
    zeros: Factor | int = 0,
) -> Weight:
    """`codes` are those of `columns`. If no group can start where these do, the weight is float32."""
    lead = columns.start % GROUP_MULTIPLE
    start = columns.start - lead
    weight = BlockQuantized(
        codes=functional.pad(codes, (lead, 0)) if lead else codes.contiguous(),
        bits=bits,
        scales=tuple(factor.columns(start, columns.stop) for factor in scales),
        dtype=dtype,
        levels=levels,
        zero=0 if isinstance(zeros, Factor) else zeros,
        zeros=zeros.columns(start, columns.stop) if isinstance(zeros, Factor) else None,
    )
    return weight.columns(lead, lead + len(columns)) if lead else weight
