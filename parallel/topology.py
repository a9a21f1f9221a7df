"""The device, cores and memory that this process may use."""

import os
from pathlib import Path

import psutil
import torch


def local_device(allow_gpu: bool) -> torch.device:
    if allow_gpu and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and a container's quota. The kernels gain nothing from hyperthreads."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup_numbers("cpu.max"):
        limits.append(max(1, round(quota[0] / quota[1])))
    return min(limits)


def available_host_memory() -> int:
    limits = [psutil.virtual_memory().available]
    if quota := _cgroup_numbers("memory.max"):
        limits.append(quota[0] - psutil.Process().memory_info().rss)
    return min(limits)


def _cgroup_numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):  # no cgroup, or "max"
        return []
