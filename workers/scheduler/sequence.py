"""A request's progress. Only the scheduling package changes it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from ..core.draft_tree import MAX_NODES, DraftSource, DraftTree
from ..core.outputs import PromptScores, RequestMetrics
from ..core.request import Request
from ..structured_output.matcher import GrammarMatcher


@dataclass(slots=True, eq=False)
class Sequence:
    request: Request
    rank: tuple[int, ...]  # priority, then order of arrival, then its place among beams; lower goes first
    arrived_at: float
    tokens: list[int]
    num_computed_tokens: int = 0  # how many of the tokens have KV
    drafted: int = 0  # how many have the model drafter's KV too, which lags while it rests
    req_index: int = -1
    blocks: list[int] = field(default_factory=list)
    first_block: int = 0  # entries of `blocks` before this one fell behind the window, and are not held
    need_hidden_states: bool = False  # the steps that compute its tokens must keep their states, for a head
    first_state_block: int = 0  # the cached blocks before this one came without hidden states
    sent_blocks: int = 0  # entries of `blocks` that the device has
    hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # blocks offered to the prefix cache
    cached_tokens: int | None = None  # when it was first admitted
    recent_text: bytes = b""  # the end of the reply, in which a stop string may have begun
    admitted_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float | None = None
    ended: bool = False
    internal: bool = False  # it computes a pinned prompt, and nobody waits for its reply
    grammar_matcher: GrammarMatcher | None = None
    scores: PromptScores | None = None
    scored: int = 0  # rows of the prompt that steps have been asked to score
    # The steps in flight compute `launched` known tokens, surely give `owed` more, and may accept `slack` drafts.
    launched: int = 0
    owed: int = 0
    slack: int = 0
    parked: bool = False  # it holds its seat and blocks for a hand-off, and does not run
    stalled: bool = False  # its next row waits for an image to be encoded
    awaits_from: int | None = None  # if it lacks the KV of so many tokens when it is admitted, it parks and gets them
    handed_drafts: DraftTree | None = None  # for its first step here
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    stops: list[bytes] = field(init=False)

    def __post_init__(self) -> None:
        self.stops = [stop.encode() for stop in self.request.stopping.strings]
        self.scores = (
            PromptScores() if self.request.scoring and not self.has_output and not self.request.reply else None
        )

    @property
    def pending(self) -> int:
        """Known tokens that no step has taken yet."""
        return len(self.tokens) + self.owed - self.num_computed_tokens - self.launched

    @property
    def length(self) -> int:
        """The fewest tokens that the next step will find."""
        return len(self.tokens) + self.owed

    @property
    def room(self) -> int:
        """The fewest tokens that the reply may still have in the next step."""
        return self.tokens_left - self.owed - self.slack

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.stopping.max_tokens - len(self.tokens)

    @property
    def has_output(self) -> bool:
        return self.length > len(self.request.prompt)

    @property
    def unscored(self) -> int:
        """Rows of the prompt that must still be computed for their scores, cached or not."""
        scoring = self.request.scoring
        wanted = scoring is not None and (scoring.logprobs is not None or scoring.state_sum) and not self.has_output
        return len(self.request.prompt) - 1 - self.scored if wanted else 0

    @property
    def is_constrained(self) -> bool:
        """Whether a mask may apply in the next step."""
        return self.grammar_matcher is not None and not self.grammar_matcher.idle_for(
            self.owed + self.slack + MAX_NODES
        )

    def count_drafts(self, sources: list[DraftSource], committed_nodes: Collection[int]) -> None:
        metrics = self.metrics
        predicted = sum(sources[node] is DraftSource.PREDICTION for node in committed_nodes)
        metrics.draft_tokens += len(sources)
        metrics.accepted_tokens += len(committed_nodes)
        metrics.accepted_prediction_tokens += predicted
        metrics.rejected_prediction_tokens += sources.count(DraftSource.PREDICTION) - predicted

    def close_timings(self, now: float) -> None:
        first_token = now if self.first_token_at is None else self.first_token_at
        admitted = first_token if self.admitted_at is None else min(self.admitted_at, first_token)
        self.metrics.queue_ms = 1000 * (admitted - self.arrived_at)
        self.metrics.prefill_ms = 1000 * (first_token - admitted)
        self.metrics.ttft_ms = 1000 * (first_token - self.arrived_at)
        self.metrics.decode_ms = 1000 * (now - first_token)
