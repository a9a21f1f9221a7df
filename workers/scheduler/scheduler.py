"""Continuous batching with no phases: each running sequence brings its tokens that have no KV yet."""

import time
from collections import deque
from collections.abc import Callable, Iterable

from ..core.metrics import EngineMetrics
from ..core.outputs import RequestUpdate
from ..core.request import Adapter, Request, Sampling, Stopping
from ..core.scheduler_output import BatchLimits, DraftPlan, KVTransfers, ModelRunnerOutput, SchedulerOutput
from ..structured_output.manager import StructuredOutputManager
from .committer import Committer
from .encoder_cache import EncoderCacheManager
from .grammar_queue import GrammarQueue
from .kv_cache_manager import KVCacheManager
from .kv_events import (
    Admit,
    BlocksLoaded,
    DrafterLoaded,
    FirstTokenReceived,
    FreeRequest,
    HandoffEnded,
    HoldBlocks,
    KVEvent,
)
from .output_builder import SchedulerOutputBuilder
from .request_queues import RequestQueues
from .request_table import PINNED_PRIORITY, RequestTable
from .sequence import IN_KV_TRANSFER, ScheduledSequence, Sequence, SequenceStatus


class Scheduler:
    """A step calls `schedule`, `build_output` and `commit`. If `can_overlap`, the next may begin before that commit.

    `on_finish` is called for every request that leaves. With `prefill_only`, none gets a second token.
    """

    def __init__(
        self,
        kv_cache_manager: KVCacheManager,
        limits: BatchLimits,
        structured_output_manager: StructuredOutputManager,
        token_bytes: list[bytes],
        on_finish: Callable[[Request, list[int]], None],
        clock: Callable[[], float] = time.monotonic,
        pinned_prompts: Iterable[tuple[int, ...]] = (),
        prefill_only: bool = False,
        encoder_cache: EncoderCacheManager | None = None,
        adapter_is_read: Callable[[Adapter], bool] = lambda _: True,
    ) -> None:
        self.kv_cache_manager = kv_cache_manager
        self.engine_metrics = EngineMetrics()
        self.queues = RequestQueues(kv_cache_manager, limits, adapter_is_read)
        self.requests = RequestTable(self.queues, self.engine_metrics, token_bytes, on_finish, clock, prefill_only)
        self.grammar_queue = GrammarQueue(structured_output_manager, self.requests)
        self._builder = SchedulerOutputBuilder(kv_cache_manager, encoder_cache, clock)
        self._committer = Committer(
            self.requests, self.queues, kv_cache_manager, self.engine_metrics, token_bytes, clock
        )
        self._encoder_cache = encoder_cache
        self._max_num_batched_tokens = limits.rows
        self._clock = clock
        self._prefill_only = prefill_only
        self._pinned_prompts = list(pinned_prompts)
        self._in_flight: deque[tuple[list[ScheduledSequence], SchedulerOutput]] = deque()
        self._add_pinned_prompts()

    # Between steps

    def add(self, request: Request, waited: float = 0.0, min_remote_tokens: int | None = None) -> None:
        self.grammar_queue.add(request, waited, min_remote_tokens)

    def has_request(self, request_id: str) -> bool:
        return request_id in self.requests.sequences or request_id in self.grammar_queue

    def get_sequence(self, request_id: str) -> Sequence | None:
        """A request has none until its grammar has compiled."""
        return self.requests.sequences.get(request_id)

    def abort(self, request_id: str) -> None:
        self.grammar_queue.remove(request_id)
        if sequence := self.get_sequence(request_id):
            self.requests.finish(sequence, "abort")

    def reset(self) -> None:
        """An exception may have come between any two lines, so nothing is trusted, the prefix cache included."""
        self.grammar_queue.clear()
        self.requests.clear()
        self.queues.clear()
        self.kv_cache_manager.clear()
        self._in_flight.clear()
        self._add_pinned_prompts()

    def poll(self, is_idle: bool = False) -> list[RequestUpdate]:
        """Queues the requests whose grammars are ready, and finishes those that are overdue or have a bad image."""
        outputs = self.grammar_queue.release_ready(is_idle)
        outputs += self.requests.finish_overdue()
        if self._encoder_cache:
            for image, message in self._encoder_cache.failures():
                users = [sequence for sequence in self.requests.sequences.values() if image in sequence.request.images]
                outputs += self.requests.fail(users, message)
        return outputs

    def apply_kv_events(self, events: list[KVEvent]) -> list[RequestUpdate]:
        sequences = self.requests.sequences
        outputs = []
        for event in events:
            match event:
                case Admit(request, waited, min_remote_tokens):
                    self.add(request, waited, min_remote_tokens)
                case FirstTokenReceived(output):
                    outputs.append(self._committer.commit_remote_token(sequences[output.id], output))
                case BlocksLoaded(kv_import, num_tokens):
                    window_blocks = self.kv_cache_manager.record_loaded_kv(sequences[kv_import.id], num_tokens)
                    kv_import.window_blocks.extend(window_blocks)
                case DrafterLoaded(request_id, start, end, drafts):
                    self.kv_cache_manager.record_loaded_drafter_kv(sequences[request_id], start, end)
                    sequences[request_id].remote_kv.drafts = drafts or None
                case HandoffEnded(request_id, outcome):
                    self.engine_metrics.count_handoff(outcome)
                    self.grammar_queue.expect_no_remote_kv(request_id)
                    if request_id in sequences:
                        self.queues.expect_no_remote_kv(sequences[request_id])
                case HoldBlocks(request_id):
                    sequences[request_id].status = SequenceStatus.SENDING_KV
                case FreeRequest(request_id):
                    self.abort(request_id)
        return outputs

    # A step

    def can_overlap(self) -> bool:
        """Whether the next step can be scheduled before the one in flight is committed."""
        if self.requests.beam_searches:  # the host chooses their next tokens
            return False
        if self.queues.may_preempt:  # blocks come free only when a step is done
            return False
        if self.queues.must_fork_now:
            return False
        running = self.queues.running
        if self._prefill_only:  # a first token is handed off at once
            return not any(sequence.in_flight.num_placeholders for sequence in running)
        with_grammars = (sequence for sequence in running if sequence.grammar_matcher)  # a mask needs the last token
        return not any(sequence.in_flight.num_placeholders and sequence.is_constrained for sequence in with_grammars)

    def schedule(self) -> list[ScheduledSequence]:
        """Every decode, and then as much prefill as the step has tokens for."""
        self.queues.make_room()
        self.queues.admit()
        scheduled, prefilling = self._schedule_decodes()
        scheduled += self._schedule_prefills(prefilling, self._max_num_batched_tokens - len(scheduled))
        if self._encoder_cache:
            self._encoder_cache.keep_only(prefilling)
            if prefilling and not scheduled and not self._in_flight:
                self._encoder_cache.wait_briefly()
        if not scheduled and (idle_beam := self.queues.last_idle_beam()):
            self.queues.preempt(idle_beam)
            return self.schedule()
        return scheduled

    def build_output(
        self, scheduled: list[ScheduledSequence], drafts: list[DraftPlan], transfers: KVTransfers
    ) -> SchedulerOutput:
        """The step is in flight from here on."""
        new_reqs = self.queues.take_new_reqs()
        scheduler_output = self._builder.build(new_reqs, scheduled, drafts, transfers, self.queues.adapter_to_read)
        self._in_flight.append((scheduled, scheduler_output))
        self.kv_cache_manager.on_step_launched()
        if len(self._in_flight) == 1:
            self._record_drafter_kv()
        return scheduler_output

    def commit(self, runner_output: ModelRunnerOutput) -> list[RequestUpdate]:
        """The oldest step in flight."""
        scheduled, scheduler_output = self._in_flight.popleft()
        outputs = self._committer.commit_step(scheduled, scheduler_output, runner_output)
        if self._in_flight:
            self._record_drafter_kv()
        return outputs

    def _schedule_decodes(self) -> tuple[list[ScheduledSequence], list[Sequence]]:
        """Also returns the sequences that are still in prefill."""
        scheduled = []
        prefilling = []
        for sequence in self.queues.running:
            if sequence.status in IN_KV_TRANSFER:
                sequence.timings.admitted_at = sequence.timings.admitted_at or self._clock()
                continue
            num_pending_tokens = sequence.num_pending_tokens
            if num_pending_tokens > 1:
                prefilling.append(sequence)
                continue
            will_finish = sequence.in_flight.num_placeholders and sequence.tokens_left <= 1
            if num_pending_tokens and not will_finish:
                should_sample = not (self._prefill_only and sequence.has_output)
                scheduled.append(ScheduledSequence(sequence, 1, should_sample))
        return scheduled, prefilling

    def _schedule_prefills(self, prefilling: list[Sequence], token_budget: int) -> list[ScheduledSequence]:
        scheduled = []
        for sequence in prefilling:
            num_new_tokens = sequence.num_pending_tokens
            if self.queues.has_waiting_sibling(sequence):
                num_new_tokens -= 1  # all samples of a prompt compute its last token together
            if self._encoder_cache and sequence.request.images:
                num_new_tokens = self._encoder_cache.num_ready_tokens(sequence, num_new_tokens)
                sequence.status = SequenceStatus.RUNNING if num_new_tokens else SequenceStatus.WAITING_FOR_ENCODER
            num_new_tokens = self.kv_cache_manager.reserve(sequence, min(num_new_tokens, token_budget))
            if self._encoder_cache:
                num_new_tokens = self._encoder_cache.num_undivided_tokens(sequence, num_new_tokens)
            if num_new_tokens:
                is_last_chunk = num_new_tokens == sequence.num_pending_tokens
                should_sample = is_last_chunk and not (self._prefill_only and sequence.has_output)
                scheduled.append(ScheduledSequence(sequence, num_new_tokens, should_sample))
                token_budget -= num_new_tokens
        return scheduled

    def _record_drafter_kv(self) -> None:
        """Where a step's drafter stops reading is known as soon as every step before it has been committed."""
        scheduled, scheduler_output = self._in_flight[0]
        for index, draft in scheduler_output.drafted:
            sequence = scheduled[index].sequence
            if draft.model and not sequence.is_finished:
                end = len(sequence.tokens) if draft.model.depth else draft.model.end
                self.kv_cache_manager.record_drafter_kv(sequence, end - draft.model.tokens, end)

    def _add_pinned_prompts(self) -> None:
        for index, prompt in enumerate(self._pinned_prompts):
            request = Request(f"pin {index}", prompt, Sampling(), Stopping(1), max_drafts=0, priority=PINNED_PRIORITY)
            self.requests.add(request)
