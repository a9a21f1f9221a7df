"""What passes between the scheduler and the runner. No tensors."""

from dataclasses import dataclass

from .outputs import TokenLogprobs
from .request import Sampling
from .speculation.tree import NO_DRAFT, DraftTree


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The largest step, for which memory is set aside."""

    seats: int
    rows: int
    sampled_rows: int


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes a seat: its fixed row in the device's tables."""

    seat: int
    sampling: Sampling
    blocks: list[int]


@dataclass(frozen=True, slots=True)
class Segment:
    """A sequence's known tokens that have no KV yet, from position `start`, and then its drafts."""

    seat: int
    start: int
    tokens: list[int]
    blocks: list[int]  # those that its rows are written to
    samples: bool  # false for a prefill chunk that stops short of the last known token
    draft: DraftTree = NO_DRAFT


@dataclass(frozen=True, slots=True)
class StepPlan:
    admissions: list[Admission]
    segments: list[Segment]


@dataclass(frozen=True, slots=True)
class Accepted:
    """The tokens sampled along one tree's accepted path: every draft node in `nodes`, then one more."""

    tokens: list[int]
    nodes: list[int]
    logprobs: list[TokenLogprobs]
    failed: bool = False  # that last row had no distribution, so it gave no token


@dataclass(frozen=True, slots=True)
class StepResult:
    accepted: list[Accepted]  # one for each segment that samples
    score_seconds: float
    sample_seconds: float
