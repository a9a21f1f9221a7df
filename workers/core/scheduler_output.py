"""What passes between the scheduler and the runner. No tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from .draft_tree import NO_DRAFT, DraftTree, Source
from .outputs import PromptScores, TokenLogprobs
from .request import Sampling


@dataclass(frozen=True, slots=True)
class StepLimits:
    """The largest step, for which memory is set aside."""

    seats: int
    rows: int
    sampled_rows: int
    adapters: int = 0


class AdapterSeat(NamedTuple):
    slot: int
    path: str
    digest: bytes


@dataclass(frozen=True, slots=True)
class Admission:
    """A sequence takes a seat: its fixed row in the device's tables. From then on the device keeps its tokens."""

    seat: int
    sampling: Sampling
    tokens: list[int]
    computed: int
    blocks: list[int]
    memory: int = 0  # sequences with the same one may learn from each other; with 0, it neither learns nor teaches
    copy: tuple[int, int] | None = None  # a block that it shared, and its own to copy that to
    rope_shift: int = 0  # from a token's index to its rotary position, after any images
    adapter: AdapterSeat | None = None


class Overlay(NamedTuple):
    """What images change in a segment's rows of the prompt."""

    segment: int
    rows: list[int]  # of the placeholders, counted from the segment's first
    states: bytes  # float32, in place of their embeddings
    positions: bytes  # int32, three for each of the segment's first rows; the rest follow the `rope_shift`


class Reading(NamedTuple):
    """What to report of a segment's rows of the prompt."""

    segment: int
    first: int  # of the rows that give the next token's logprob, counted from the segment's first
    rows: int
    top: int | None  # with None, they give no logprobs
    hidden_state: bool = False  # of its last known row
    logits: tuple[int, ...] | None = None
    state_sum: bool = False  # over those rows


class ModelWork(NamedTuple):
    """What the drafter does for a sequence: read some known tokens, and then grow a tree.

    One that grows reads the newest tokens, so it moves on by as many drafts as the step in flight accepts.
    """

    start: int
    tokens: int
    first_key: int  # it has no KV before this position
    depth: int = 0  # levels of the tree; with none, it only catches up
    nodes: int = 0  # rows of the target's pass, which the device fills with the best of all candidates
    width: int = 1  # nodes that it reads at each level. This and `choices` are the same throughout a step.
    choices: int = 1  # children of each
    trust: float = 1.0  # scales its chances

    @property
    def end(self) -> int:
        return self.start + self.tokens


class Draft:
    """A sequence's drafts: the host's guesses alone, or as candidates beside the drafter's."""

    __slots__ = ("depth", "grows", "guesses", "model", "rows", "slots")

    def __init__(self, guesses: DraftTree = NO_DRAFT, model: ModelWork | None = None) -> None:
        self.guesses, self.model, self.grows = guesses, model, bool(model and model.depth)
        self.rows = model.nodes if model and self.grows else len(guesses)
        self.depth = min(self.rows, max(len(guesses), model.depth if model else 0))  # at most
        # Past the known tokens. The drafter's nodes use the same slots as the target's, in a pool of its own.
        self.slots = max(self.rows, (model.depth - 1) * model.width) if model else self.rows

    def within(self, slots: int) -> "Draft":
        if self.slots <= slots:
            return self
        return Draft(self.guesses.best(min(slots, self.rows)), self.model and self.model._replace(depth=0, nodes=0))


PLAIN = Draft()


@dataclass(slots=True)
class Segment:
    """A sequence's known tokens that have no KV yet, and then its drafts."""

    seat: int
    start: int  # at most: the device knows how many drafts the step in flight accepts, and the host does not
    known: int
    samples: bool  # false for a prefill chunk that stops short of the last known token
    draft: Draft = PLAIN


class Export(NamedTuple):
    """Consecutive blocks of a request, for the ranks of another replica."""

    id: str
    first_block: int
    blocks: list[int]
    addresses: tuple[str, ...]
    heads: tuple[Any, ...]  # that each of them holds


class Transfers(NamedTuple):
    """KV that a step moves before it computes anything."""

    exports: list[Export]
    imports: list[tuple[str, int, list[int]]]  # the request, the first block of a piece that has come, and its places
    closed: list[str]  # requests of which nothing more is wanted


class TokenFilter(Protocol):
    """What the runner needs of a request's grammar. A tree is given as its nodes' tokens and parents."""

    def masks(self, tokens: Sequence[int], parents: Sequence[int], out: np.ndarray) -> bool: ...

    def permitted(self, tokens: Sequence[int], parents: Sequence[int]) -> list[int]: ...


@dataclass(frozen=True)
class StepPlan:
    admissions: list[Admission]
    segments: list[Segment]
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)  # seat, place in its table, and block
    readings: list[Reading] = field(default_factory=list)
    guides: dict[int, TokenFilter | None] = field(default_factory=dict)  # by segment. Only TP rank 0 has the guides.
    transfers: Transfers = field(default_factory=lambda: Transfers([], [], []))
    overlays: list[Overlay] = field(default_factory=list)

    @cached_property
    def drafted(self) -> list[tuple[int, Draft]]:
        """With the indices of their segments."""
        return [(index, one.draft) for index, one in enumerate(self.segments) if one.draft is not PLAIN]

    @cached_property
    def works(self) -> list[tuple[Segment, ModelWork]]:
        return [(self.segments[index], draft.model) for index, draft in self.drafted if draft.model]

    @cached_property
    def rows(self) -> int:
        return sum([one.known for one in self.segments]) + sum(draft.rows for _, draft in self.drafted)

    @cached_property
    def only_decodes(self) -> bool:
        return all(one.samples and one.known == 1 for one in self.segments)

    @property
    def draft_rows(self) -> tuple[int, ...]:
        """Of each pass of the drafter. The first catches up, and its last rows give the trees' first level."""
        works = [work for _, work in self.works]
        if not works:
            return ()
        return (sum(work.tokens for work in works), *[len(works) * works[0].width] * (max(w.depth for w in works) - 1))

    def pack(self) -> tuple[Any, ...]:
        """As plain values, for the other TP ranks."""
        return (
            [_pack_admission(one) for one in self.admissions],
            [(one.seat, one.start, one.known, one.samples) for one in self.segments],
            [(index, _pack(draft)) for index, draft in self.drafted],
            self.new_blocks,
            [tuple(reading) for reading in self.readings],
            list(self.guides),
            ([tuple(export) for export in self.transfers.exports], *self.transfers[1:]),
            [tuple(overlay) for overlay in self.overlays],
        )

    @staticmethod
    def unpack(packed: tuple[Any, ...]) -> "StepPlan":
        admitted, rows, drafts, new_blocks, readings, guided, (exports, *moved), overlays = packed
        segments = [Segment(*segment) for segment in rows]
        for index, draft in drafts:
            segments[index].draft = _unpack(*draft)
        admissions = [_unpack_admission(*one) for one in admitted]
        readings, transfers = [Reading(*one) for one in readings], Transfers([Export(*one) for one in exports], *moved)
        overlays = [Overlay(*one) for one in overlays]
        return StepPlan(admissions, segments, new_blocks, readings, dict.fromkeys(guided), transfers, overlays)


def _pack_admission(one: Admission) -> tuple[Any, ...]:
    """The other ranks take the first's tokens, so of its sampling they need only what the drafter draws with."""
    sampling = one.sampling
    drawing = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.noise_key
    adapter = one.adapter and tuple(one.adapter)
    return one.seat, drawing, adapter, one.tokens, one.computed, one.blocks, one.memory, one.copy, one.rope_shift


def _unpack_admission(seat: int, drawing: tuple[Any, ...], adapter: tuple[Any, ...] | None, *rest: Any) -> Admission:
    return replace(Admission(seat, Sampling(*drawing), *rest), adapter=AdapterSeat(*adapter) if adapter else None)


def _pack(draft: Draft) -> tuple[Any, ...]:
    return draft.guesses.tokens, draft.guesses.parents, draft.guesses.survivals, draft.model and tuple(draft.model)


def _unpack(tokens: list[int], parents: list[int], survivals: list[float], model: tuple[Any, ...] | None) -> Draft:
    return Draft(DraftTree(tokens, parents, survivals), ModelWork(*model) if model else None)


@dataclass(frozen=True, slots=True)
class Verdict:
    """How the model drafter fared at one node of the accepted path."""

    rank: int | None  # of the sampled token among its choices
    chance: float  # that it gave its first choice


class Candidate(NamedTuple):
    """A token that a beam may go on with."""

    token: int
    score: float  # its logprob, after penalties
    logprob: float


@dataclass(slots=True)
class Accepted:
    """The tokens sampled along one tree's accepted path: every draft node in `nodes`, then one more."""

    tokens: list[int]
    nodes: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    failed: bool = False  # that last row had no distribution, so it gave no token
    picks: list[int] | None = None  # of a grown tree: each node's place among the candidates, guesses first
    verdicts: Sequence[Verdict] = ()  # by depth
    candidates: Sequence[Candidate] = ()

    def sources(self, guesses: DraftTree) -> list[Source]:
        """Of each node that was verified."""
        if self.picks is None:
            return guesses.sources
        return [guesses.sources[pick] if pick < len(guesses) else Source.MODEL for pick in self.picks]


@dataclass(slots=True)
class StepResult:
    accepted: list[Accepted]  # one for each segment that samples
    draft_seconds: float
    score_seconds: float
    sample_seconds: float
    scores: dict[int, PromptScores] = field(default_factory=dict)  # by segment, for each reading
    chains: dict[int, DraftTree] = field(default_factory=dict)  # by segment: drafts for another replica to verify
    lost_adapters: dict[bytes, str] = field(default_factory=dict)  # by digest: why it could not be loaded
