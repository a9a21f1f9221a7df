"""A rank's place in its replica, and its groups."""

from dataclasses import dataclass

import torch

from .group import Group
from .heartbeat import Heartbeat
from .layout import ParallelConfig
from .wakeup import Wakeup


@dataclass(frozen=True)
class Mesh:
    layout: ParallelConfig
    device: torch.device
    world: Group
    tp: Group
    dp: Group  # the ranks that have this one's TP rank
    wakeup: Wakeup
    heartbeat: Heartbeat
    ranks_on_node: int = 1  # which share its cores and memory


def lone_mesh(device: torch.device, heartbeat: Heartbeat | None = None) -> Mesh:
    heartbeat = heartbeat or Heartbeat()
    return Mesh(
        ParallelConfig(),
        device,
        Group("world", heartbeat),
        Group("TP", heartbeat),
        Group("DP", heartbeat),
        Wakeup(),
        heartbeat,
    )
