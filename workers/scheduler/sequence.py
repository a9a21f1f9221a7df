"""A request's progress. Only the scheduler's package changes it."""

from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum, auto

from ..core.draft_tree import MAX_NODES, DraftSource, DraftTree
from ..core.outputs import PromptScores, RequestMetrics
from ..core.request import Request
from ..structured_output.matcher import GrammarMatcher


class SequenceStatus(Enum):
    """All but WAITING and FINISHED are in the running queue, with a request index and blocks."""

    WAITING = auto()
    RUNNING = auto()
    WAITING_FOR_ENCODER = auto()  # its next token belongs to an image that is not encoded yet
    WAITING_FOR_REMOTE_KV = auto()  # a prefill replica is filling its blocks
    SENDING_KV = auto()  # its prefill is done, and a decode replica is yet to get its blocks
    FINISHED = auto()


IN_KV_TRANSFER = (SequenceStatus.WAITING_FOR_REMOTE_KV, SequenceStatus.SENDING_KV)


@dataclass(slots=True)
class WindowTable:
    """A sequence's blocks in the pool of a mixed model's sliding-window layers."""

    blocks: list[int] = field(default_factory=list)
    first_block: int = 0  # the entries before this one are not held
    num_device_blocks: int = 0
    num_common_blocks: int = 0  # that it had in common with an earlier sequence when it was admitted
    copy_source: int | None = None  # of its last block; held until a step copies it


@dataclass(slots=True)
class StateSlots:
    """A sequence's slots in the pool of a hybrid model's recurrent states."""

    slot: int | None = None  # of its own state
    checkpoints: dict[int, int] = field(
        default_factory=dict
    )  # not cached yet, by the block at whose end they are taken
    num_planned_blocks: int = 0  # for which it is settled whether they get one
    junction: int = 0  # the number of blocks that it had in common with an earlier prompt, if that calls for one
    reply_checkpoint: bytes = b""  # the hash of the latest in its reply
    lags: bool = False  # another replica has sent KV, and not yet the state that goes with it


@dataclass(slots=True)
class BlockTable:
    """A sequence's KV blocks, and what is known of their contents."""

    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    first_block: int = 0  # the entries before this one fell behind the sliding window, and are not held
    first_state_block: int = 0  # the cached blocks before this one came without hidden states
    num_device_blocks: int = 0  # entries that the device's table has too
    num_cached_blocks: int = 0  # offered to the prefix cache
    num_drafter_tokens: int = 0  # those with the model drafter's KV too, which lags while it rests
    window: WindowTable = field(default_factory=WindowTable)
    state: StateSlots = field(default_factory=StateSlots)


@dataclass(slots=True)
class InFlightTokens:
    """What the steps that are launched and not yet committed will do to a sequence."""

    num_scheduled: int = 0  # known tokens that they compute
    num_placeholders: int = 0  # tokens that they are sure to sample
    max_accepted: int = 0  # drafts that they may accept besides


@dataclass(slots=True)
class Timings:
    arrived_at: float
    admitted_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None

    def write_to(self, metrics: RequestMetrics, now: float) -> None:
        first_token_at = now if self.first_token_at is None else self.first_token_at
        admitted_at = first_token_at if self.admitted_at is None else min(self.admitted_at, first_token_at)
        metrics.queue_ms = 1000 * (admitted_at - self.arrived_at)
        metrics.prefill_ms = 1000 * (first_token_at - admitted_at)
        metrics.ttft_ms = 1000 * (first_token_at - self.arrived_at)
        metrics.decode_ms = 1000 * (now - first_token_at)


@dataclass(slots=True)
class RemoteKV:
    """What a sequence expects of a prefill replica, and has got from it."""

    min_tokens: int | None = None  # it waits for their KV if so many are uncached; None once no more can come
    drafts: DraftTree | None = None  # for its first step here

    @property
    def is_expected(self) -> bool:
        return self.min_tokens is not None


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    sort_key: tuple[int, ...]  # priority, then order of arrival, then its place among beams; lower goes first
    timings: Timings
    tokens: list[int]
    num_computed_tokens: int = 0  # those that have KV
    status: SequenceStatus = SequenceStatus.WAITING
    req_index: int = -1  # its row in the device's tables, while it is in the running queue
    kv: BlockTable = field(default_factory=BlockTable)
    in_flight: InFlightTokens = field(default_factory=InFlightTokens)
    remote_kv: RemoteKV = field(default_factory=RemoteKV)
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    num_cached_tokens: int | None = None  # when it was first admitted
    need_hidden_states: bool = False  # the steps that compute its tokens must keep their states, for a head
    is_internal: bool = False  # it computes a pinned prompt, and nobody waits for its output
    grammar_matcher: GrammarMatcher | None = None
    recent_text: bytes = b""  # the end of the output, in which a stop string may have begun
    num_scored_tokens: int = 0  # of the prompt, that steps have been asked to score
    scores: PromptScores | None = field(init=False)
    stop_strings: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        request = self.request
        self.stop_strings = [stop.encode() for stop in request.stopping.strings]
        is_fresh = not (self.has_output or request.reply)
        self.scores = PromptScores() if request.scoring and is_fresh else None

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def is_admitted(self) -> bool:
        return self.req_index >= 0

    @property
    def length(self) -> int:
        """The fewest tokens that the next step will find."""
        return len(self.tokens) + self.in_flight.num_placeholders

    @property
    def has_output(self) -> bool:
        return self.length > len(self.request.prompt)

    @property
    def num_pending_tokens(self) -> int:
        """Known tokens and placeholders that no step has taken yet."""
        in_flight = self.in_flight
        return len(self.tokens) + in_flight.num_placeholders - self.num_computed_tokens - in_flight.num_scheduled

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.stopping.max_tokens - len(self.tokens)

    @property
    def min_tokens_left(self) -> int:
        """The same after the steps in flight, if they accept all that they may."""
        return self.tokens_left - self.in_flight.num_placeholders - self.in_flight.max_accepted

    @property
    def num_unscored_tokens(self) -> int:
        """Tokens of the prompt that must still be computed for their scores, cached or not."""
        scoring = self.request.scoring
        if scoring is None or self.has_output or (scoring.logprobs is None and not scoring.state_sum):
            return 0
        return len(self.request.prompt) - 1 - self.num_scored_tokens

    @property
    def is_constrained(self) -> bool:
        """Whether a mask may apply in the next step."""
        if self.grammar_matcher is None:
            return False
        horizon = self.in_flight.num_placeholders + self.in_flight.max_accepted + MAX_NODES
        return not self.grammar_matcher.idle_for(horizon)

    def count_drafts(self, sources: list[DraftSource], committed_nodes: Collection[int]) -> None:
        metrics = self.metrics
        num_predicted = sum(sources[node] is DraftSource.PREDICTION for node in committed_nodes)
        metrics.draft_tokens += len(sources)
        metrics.accepted_tokens += len(committed_nodes)
        metrics.accepted_prediction_tokens += num_predicted
        metrics.rejected_prediction_tokens += sources.count(DraftSource.PREDICTION) - num_predicted


@dataclass(slots=True)
class ScheduledSequence:
    """A sequence's part in one step: a chunk of its prefill, or one token to decode from."""

    sequence: Sequence
    num_new_tokens: int
    should_sample: bool
