"""What a step costs on this machine, measured at start-up and kept current."""

import bisect
from collections.abc import Iterable
from typing import NamedTuple

from ...batch.buckets import bucket

_DRIFT_RATE = 0.25  # how fast the whole curve follows a machine that speeds up or slows down
_SHAPE_RATE = 0.04  # how fast one row count's cost moves against the others
_LARGEST_SURPRISE = 1.3  # a step that took longer than this was disturbed, and says little


class StepCosts:
    """seconds = a piecewise linear curve over the rows + a price for each key that each row attends to.

    Where steps are `padded`, the curve is a stair: a step costs what its bucket does.
    """

    def __init__(
        self, seconds_by_rows: dict[int, float], seconds_per_key: float, window: int = 0, padded: bool = False
    ) -> None:
        self._rows = sorted(seconds_by_rows)
        self.is_padded = padded
        self._seconds = [seconds_by_rows[rows] for rows in self._rows]
        self._per_key = seconds_per_key
        self._window = window
        self.drift = 1.0
        self._keep_rising()

    def keys_seen(self, length: int) -> int:
        return min(length, self._window or length)

    def keys_in(self, lengths: Iterable[int]) -> int:
        return sum(map(self.keys_seen, lengths) if self._window else lengths)

    def seconds(self, rows: int, keys: float) -> float:
        left, share = self._locate(rows)
        curve = self._seconds[left] + share * (self._seconds[left + 1] - self._seconds[left])
        return self.drift * (curve + self._per_key * keys)

    def observe(self, rows: int, keys: float, seconds: float) -> None:
        surprise = min(max(seconds / self.seconds(rows, keys), 1 / _LARGEST_SURPRISE), _LARGEST_SURPRISE)
        self.drift *= surprise**_DRIFT_RATE
        left, share = self._locate(rows)
        share = min(share, 1.0)
        self._seconds[left] *= surprise ** (_SHAPE_RATE * (1 - share))
        self._seconds[left + 1] *= surprise ** (_SHAPE_RATE * share)
        self._keep_rising()

    def _locate(self, rows: int) -> tuple[int, float]:
        rows = bucket(rows) if self.is_padded else rows
        left = min(max(bisect.bisect_right(self._rows, rows) - 1, 0), len(self._rows) - 2)
        return left, (rows - self._rows[left]) / (self._rows[left + 1] - self._rows[left])

    def _keep_rising(self) -> None:
        # Noise only ever adds time, so where fewer rows seem to cost more, the larger count has it right.
        for index in reversed(range(len(self._rows) - 1)):
            self._seconds[index] = min(self._seconds[index], self._seconds[index + 1])


class DrafterCosts:
    """What the model drafter's passes cost. They follow the target's drift, so they stay right while it rests."""

    def __init__(self, passes: StepCosts, seconds_per_token: float, target: StepCosts) -> None:
        """A row of `passes` has logits and choices. A token that is only caught up on has not."""
        self._passes = passes
        self._per_token = seconds_per_token
        self._target = target
        self.is_padded = target.is_padded

    def seconds(self, passes: tuple[int, ...], length: float) -> float:
        return self._target.drift * sum(self._passes.seconds(rows, rows * length) for rows in passes)

    def catch_up_seconds(self, tokens: float, length: int) -> float:
        attention = self._passes.seconds(1, tokens * (length - tokens / 2)) - self._passes.seconds(1, 0)
        return self._target.drift * (tokens * self._per_token + attention)

    def observe(self, passes: tuple[int, ...], length: float, seconds: float) -> None:
        rows = round(sum(passes) / len(passes))
        surprise = seconds / self.seconds(passes, length)
        self._passes.observe(rows, rows * length, surprise * self._passes.seconds(rows, rows * length))


class Costs(NamedTuple):
    target: StepCosts
    drafter: DrafterCosts | None


def unmeasured() -> Costs:
    """For an engine that drafts whatever it costs, and so need not time anything at start-up."""
    curve = {1: 1.0, 2: 2.0}
    target = StepCosts(curve, 0.0)
    return Costs(target, DrafterCosts(StepCosts(curve, 0.0), 0.0, target))
