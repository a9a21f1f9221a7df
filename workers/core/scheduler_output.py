"""What passes between the scheduler and the runner. No tensors, but for images' states."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from .draft_tree import NO_DRAFT, DraftSource, DraftTree
from .outputs import PromptScores, TokenLogprobs
from .request import Adapter, Sampling


@dataclass(frozen=True, slots=True)
class BatchLimits:
    """The largest step, for which memory is set aside."""

    max_num_seqs: int
    rows: int
    sampled_rows: int
    adapters: int = 0


class LoRASlot(NamedTuple):
    slot: int
    path: str
    digest: bytes


@dataclass(frozen=True, slots=True)
class NewRequestData:
    """A sequence gets a `req_index`: its row in the device's tables. From then on the device keeps its tokens."""

    req_index: int
    sampling: Sampling
    tokens: list[int]
    num_computed_tokens: int
    blocks: list[int]
    recycling_key: int = 0  # sequences with the same one may learn from each other; with 0, none does
    copy: tuple[int, int] | None = None  # a block that it shared, and its own to copy that to
    rope_shift: int = 0  # from a token's index to its rotary position, after any images
    adapter: LoRASlot | None = None
    need_hidden_states: bool = False
    state_slot: int = 0  # of a hybrid model's recurrent state


class ImageSlice(NamedTuple):
    """What images change in a segment's rows of the prompt."""

    segment: int
    rows: list[int]  # of the placeholders, counted from the segment's first
    states: list[Any]  # tensors on TP rank 0's device, in place of their embeddings
    width: int  # of a row's state, with any DeepStack states behind it
    positions: bytes  # int32, three for each of the segment's first rows; the rest follow the `rope_shift`
    whole_images: list[tuple[int, int]]  # the first row and the end of each that looks ahead


class PromptScoreSpec(NamedTuple):
    """What to report of a segment's rows of the prompt."""

    segment: int
    first: int  # of the rows that give the next token's logprob, counted from the segment's first
    rows: int
    top: int | None  # with None, they give no logprobs
    hidden_state: bool = False  # of its last known row
    logits: tuple[int, ...] | None = None
    state_sum: bool = False  # over those rows


class DrafterPlan(NamedTuple):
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
    trust: tuple[float, ...] = (1.0,)  # scales its probabilities at each level; the last is for all deeper ones too
    block_rows: int = 0  # as in `ProposerSpec`

    @property
    def end(self) -> int:
        return self.start + self.tokens

    @property
    def slots(self) -> int:
        """That its passes write to, past the known tokens."""
        return (self.block_rows or (self.depth - 1) * self.width) if self.depth else 0


class DraftPlan:
    """A sequence's drafts: the host's drafts alone, or as candidates beside the drafter's."""

    __slots__ = ("depth", "grows", "host_drafts", "model", "rows", "slots")

    def __init__(self, host_drafts: DraftTree = NO_DRAFT, model: DrafterPlan | None = None) -> None:
        self.host_drafts = host_drafts
        self.model = model
        self.grows = bool(model and model.depth)
        self.rows = model.nodes if model and self.grows else len(host_drafts)
        self.depth = min(self.rows, max(len(host_drafts), model.depth if model else 0))  # at most
        # Past the known tokens. The drafter's nodes use the same slots as the target's, in a pool of its own.
        self.slots = max(self.rows, model.slots) if model else self.rows

    def __reduce__(self) -> Any:
        """The plan with no drafts is known by its identity."""
        return "NO_DRAFTS" if self is NO_DRAFTS else (DraftPlan, (self.host_drafts, self.model))

    def within(self, slots: int) -> "DraftPlan":
        if self.slots <= slots:
            return self
        return DraftPlan(
            self.host_drafts.best(min(slots, self.rows)), self.model and self.model._replace(depth=0, nodes=0)
        )


NO_DRAFTS = DraftPlan()


@dataclass(slots=True)
class ScheduledRequest:
    """A sequence's known tokens that have no KV yet, and then its drafts."""

    req_index: int
    start: int  # at most: the device knows how many drafts the step in flight accepts, and the host does not
    num_new_tokens: int
    samples: bool  # false for a prefill chunk that stops short of the last known token
    draft: DraftPlan = NO_DRAFTS

    def __reduce__(self) -> Any:
        """Several times as fast as pickle's own way with slots, and a step has hundreds."""
        return ScheduledRequest, (self.req_index, self.start, self.num_new_tokens, self.samples, self.draft)


class KVExport(NamedTuple):
    """Consecutive blocks of a request, for the ranks of another replica."""

    id: str
    first_block: int
    blocks: list[int]
    addresses: tuple[str, ...]
    heads: tuple[Any, ...]  # that each of them holds
    state_slot: int | None = None  # a recurrent state goes with the prompt's last blocks
    memory_domains: tuple[str, ...] = ()  # of each of them


class KVImport(NamedTuple):
    """A chunk that has come from another replica, and the blocks that it goes to."""

    id: str
    first_block: int
    blocks: list[int]
    window_blocks: list[int]  # in the sliding-window layers' own pool, for as much of its end as they need
    state_slot: int | None = None


class KVTransfers(NamedTuple):
    """KV that a step moves before it computes anything."""

    exports: list[KVExport]
    imports: list[KVImport]
    closed: list[str]  # requests of which nothing more is wanted


class TokenFilter(Protocol):
    """What the runner needs of a request's grammar. A tree is given as its nodes' tokens and parents."""

    def masks(self, tokens: Sequence[int], parents: Sequence[int], out: np.ndarray) -> bool: ...

    def permitted(self, tokens: Sequence[int], parents: Sequence[int]) -> list[int]: ...


@dataclass(frozen=True)
class SchedulerOutput:
    new_reqs: list[NewRequestData]
    scheduled_reqs: list[ScheduledRequest]
    new_blocks: list[tuple[int, int, int]] = field(default_factory=list)  # req_index, table entry, and block
    prompt_score_specs: list[PromptScoreSpec] = field(default_factory=list)
    # By the index in `scheduled_reqs`. Only TP rank 0 has the matchers themselves.
    grammar_matchers: dict[int, TokenFilter | None] = field(default_factory=dict)
    transfers: KVTransfers = field(default_factory=lambda: KVTransfers([], [], []))
    image_slices: list[ImageSlice] = field(default_factory=list)
    adapter_to_read: Adapter | None = None  # for a request that a later step will admit
    # If sliding-window layers have a pool of their own: its `new_blocks`, and the source and destination of each copy.
    new_window_blocks: list[tuple[int, int, int]] = field(default_factory=list)
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    # For recurrent states: the slots of checkpoints, given as `new_blocks` are, and the copies to make in turn.
    new_checkpoints: list[tuple[int, int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)

    @cached_property
    def drafted(self) -> list[tuple[int, DraftPlan]]:
        """With the indices of their segments."""
        return [(index, req.draft) for index, req in enumerate(self.scheduled_reqs) if req.draft is not NO_DRAFTS]

    @cached_property
    def drafter_plans(self) -> list[tuple[ScheduledRequest, DrafterPlan]]:
        return [(self.scheduled_reqs[index], draft.model) for index, draft in self.drafted if draft.model]

    @cached_property
    def rows(self) -> int:
        return sum([req.num_new_tokens for req in self.scheduled_reqs]) + sum(draft.rows for _, draft in self.drafted)

    @cached_property
    def only_decodes(self) -> bool:
        return all(req.samples and req.num_new_tokens == 1 for req in self.scheduled_reqs)

    def pack(self) -> bytes:
        """For the other TP ranks. They take the first's tokens, so they get neither its grammars nor its penalties."""
        new_reqs = [replace(new_req, sampling=_for_drafting(new_req.sampling)) for new_req in self.new_reqs]
        image_slices = [image_slice._replace(states=[]) for image_slice in self.image_slices]
        shared = replace(
            self, new_reqs=new_reqs, image_slices=image_slices, grammar_matchers=dict.fromkeys(self.grammar_matchers)
        )
        return pickle.dumps(shared, pickle.HIGHEST_PROTOCOL)

    @staticmethod
    def unpack(packed: bytes) -> "SchedulerOutput":
        return pickle.loads(packed)


def _for_drafting(sampling: Sampling) -> Sampling:
    return replace(sampling, logprobs=None, candidates=0, penalties=None)


@dataclass(frozen=True, slots=True)
class DraftFeedback:
    """How the model drafter fared at one node of the accepted path."""

    rank: int | None  # of the sampled token among its choices
    prob: float  # that it gave its first choice


class BeamCandidate(NamedTuple):
    """A token that a beam may go on with."""

    token: int
    score: float  # its logprob, after penalties
    logprob: float


@dataclass(slots=True)
class SampledTokens:
    """The tokens sampled along one tree's accepted path: every draft node in `nodes`, then one more."""

    tokens: list[int]
    nodes: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()
    failed: bool = False  # that last row had no distribution, so it gave no token
    picks: list[int] | None = None  # of a grown tree: each node's place among the candidates, drafts first
    feedback: Sequence[DraftFeedback] = ()  # by depth
    candidates: Sequence[BeamCandidate] = ()

    def sources(self, host_drafts: DraftTree) -> list[DraftSource]:
        """Of each node that was verified."""
        if self.picks is None:
            return host_drafts.sources
        return [host_drafts.sources[pick] if pick < len(host_drafts) else DraftSource.MODEL for pick in self.picks]


@dataclass(slots=True)
class ModelRunnerOutput:
    accepted: list[SampledTokens]  # one for each segment that samples
    draft_seconds: float
    score_seconds: float
    sample_seconds: float
    scores: dict[int, PromptScores] = field(default_factory=dict)  # by segment, for each reading
    chains: dict[int, DraftTree] = field(default_factory=dict)  # by segment: drafts for another replica to verify
    lost_adapters: dict[bytes, str] = field(default_factory=dict)  # by digest: why it could not be loaded
