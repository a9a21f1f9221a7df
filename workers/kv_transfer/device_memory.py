"""Lets a rank read another's GPU memory, where both are on one machine."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor


@dataclass(frozen=True)
class OnDevice:
    """Pickled, it is only a handle. The memory is the sender's, so the receiver copies it before it answers."""

    tensor: Tensor

    def __reduce__(self) -> Any:
        return _opened, reduce_tensor(self.tensor)


def memory_domain(device: torch.device) -> str:
    """Ranks with the same one, unless it is empty, can open each other's handles and number their GPUs alike."""
    if device.type != "cuda":
        return ""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("ipc", "pid")]
        return repr((boot, namespaces, Path("/dev/shm").stat().st_dev, os.environ.get("CUDA_VISIBLE_DEVICES")))
    except OSError:
        return ""


def _opened(rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]) -> OnDevice:
    return OnDevice(rebuild(*arguments))
