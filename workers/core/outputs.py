"""What the engine reports: about each request after a step, and about itself."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Literal

FinishReason = Literal["stop", "length", "timeout", "error"]
STATE_UNIT = 2.0**-24


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """Under the model's own distribution, before temperature and filters."""

    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class PromptScores:
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # from the second token on
    hidden_state: list[float] | None = None  # after the last norm, at the last token
    logits: list[float] | None = None  # for the reply's first token
    state_sum: list[int] = field(default_factory=list)  # in steps of STATE_UNIT, so that no order of adding rounds it

    def merge(self, later: "PromptScores") -> None:
        self.state_sum = list(map(sum, zip_longest(self.state_sum, later.state_sum, fillvalue=0)))
        self.logprobs += later.logprobs
        self.hidden_state = later.hidden_state
        self.logits = later.logits


@dataclass(slots=True)
class RequestMetrics:
    queue_ms: float = 0.0
    ttft_ms: float = 0.0
    prefill_ms: float = 0.0
    decode_ms: float = 0.0
    steps: int = 0  # those that produced a token
    draft_tokens: int = 0
    accepted_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0
    preemptions: int = 0
    disaggregated: bool = False  # a prefill replica computed its prompt


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    metrics: RequestMetrics
    stop: str | int | None = None  # the string or the token that ended the reply
    message: str = ""
    cumulative_logprob: float | None = None  # of a beam, which is known even if no logprobs were asked for

    @staticmethod
    def of_timeout(seconds: float, metrics: RequestMetrics) -> "Finish":
        return Finish("timeout", metrics, message=f"the request passed its timeout of {seconds:g} s")


@dataclass(slots=True)
class RequestUpdate:
    id: str
    tokens: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    cached_tokens: int = 0
    finish: Finish | None = None
    scores: PromptScores | None = None  # with the first token
    sources: list[str] = field(default_factory=list)  # of each token, if the request asks

    def merge(self, later: "RequestUpdate") -> None:
        self.tokens += later.tokens
        self.logprobs += later.logprobs
        self.sources += later.sources
        self.cached_tokens = later.cached_tokens
        self.finish = later.finish
        self.scores = self.scores or later.scores

    def merge_into(self, by_id: dict[str, "RequestUpdate"]) -> None:
        if by_id.setdefault(self.id, self) is not self:
            by_id[self.id].merge(self)


@dataclass(frozen=True, slots=True)
class StepTimes:
    """Milliseconds in each phase of a step."""

    propose: float = 0.0
    score: float = 0.0
    sample: float = 0.0
    update: float = 0.0
    sync: float = 0.0  # sharing the plan and the flags, and waiting for the slowest DP rank

    @property
    def total(self) -> float:
        return self.propose + self.score + self.sample + self.update + self.sync


@dataclass(frozen=True, slots=True)
class EngineStats:
    running: int
    waiting: int
    backlog_tokens: int  # of prompts that it has yet to compute
    kv_blocks_total: int
    kv_blocks_used: int
    kv_blocks_cached: int
    preemptions: int
    steps: int
    last_step: StepTimes
    adapters: tuple[str, ...] = ()  # that its requests name
