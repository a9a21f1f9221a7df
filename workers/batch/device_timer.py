"""Marks in a device's queue of work. A CPU has none: its work is done by the time it is marked."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch


class DeviceTimer:
    def __init__(self, device: torch.device) -> None:
        self._queued = device.type == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self.mark("")

    def mark(self, phase: str) -> None:
        """The work since the last mark belongs to `phase`."""
        if self._queued:
            self._marks.append((phase, torch.cuda.Event(enable_timing=True)))
            self._marks[-1][1].record()
        else:
            self._marks.append((phase, time.perf_counter()))

    @property
    def last_phase(self) -> str:
        return self._marks[-1][0]

    def wait(self) -> defaultdict[str, float]:
        """Wait until the device reaches the last mark, and return the seconds in each phase."""
        if self._queued:
            self._marks[-1][1].synchronize()
        seconds: defaultdict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(self._marks):
            seconds[phase] += start.elapsed_time(end) / 1000 if self._queued else end - start
        return seconds
