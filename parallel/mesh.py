"""A rank's place in its replica, and its groups."""

from dataclasses import dataclass

import torch

from .group import Group
from .heartbeat import Pulse
from .layout import Layout
from .wakeup import Doorbell


@dataclass(frozen=True)
class Mesh:
    layout: Layout
    device: torch.device
    world: Group
    tp: Group
    dp: Group  # the ranks that have this one's TP rank
    doorbell: Doorbell
    pulse: Pulse
    ranks_on_node: int = 1  # which share its cores and memory


def lone_mesh(device: torch.device, pulse: Pulse | None = None) -> Mesh:
    pulse = pulse or Pulse()
    return Mesh(Layout(), device, Group("world", pulse), Group("TP", pulse), Group("DP", pulse), Doorbell(), pulse)
