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
    stack = [f"{one.f_code.co_filename}:{one.f_lineno} in {one.f_code.co_name}" for one in frames[:_STACK_FRAMES]]
    return RankHealth(
        heartbeat.beats, heartbeat.last_collective, heartbeat.is_resting, preparing, tuple(reversed(stack))
    )


class Watchdog:
    """Ranks wait for each other, so the group is sound while any of them moves, or while all of them rest."""

    def __init__(self, ranks: int, now: float) -> None:
        self._health: list[RankHealth | None] = [None] * ranks
        self._heard_at = [now] * ranks
        self._moved_at = now

    def hear(self, rank: int, health: RankHealth, now: float) -> None:
        before = self._health[rank]
        self._health[rank] = health
        self._heard_at[rank] = now
        all_rest = all(one and one.resting for one in self._health)
        if before is None or health.beats != before.beats or health.preparing or all_rest:
            self._moved_at = now

    def stall(self, now: float, patience: float) -> str | None:
        if silent := [str(rank) for rank, heard_at in enumerate(self._heard_at) if now - heard_at > patience]:
            return f"rank {', '.join(silent)} has not answered for {patience:g} s"
        return f"no rank has made progress for {patience:g} s" if now - self._moved_at > patience else None

    def describe(self, rank: int, now: float) -> str:
        if (health := self._health[rank]) is None:
            return "never answered"
        age = now - self._heard_at[rank]
        return "\n    ".join([f"{age:.1f} s ago: last collective {health.last_collective}, at", *health.stack])
