"""Programmatic dependent launch: from Hopper on, a kernel is set up while the one before it still runs.

A kernel that is launched with `chained` must call `await_previous` before anything else.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def chained(device: torch.device) -> dict[str, bool]:
    """Keywords for the launch."""
    can_chain = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"CHAINED": can_chain, "launch_pdl": can_chain}


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()
