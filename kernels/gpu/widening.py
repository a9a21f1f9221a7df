"""Reads 8-bit numbers, of weights or of the KV cache, on GPUs that have a type for float8 and on those that do not."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .tuning import Tuning


def readable(values: Tensor, tuning: Tuning) -> Tensor:
    """Before Ada, Triton has no type for float8_e4m3fn. `widen` takes unsigned bytes to be its bits."""
    return values.view(torch.uint8) if values.dtype == torch.float8_e4m3fn and not tuning.converts_float8 else values


@triton.jit
def widen(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Exact for 8-bit values, which every wider type holds. Decoded from bits, float8's NaN comes out as 480."""
    if values.dtype == tl.uint8:
        # Line the fields up with float16's, and clear the copy of the sign. The exponents' biases differ by 8.
        bits = (values.to(tl.int8, bitcast=True).to(tl.int16) << 7) & -0x4080
        return (bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0).to(DTYPE)
    else:  # noqa: RET505 (Triton compiles whatever follows a return)
        return values.to(DTYPE)
