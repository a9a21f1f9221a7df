"""The one step path: schedule, propose, score, sample, accept, commit."""

import time
from dataclasses import dataclass
from typing import NamedTuple

from ...kernels.checks.findings import CheckResult
from ...parallel.sync import StepSync
from ..core.input_processor import InputProcessor
from ..core.outputs import EngineStats, RequestUpdate, StepTimes
from ..core.request import Request
from ..core.scheduler_output import NO_DRAFTS, SchedulerOutput
from ..kv_transfer.connector import KVConnector
from ..kv_transfer.messages import Route
from ..runner.model_runner import LaunchedStep, ModelRunner
from ..scheduler.scheduler import ScheduledSequence, Scheduler
from ..spec_decode.controller.controller import SpeculationController


class Provenance(NamedTuple):
    fingerprint: str  # engines with the same one give the same tokens
    vocabulary: str  # an ingress with another one would misread its tokens
    findings: list[CheckResult]  # of the checks at start-up
    summary: str  # what it runs on, for people


@dataclass(frozen=True, slots=True)
class _InFlight:
    chunks: list[ScheduledSequence]
    plan: SchedulerOutput
    launched: LaunchedStep
    started_at: float
    propose_seconds: float
    sync_seconds: float


class Engine:
    """Runs on each TP rank 0.

    With `overlap`, a step stays in flight when `step` returns, and the next is launched before it is collected.
    """

    def __init__(
        self,
        connector: KVConnector,
        scheduler: Scheduler,
        runner: ModelRunner,
        controller: SpeculationController | None,
        sync: StepSync,
        rules: InputProcessor,
        provenance: Provenance,
        overlap: bool,
    ) -> None:
        self.rules = rules
        self.fingerprint, self.vocabulary, self.findings, self.summary = provenance
        self._overlap = overlap
        self._scheduler = scheduler
        self._runner = runner
        self._controller = controller
        self._sync = sync
        self.connector = connector
        self._grammar_queue = connector.grammar_queue
        self.engine_metrics = scheduler.engine_metrics
        self.kv_cache_manager = scheduler.kv_cache_manager
        self._held_up = False  # all its requests wait for hand-offs
        self._steps = 0
        self._last_step = StepTimes()
        self._collected_at = 0.0
        self._in_flight: _InFlight | None = None

    def add(self, request: Request, waited: float = 0.0, route: Route | None = None) -> None:
        """`waited` is how many seconds the request has already spent on its way here."""
        self._held_up = False
        self.connector.add(request, waited, route)

    def abort(self, request_id: str) -> None:
        self.connector.cancel(request_id)
        self._grammar_queue.abort(request_id)

    def abandon(self) -> None:
        """Drop every request, and the step that an exception cut short. The device runs later steps after it."""
        self._grammar_queue.abandon()
        self._in_flight = None

    @property
    def has_work(self) -> bool:
        """While this holds, `step` must be called: if not for requests, then for ranks that wait in a collective."""
        return self._must_step or len(self._grammar_queue) > 0

    @property
    def _must_step(self) -> bool:
        return (self._has_plans and not self._held_up) or not self._sync.asleep or self._in_flight is not None

    @property
    def _has_plans(self) -> bool:
        return bool(self._scheduler.queues.running or self._scheduler.queues.waiting or any(self.connector.transfers))

    def step(self) -> list[RequestUpdate]:
        updates = self._take_arrivals()
        earlier = self._in_flight
        if earlier and not self._can_look_ahead():
            updates += self._collect(earlier)
            earlier = None
        self.connector.ship()
        later = self._launch() if self._sync.wake(self._has_plans) else None
        self._in_flight = later if self._overlap and not self._held_up else None
        for step in (earlier, later):
            if step and step is not self._in_flight:
                updates += self._collect(step)
        return updates

    def _take_arrivals(self) -> list[RequestUpdate]:
        """All that can add to the queues. It comes before the test for looking ahead, since an arrival may preempt."""
        updates = self._grammar_queue.release(idle=not self._must_step)
        updates += self._scheduler.expire()
        return updates + self.connector.advance()

    def _can_look_ahead(self) -> bool:
        scheduler = self._scheduler
        controller = self._controller
        return scheduler.can_look_ahead() and not (controller and controller.needs_tokens(scheduler.queues.running))

    def _launch(self) -> _InFlight:
        started_at = time.perf_counter()
        chunks = self._scheduler.schedule()
        scheduled_at = time.perf_counter()
        drafts = self._controller.draft(chunks) if self._controller and chunks else [NO_DRAFTS] * len(chunks)
        propose_seconds = time.perf_counter() - scheduled_at
        plan = self._scheduler.plan(chunks, self.connector.scheduled(chunks, drafts), self.connector.take_transfers())
        self._held_up = self.connector.open_handoffs > 0 and not (chunks or any(plan.transfers))
        flags = self._runner.flags(plan)
        planned_at = time.perf_counter()
        passes = self._sync.lead(flags, plan.pack)
        sync_seconds = time.perf_counter() - planned_at
        return _InFlight(chunks, plan, self._runner.launch(plan, passes), started_at, propose_seconds, sync_seconds)

    def _collect(self, step: _InFlight) -> list[RequestUpdate]:
        result = self._runner.collect(step.launched)
        if self._controller and step.plan.works:  # before any request ends
            self._controller.observe_feedback(step.chunks, result)
        updates = self.connector.committed(step.chunks, result, self._scheduler.commit(result))
        waited = step.started_at >= self._collected_at
        self._collected_at = time.perf_counter()
        if not step.chunks:  # a step for the sake of other ranks leaves no trace
            return updates
        self._held_up = False
        # The host's part of a step that looked ahead was hidden behind the one before it.
        propose, sync = (step.propose_seconds, step.sync_seconds) if waited else (0.0, 0.0)
        phases = [propose + result.draft_seconds, result.score_seconds, result.sample_seconds]
        idle = max(0.0, self._collected_at - step.started_at - sum(phases) - sync) if waited else 0.0
        if self._controller:
            self._controller.observe_step(step.plan, result, idle if waited else None)
        self._last_step = StepTimes(*(1000 * phase for phase in (*phases, idle, sync)))
        self._steps += 1
        self.engine_metrics.count_step(self._last_step, sum(draft.rows for _, draft in step.plan.drafted))
        return updates

    def stats(self) -> EngineStats:
        queues = self._scheduler.queues
        pool = self._scheduler.kv_cache_manager.pool
        return EngineStats(
            running=len(queues.running),
            waiting=len(queues.waiting) + len(self._grammar_queue),
            backlog_tokens=queues.backlog_tokens,
            kv_blocks_total=pool.total,
            kv_blocks_used=pool.total - pool.available - len(pool.pinned),
            kv_blocks_cached=pool.cached + len(pool.pinned),
            preemptions=queues.preemptions,
            steps=self._steps,
            last_step=self._last_step,
            adapters=tuple(self._scheduler.adapters),
        )
