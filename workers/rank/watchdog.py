"""Tells a stalled group from a slow one, by what its ranks say when asked from outside their loops."""

import sys
from dataclasses import dataclass

from ...parallel.heartbeat import Pulse

_SLOW_WORK = ("numba.core.", "triton.compiler.", "huggingface_hub.")
_STACK_FRAMES = 12


@dataclass(frozen=True)
class Vitals:
    beats: int
    last_collective: str
    resting: bool
    preparing: bool  # compiling a kernel or fetching the model
    stack: tuple[str, ...]  # innermost last


def read_vitals(pulse: Pulse, thread: int | None) -> Vitals:
    frames, frame = [], sys._current_frames().get(thread or 0)
    while frame:
        frames.append(frame)
        frame = frame.f_back
    preparing = any(frame.f_globals.get("__name__", "").startswith(_SLOW_WORK) for frame in frames)
    stack = [f"{one.f_code.co_filename}:{one.f_lineno} in {one.f_code.co_name}" for one in frames[:_STACK_FRAMES]]
    return Vitals(pulse.beats, pulse.last_collective, pulse.is_resting, preparing, tuple(reversed(stack)))


class Watchdog:
    """Ranks wait for each other, so the group is sound while any of them moves, or while all of them rest."""

    def __init__(self, ranks: int, now: float) -> None:
        self._vitals: list[Vitals | None] = [None] * ranks
        self._heard_at = [now] * ranks
        self._moved_at = now

    def hear(self, rank: int, vitals: Vitals, now: float) -> None:
        before, self._vitals[rank], self._heard_at[rank] = self._vitals[rank], vitals, now
        all_rest = all(one and one.resting for one in self._vitals)
        if before is None or vitals.beats != before.beats or vitals.preparing or all_rest:
            self._moved_at = now

    def stall(self, now: float, patience: float) -> str | None:
        if silent := [str(rank) for rank, heard_at in enumerate(self._heard_at) if now - heard_at > patience]:
            return f"rank {', '.join(silent)} has not answered for {patience:g} s"
        return f"no rank has made progress for {patience:g} s" if now - self._moved_at > patience else None

    def describe(self, rank: int, now: float) -> str:
        if (vitals := self._vitals[rank]) is None:
            return "never answered"
        age = now - self._heard_at[rank]
        return "\n    ".join([f"{age:.1f} s ago: last collective {vitals.last_collective}, at", *vitals.stack])
