"""Reserves a device for each rank of a replica, or says what the cluster lacks."""

import asyncio
import logging
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from ....workers.core.config import EngineConfig
from ....workers.core.errors import StartupError

logger = logging.getLogger(__name__)

_ASK_AFTER_S = 2  # free devices are given at once
_NOTICE_AFTER_S = 10


def cluster_gpus() -> int:
    if sys.platform == "darwin" or not ray.is_initialized():  # Ray counts Apple's GPU, which has no CUDA
        return 0
    return int(ray.cluster_resources().get("GPU", 0))


@dataclass(frozen=True)
class ResourceRequest:
    ranks: int
    cpus: int  # for each rank
    gpus: int

    @classmethod
    def of(cls, config: EngineConfig) -> "ResourceRequest":
        gpus = int(config.device == "cuda" or (config.device == "auto" and cluster_gpus() > 0))
        return cls(config.layout.ranks, 1 if gpus else config.cpu_threads or 1, gpus)

    def pin_device(self, config: EngineConfig) -> EngineConfig:
        """A rank that was given a GPU must not fall back to the CPU, and Ray hides no GPU from one that has none."""
        return replace(config, device="cuda" if self.gpus else "cpu")

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.cpus} | ({"GPU": self.gpus} if self.gpus else {})

    def fits_instead_of(self, other: "ResourceRequest") -> bool:
        """By the cluster's totals, whatever nodes they are on."""
        free = ray.available_resources()
        freed = {name: each * other.ranks for name, each in other.bundle.items()}
        return all(each * self.ranks <= free.get(name, 0) + freed.get(name, 0) for name, each in self.bundle.items())

    def shortfall(self) -> str:
        total = ray.cluster_resources()
        free = ray.available_resources()
        for name, each in reversed(self.bundle.items()):
            if free.get(name, 0) < (needed := each * self.ranks):
                has = f"the cluster has {total.get(name, 0):g}, with {free.get(name, 0):g} free"
                return f"a replica of {self.ranks} rank(s) needs {needed:g} {name}(s), and {has}"
        each_rank = " and ".join(f"{count:g} {name}(s)" for name, count in self.bundle.items())
        return f"each of a replica's {self.ranks} rank(s) needs {each_rank} on one node, and too few nodes have that"


async def reserve(
    resources: ResourceRequest, timeout: float | None, on_wait: Callable[[], Awaitable[None]] | None = None
) -> PlacementGroup:
    """It waits, since an autoscaler adds nodes for a group that is pending. The group goes with its creator.

    `on_wait` is called once, if the devices are not free.
    """
    group = placement_group([resources.bundle] * resources.ranks, "PACK")
    start = time.monotonic()
    has_warned = False
    try:
        while not await asyncio.to_thread(group.wait, 1):
            waited = time.monotonic() - start
            if on_wait and waited >= _ASK_AFTER_S:
                await on_wait()
                on_wait = None
            if timeout is None:
                continue
            if waited >= timeout:
                raise StartupError(f"{resources.shortfall()}; gave up after the placement_timeout of {timeout:g} s")
            if waited >= _NOTICE_AFTER_S and not has_warned:
                logger.warning("%s; waiting up to %g s for more nodes", resources.shortfall(), timeout)
                has_warned = True
    except BaseException:
        remove_placement_group(group)
        raise
    return group
