"""Times the phases of a run."""

import time


class Stopwatch:
    def __init__(self) -> None:
        self._started = self._lapped = self._rang = time.monotonic()

    @property
    def total(self) -> float:
        """Seconds up to the last lap."""
        return self._lapped - self._started

    def lap(self) -> float:
        """Seconds since the last one."""
        before = self._lapped
        self._lapped = time.monotonic()
        return self._lapped - before

    def every(self, seconds: float) -> bool:
        """True once in so many seconds of laps."""
        if is_due := self._lapped - self._rang >= seconds:
            self._rang = self._lapped
        return is_due
