"""Marks in a device's queue of work. A CPU has none: its work is done by the time it is marked."""

import time
from itertools import pairwise

import torch


class Timeline:
    def __init__(self, device: torch.device) -> None:
        self._queued = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._times: list[float] = []
        self.mark()

    def mark(self) -> None:
        if self._queued:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._times.append(time.perf_counter())

    def wait(self) -> list[float]:
        """Wait until the device reaches the last mark, and return the seconds from each mark to the next."""
        if not self._queued:
            return [end - start for start, end in pairwise(self._times)]
        self._events[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in pairwise(self._events)]
