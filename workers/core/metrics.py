"""What an engine has done since it started. It is kept on the rank, so that every ingress reports the same."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from .draft_tree import MAX_NODES, DraftSource
from .outputs import RequestMetrics, StepTimes

BOUNDS = tuple(round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6))
"""Of a histogram of seconds."""

TOKEN_BOUNDS = tuple(step * 10**power for power in range(7) for step in (1, 2, 5))


@dataclass(slots=True)
class Histogram:
    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    sum: float = 0.0
    bounds: ClassVar[tuple[float, ...]] = BOUNDS

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


@dataclass(slots=True)
class TokenHistogram(Histogram):
    counts: list[int] = field(default_factory=lambda: [0] * (len(TOKEN_BOUNDS) + 1))
    bounds: ClassVar[tuple[float, ...]] = TOKEN_BOUNDS


@dataclass(slots=True)
class EngineMetrics:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    trees: int = 0
    drafted: list[int] = field(default_factory=lambda: [0] * len(DraftSource))
    accepted: list[list[int]] = field(default_factory=lambda: [[0] * MAX_NODES for _ in DraftSource])  # then by depth
    draft_budget: int = 0  # rows of drafts in the last step
    endings: dict[str, int] = field(default_factory=dict)
    handoffs: dict[str, int] = field(default_factory=dict)  # by outcome
    phase_seconds: dict[str, float] = field(default_factory=dict)
    queue_time: Histogram = field(default_factory=Histogram)
    time_to_first_token: Histogram = field(default_factory=Histogram)
    inter_token_latency: Histogram = field(default_factory=Histogram)
    time_per_output_token: Histogram = field(default_factory=Histogram)
    whole_time: Histogram = field(default_factory=Histogram)
    prefill_time: Histogram = field(default_factory=Histogram)
    decode_time: Histogram = field(default_factory=Histogram)
    prompt_lengths: TokenHistogram = field(default_factory=TokenHistogram)
    reply_lengths: TokenHistogram = field(default_factory=TokenHistogram)

    def count_start(self, prompt_tokens: int, cached_tokens: int, seconds: float) -> None:
        self.prompt_tokens += prompt_tokens
        self.cached_tokens += cached_tokens
        self.prompt_lengths.add(prompt_tokens)
        self.time_to_first_token.add(seconds)

    def count_drafts(self, sources: list[DraftSource], committed_nodes: Sequence[int]) -> None:
        self.trees += 1
        for source in sources:
            self.drafted[source] += 1
        for depth, node in enumerate(committed_nodes):
            self.accepted[sources[node]][depth] += 1

    def count_end(self, reason: str, metrics: RequestMetrics, tokens: int) -> None:
        self.endings[reason] = self.endings.get(reason, 0) + 1
        if reason in ("stop", "length"):
            self.queue_time.add(metrics.queue_ms / 1000)
            self.whole_time.add((metrics.ttft_ms + metrics.decode_ms) / 1000)
            self.prefill_time.add(metrics.prefill_ms / 1000)
            self.decode_time.add(metrics.decode_ms / 1000)
            self.reply_lengths.add(tokens)
            if tokens > 1:
                self.time_per_output_token.add(metrics.decode_ms / 1000 / (tokens - 1))

    def count_step(self, times: StepTimes, draft_rows: int) -> None:
        self.draft_budget = draft_rows
        for phase in times.__slots__:
            self.phase_seconds[phase] = self.phase_seconds.get(phase, 0.0) + getattr(times, phase) / 1000

    def count_handoff(self, outcome: str) -> None:
        self.handoffs[outcome] = self.handoffs.get(outcome, 0) + 1
