"""Tells a stalled group from a slow one, by what its ranks say when asked from outside their loops."""

import sys
from dataclasses import dataclass

from ...parallel.heartbeat import Heartbeat

_SLOW_WORK = ("numba.core.", "triton.compiler.", "huggingface_hub.")
_STACK_FRAMES = 12


@dataclass(frozen=True)
class RankHealth:
    beats: int
    last_collective: str
    resting: bool
    preparing: bool  # compiling a kernel or fetching the model
    stack: tuple[str, ...]  # innermost last


def read_health(heartbeat: Heartbeat, thread: int | None) -> RankHealth:
    frames = []
    frame = sys._current_frames().get(thread or 0)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    preparing = any(frame.f_globals.get("__name__", "").startswith(_SLOW_WORK) for frame in frames)
    innermost = frames[:_STACK_FRAMES]
    stack = [f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}" for frame in innermost]
    return RankHealth(
        beats=heartbeat.beats,
        last_collective=heartbeat.last_collective,
        resting=heartbeat.is_resting,
        preparing=preparing,
        stack=tuple(reversed(stack)),
    )


class Watchdog:
    """Ranks wait for each other, so the group is sound while any of them moves, or while all of them rest."""

    def __init__(self, num_ranks: int, now: float) -> None:
        self._health: list[RankHealth | None] = [None] * num_ranks
        self._answered_at = [now] * num_ranks
        self._progressed_at = now

    def record(self, rank: int, health: RankHealth, now: float) -> None:
        before = self._health[rank]
        self._health[rank] = health
        self._answered_at[rank] = now
        all_rest = all(latest and latest.resting for latest in self._health)
        if before is None or health.beats != before.beats or health.preparing or all_rest:
            self._progressed_at = now

    def stall(self, now: float, patience: float) -> str | None:
        """Why the group counts as stalled, if it does."""
        silent = [str(rank) for rank, answered_at in enumerate(self._answered_at) if now - answered_at > patience]
        if silent:
            return f"rank {', '.join(silent)} has not answered for {patience:g} s"
        if now - self._progressed_at > patience:
            return f"no rank has made progress for {patience:g} s"
        return None

    def describe(self, rank: int, now: float) -> str:
        health = self._health[rank]
        if health is None:
            return "never answered"
        age = now - self._answered_at[rank]
        return "\n    ".join([f"{age:.1f} s ago: last collective {health.last_collective}, at", *health.stack])
