"""The device, cores and memory that this process may use."""

import os
import resource
import sys
from pathlib import Path

import torch


def local_device(allow_gpu: bool) -> torch.device:
    if allow_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota. The kernels gain nothing from hyperthreads."""
    import psutil  # only a CPU rank needs it, and a bare GPU image may lack it

    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(max(1, round(quota[0] / quota[1])))
    return min(limits)


def spare_host_memory() -> int:
    """Bytes that could be taken even when this process is back at its peak."""
    import psutil

    resident = psutil.Process().memory_info().rss
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    available = min([psutil.virtual_memory().available, *(quota - resident for quota in _cgroup_numbers("memory.max"))])
    return available - min(max(0, peak - resident), available // 2)  # the peak may be from something long past


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []
