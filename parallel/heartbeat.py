"""A rank's signs of life, which another thread reads."""

from collections.abc import Iterator
from contextlib import contextmanager


class RankLost(RuntimeError):
    """Another rank of the group has gone, so this one cannot go on."""


class Heartbeat:
    """Every layer has a collective, even in a group of one, so a step beats many times however long it is."""

    def __init__(self) -> None:
        self.beats = 0
        self.last_collective = "none"
        self.is_resting = False

    def beat(self, collective: str | None = None) -> None:
        self.beats += 1
        self.last_collective = collective or self.last_collective

    @contextmanager
    def resting(self) -> Iterator[None]:
        """Around a wait for work, which may rightly last for ever."""
        self.is_resting = True
        try:
            yield
        finally:
            self.is_resting = False
