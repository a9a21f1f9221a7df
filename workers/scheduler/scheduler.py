"""Continuous batching with no phases: each running sequence brings its tokens that have no KV yet."""

import itertools
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ..core.draft_tree import DraftTree
from ..core.metrics import EngineMetrics
from ..core.outputs import Finish, RequestUpdate
from ..core.request import Request, Sampling, Stopping
from ..core.scheduler_output import (
    NO_DRAFTS,
    BatchLimits,
    DraftPlan,
    KVTransfers,
    ModelRunnerOutput,
    PromptScoreSpec,
    SampledTokens,
    ScheduledRequest,
    SchedulerOutput,
)
from ..structured_output.grammar_state import GrammarError
from ..structured_output.matcher import GrammarMatcher
from .beam_search import BeamSearch
from .commit import commit_token
from .encoder_cache import EncoderCacheManager
from .kv_cache_manager import KVCacheManager
from .request_queues import RequestQueues
from .sequence import Sequence

logger = logging.getLogger(__name__)
_FIRST_OF_ALL = -(2**32)


@dataclass(slots=True)
class ScheduledSequence:
    sequence: Sequence
    count: int
    samples: bool


class Scheduler:
    """A step calls `schedule`, `plan` and `commit`. The next may call the first two before it, if `can_look_ahead`.

    `on_end` hears of every request that leaves, however it does. Without `decodes`, none gets a second token.
    """

    def __init__(
        self,
        kv_cache_manager: KVCacheManager,
        limits: BatchLimits,
        token_bytes: list[bytes],
        on_end: Callable[[Request, list[int]], None],
        clock: Callable[[], float] = time.monotonic,
        pinned_prompts: Iterable[tuple[int, ...]] = (),
        decodes: bool = True,
        images: EncoderCacheManager | None = None,
    ) -> None:
        self.engine_metrics = EngineMetrics()
        self._decodes = decodes
        self._images = images
        self.kv_cache_manager = kv_cache_manager
        self._limits = limits
        self._arrivals = itertools.count()
        self._token_bytes = token_bytes
        self._on_end = on_end
        self._clock = clock
        self._pins = [
            Request(f"pin {index}", prompt, Sampling(), Stopping(1), max_drafts=0, priority=_FIRST_OF_ALL)
            for index, prompt in enumerate(pinned_prompts)
        ]
        self._start_empty()

    def _start_empty(self) -> None:
        self.queues = RequestQueues(self.kv_cache_manager, self._limits)
        self._sequences: dict[str, Sequence] = {}
        self._with_deadlines: dict[str, Sequence] = {}
        self.adapters: Counter[str] = Counter()  # how many requests name each
        self._searches: dict[str, BeamSearch] = {}
        self._in_flight: deque[tuple[list[ScheduledSequence], SchedulerOutput]] = deque()
        for pin in self._pins:
            self.add(pin)

    def add(
        self,
        request: Request,
        waited: float = 0.0,
        grammar_matcher: GrammarMatcher | None = None,
        awaits_from: int | None = None,
    ) -> None:
        """`grammar_matcher` has already followed the request's reply so far."""
        rank = (request.priority, next(self._arrivals))
        sequence = self._sequences[request.id] = Sequence(request, rank, self._clock() - waited, list(request.prompt))
        for token in request.reply:  # so that a stop string which began in them is still found
            commit_token(sequence, token, self._token_bytes)
        sequence.grammar_matcher = grammar_matcher
        sequence.awaits_from = awaits_from
        sequence.internal = request.priority == _FIRST_OF_ALL
        # Others draft from a pinned prompt's blocks, and from those that a prefill replica sends.
        sequence.need_hidden_states = request.max_drafts != 0 or sequence.internal or not self._decodes
        if request.adapter:
            self.adapters[request.adapter.name] += 1
        if request.timeout:
            self._with_deadlines[request.id] = sequence
        if request.beams is None:
            self.queues.enqueue(sequence)
        elif search := self._searches.get(request.parent_id):
            search.receivers.append(sequence)
        else:
            search = self._searches[request.parent_id] = BeamSearch(sequence, self._token_bytes)
            self.queues.enqueue(search.beams[0])

    def find(self, request_id: str) -> Sequence | None:
        return self._sequences.get(request_id)

    def abort(self, request_id: str) -> None:
        if sequence := self._sequences.get(request_id):
            self._end(sequence, "abort")

    def abandon(self) -> None:
        """An exception may have come between any two lines, so nothing is trusted, the prefix cache included."""
        for sequence in self._sequences.values():
            self._on_end(sequence.request, sequence.tokens)
        self.kv_cache_manager.clear()
        self._start_empty()

    def expire(self) -> list[RequestUpdate]:
        now = self._clock()
        updates = []
        for sequence in list(self._with_deadlines.values()):
            if (timeout := sequence.request.timeout) and now - sequence.arrived_at >= timeout:
                finish = Finish.of_timeout(timeout, sequence.metrics)
                updates.append(RequestUpdate(sequence.request.id, [], [], sequence.cached_tokens or 0, finish))
                self._end(sequence, "timeout")
        for image, why in self._images.failures() if self._images else ():
            updates += self._fail([one for one in self._sequences.values() if image in one.request.images], why)
        return updates

    def _fail(self, sequences: list[Sequence], why: str) -> list[RequestUpdate]:
        for sequence in sequences:
            self._end(sequence, "error")
        return [RequestUpdate(one.request.id, finish=Finish("error", one.metrics, message=why)) for one in sequences]

    def can_look_ahead(self) -> bool:
        """Not if the host must choose or mask a next token, or preempt: blocks come free only when a step has ended."""
        if self._searches or self.queues.may_preempt or self._hands_over_next:
            return False
        return not any(one.owed and one.is_constrained for one in self.queues.running if one.grammar_matcher)

    @property
    def _hands_over_next(self) -> bool:
        return not self._decodes and any(one.owed for one in self.queues.running)

    def schedule(self) -> list[ScheduledSequence]:
        queues = self.queues
        chunks = []
        prefilling = []
        queues.make_room()
        queues.admit()
        for sequence in queues.running:  # decoding never waits
            if sequence.parked:
                sequence.admitted_at = sequence.admitted_at or self._clock()
            elif (pending := sequence.pending) > 1:
                prefilling.append(sequence)
            elif pending and (not sequence.owed or sequence.tokens_left > 1):  # else the step in flight surely ends it
                chunks.append(ScheduledSequence(sequence, 1, self._decodes or not sequence.has_output))
        budget = self._limits.rows - len(chunks)
        for sequence in prefilling:
            wanted = sequence.pending - queues.shares_its_prefill(sequence)
            if self._images and sequence.request.images:
                wanted = self._images.ready_rows(sequence, wanted)
                sequence.stalled = not wanted
            if count := self.kv_cache_manager.reserve(sequence, min(wanted, budget)):
                chunks.append(ScheduledSequence(sequence, count, count == sequence.pending))
                budget -= count
        if self._images:
            self._images.keep_only(prefilling)
            if prefilling and not chunks and not self._in_flight:
                self._images.rest()
        if not chunks and (idle_beam := queues.last_idle_beam()):
            queues.preempt(idle_beam)
            return self.schedule()
        return chunks

    def plan(
        self, chunks: list[ScheduledSequence], drafts: list[DraftPlan], transfers: KVTransfers | None = None
    ) -> SchedulerOutput:
        """Drafts take what blocks are free, and never push a sequence out."""
        plan = SchedulerOutput(self.queues.take_new_reqs(), [], transfers=transfers or KVTransfers([], [], []))
        now = self._clock()
        for index, (chunk, draft) in enumerate(zip(chunks, drafts, strict=True)):
            sequence = chunk.sequence
            count = chunk.count
            if draft.slots:
                draft = draft.within(self.kv_cache_manager.reserve(sequence, count + draft.slots) - count)
            if (sent := sequence.sent_blocks) < len(sequence.blocks):
                plan.new_blocks.extend(
                    (sequence.req_index, *entry) for entry in enumerate(sequence.blocks[sent:], sent)
                )
                sequence.sent_blocks = len(sequence.blocks)
            start = sequence.num_computed_tokens + sequence.launched + sequence.slack
            plan.scheduled_reqs.append(ScheduledRequest(sequence.req_index, start, count, chunk.samples, draft))
            if sequence.admitted_at is None:
                sequence.admitted_at = now
            if sequence.request.scoring and not sequence.has_output:
                plan.prompt_score_specs.append(_reading(index, chunk, start))
            if self._images and sequence.request.images and start < len(sequence.request.prompt) - 1:
                plan.image_slices.append(self._images.overlay(index, sequence, start, start + count))
            if sequence.grammar_matcher and chunk.samples and sequence.is_constrained:
                plan.grammar_matchers[index] = sequence.grammar_matcher
            sequence.launched += count
            sequence.owed += chunk.samples
            sequence.slack += draft.depth
        self._in_flight.append((chunks, plan))
        self.kv_cache_manager.step_launched()
        if len(self._in_flight) == 1:
            self._note_drafted()
        return plan

    def commit(self, result: ModelRunnerOutput) -> list[RequestUpdate]:
        """The oldest step in flight."""
        (chunks, plan) = self._in_flight.popleft()
        outcomes = iter(result.accepted)
        updates = list[RequestUpdate]()
        now = self._clock()
        for digest, why in result.lost_adapters.items():  # first, so that the KV made without it is never cached
            users = [one for one in self._sequences.values() if (own := one.request.adapter) and own.digest == digest]
            updates += self._fail(users, why)
        self.kv_cache_manager.step_ended()
        for index, scores in result.scores.items():
            if so_far := chunks[index].sequence.scores:
                so_far.merge(scores)
        for chunk, segment in zip(chunks, plan.scheduled_reqs, strict=True):
            sequence = chunk.sequence
            accepted = next(outcomes) if chunk.samples else None
            if sequence.ended:
                continue
            sequence.launched -= chunk.count
            sequence.owed -= chunk.samples
            sequence.slack -= segment.draft.depth
            if accepted and sequence.first_token_at is None:
                self._note_first_token(sequence, now)
            if accepted is None or sequence.request.beams:
                sequence.num_computed_tokens += chunk.count
                self.kv_cache_manager.settle(sequence)
                updates += self._advance_search(sequence, accepted) if accepted else ()
                continue
            update = self._commit_tokens(sequence, accepted, segment.draft, now)
            if not (update.finish and update.finish.reason == "error"):
                sequence.num_computed_tokens = len(sequence.tokens) - 1
                self.kv_cache_manager.settle(sequence)
            if update.finish:
                self._end(sequence, update.finish.reason)
            if not sequence.internal:
                updates.append(update)
        if self._in_flight:
            self._note_drafted()
        return updates

    def commit_first(self, sequence: Sequence, first: RequestUpdate) -> RequestUpdate:
        """The first token, which a prefill replica has sampled. The prompt's KV may still be on its way."""
        sequence.scores, sequence.scored = first.scores, len(sequence.request.prompt) - 1
        sequence.cached_tokens = first.cached_tokens
        sequence.metrics.disaggregated = True
        self._note_first_token(sequence, now := self._clock())
        update = self._commit_tokens(sequence, SampledTokens(first.tokens, logprobs=first.logprobs), NO_DRAFTS, now)
        if update.finish:
            self._end(sequence, update.finish.reason)
        return update

    def note_imported(self, sequence: Sequence, tokens: int) -> None:
        """The next step begins by giving so many of a parked sequence's tokens their KV."""
        sequence.num_computed_tokens = tokens
        self.kv_cache_manager.settle(sequence)

    def take_over(self, sequence: Sequence, cached: int, drafted: int, drafts: DraftTree) -> None:
        """All of its prompt has come, from `cached` on, and the drafter's KV up to `drafted`."""
        if drafted > cached:
            own = sequence.drafted
            self.kv_cache_manager.note_drafted(sequence, cached, drafted)
            sequence.drafted = drafted if own >= cached else own
        sequence.handed_drafts = drafts or None

    def _note_first_token(self, sequence: Sequence, now: float) -> None:
        sequence.first_token_at, request = now, sequence.request
        if not sequence.internal and len(sequence.tokens) == len(request.prompt):  # no later beam, and not resumed
            self.engine_metrics.count_start(len(request.prompt), sequence.cached_tokens or 0, now - sequence.arrived_at)

    def _note_drafted(self) -> None:
        """Where a step's drafter stops reading is known as soon as every step before it has been committed."""
        chunks, plan = self._in_flight[0]
        for index, draft in plan.drafted:
            if (work := draft.model) and not (sequence := chunks[index].sequence).ended:
                end = len(sequence.tokens) if work.depth else work.end
                self.kv_cache_manager.note_drafted(sequence, end - work.tokens, end)

    def _commit_tokens(
        self, sequence: Sequence, accepted: SampledTokens, draft: DraftPlan, now: float
    ) -> RequestUpdate:
        scores = None if sequence.metrics.steps else sequence.scores
        update = RequestUpdate(sequence.request.id, [], [], sequence.cached_tokens or 0, None, scores)
        failure = "the model's logits were not finite" if accepted.failed else ""
        try:
            for token in accepted.tokens:
                update.finish = commit_token(sequence, token, self._token_bytes)
                update.tokens.append(token)
                if update.finish:
                    break
        except GrammarError as error:
            failure = str(error)
        except Exception:
            logger.exception("request %s failed", update.id)
            failure = "an internal error ended the request"
        if failure and not update.finish:
            update.finish = Finish("error", sequence.metrics, message=failure)
        if accepted.logprobs:
            update.logprobs += accepted.logprobs[: len(update.tokens)]
        if sequence.last_token_at is not None:
            self.engine_metrics.inter_token_latency.add(now - sequence.last_token_at)
        sequence.last_token_at = now
        sequence.handed_drafts = None
        sequence.metrics.steps += 1
        self.engine_metrics.generation_tokens += 0 if sequence.internal else len(update.tokens)
        sources = accepted.sources(draft.host_drafts) if draft.rows else []
        nodes = accepted.nodes[: len(update.tokens)]
        if draft.rows:
            sequence.count_drafts(sources, nodes)
            self.engine_metrics.count_drafts(sources, nodes)
        if sequence.request.reports_sources:
            update.sources = [*(sources[node].label for node in nodes), "target"][: len(update.tokens)]
        return update

    def _advance_search(self, beam: Sequence, accepted: SampledTokens) -> list[RequestUpdate]:
        search = self._searches[beam.request.parent_id]
        if not search.offer(beam, accepted):
            return []
        parents = search.beams
        self.queues.branch(parents, search.choose())
        updates = [] if search.beams else [search.result_for(receiver) for receiver in search.receivers]
        for update in updates:
            self.engine_metrics.generation_tokens += len(update.tokens)
            self._end(self._sequences[update.id], update.finish.reason if update.finish else "error")
        return updates

    def _end(self, sequence: Sequence, reason: str) -> None:
        request = sequence.request
        leaving = [sequence]
        if request.beams:
            search = self._searches[request.parent_id]
            search.receivers.remove(sequence)
            leaving = [] if search.receivers else self._searches.pop(request.parent_id).beams
        for one in leaving:
            self.queues.remove(one)
            one.ended = True
        del self._sequences[request.id]
        if request.adapter:
            self.adapters -= {request.adapter.name: 1}
        self._with_deadlines.pop(request.id, None)
        sequence.close_timings(self._clock())
        if not sequence.internal:
            self.engine_metrics.count_end(
                reason, sequence.metrics, len(sequence.tokens) - len(request.prompt) - len(request.reply)
            )
        self._on_end(request, sequence.tokens)


def _reading(segment: int, chunk: ScheduledSequence, start: int) -> PromptScoreSpec:
    """After a preemption, rows that were scored come again."""
    sequence = chunk.sequence
    scoring = chunk.sequence.request.scoring
    assert scoring is not None
    first = sequence.scored - start
    rows = max(0, min(chunk.count - first, sequence.unscored))
    sequence.scored += rows
    last = (scoring.hidden_state, scoring.logits) if chunk.samples else (False, None)
    return PromptScoreSpec(segment, first, rows, scoring.logprobs, *last, scoring.state_sum)
