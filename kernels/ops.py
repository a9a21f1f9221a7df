"""Picks the kernel back end for a device."""

import logging
from importlib.util import find_spec

import torch

from .interface import Ops
from .reference import ReferenceOps

logger = logging.getLogger(__name__)


def missing_compiler(device: torch.device) -> str | None:
    """The package that this device's kernels need, if it is not installed."""
    compiler = "triton" if device.type == "cuda" else "numba"
    return None if find_spec(compiler) else compiler


def ops_for(device: torch.device, cpu_threads: int, deterministic: bool = True) -> Ops:
    """`deterministic` asks for a row's bits not to depend on its batch. The CPU kernels always give that."""
    if compiler := missing_compiler(device):
        logger.warning("%s is not installed: using the plain torch kernels, which are slow and not bit-exact", compiler)
        return ReferenceOps(device)
    if device.type == "cuda":
        from .gpu.backend import TritonOps

        return TritonOps(device, deterministic)
    from .cpu.backend import NumbaOps

    return NumbaOps(cpu_threads)
