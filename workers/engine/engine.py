"""The one step path: schedule, propose, score, sample, accept, commit."""

import time
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from ...kernels.checks.findings import CheckResult
from ...parallel.sync import StepSync
from ..core.input_processor import InputProcessor
from ..core.outputs import EngineStats, RequestUpdate, StepTimes
from ..core.request import Request
from ..core.scheduler_output import DraftPlan, ModelRunnerOutput, SchedulerOutput
from ..kv_transfer.connector import KVConnector
from ..kv_transfer.messages import Route
from ..runner.model_runner import LaunchedStep, ModelRunner
from ..scheduler.scheduler import Scheduler
from ..scheduler.sequence import ScheduledSequence
from ..spec_decode.controller.controller import SpeculationController


class Provenance(NamedTuple):
    fingerprint: str  # engines with the same one give the same tokens
    vocabulary: str  # an ingress with another one would misread its tokens
    findings: list[CheckResult]  # of the checks at start-up
    summary: str  # what it runs on, for people


@dataclass(frozen=True, slots=True)
class _InFlightStep:
    scheduled: list[ScheduledSequence]
    scheduler_output: SchedulerOutput
    launched: LaunchedStep
    started_at: float
    propose_seconds: float
    sync_seconds: float


class Engine:
    """Runs on each TP rank 0.

    With `overlap`, a step stays in flight when `step` returns, and the next is launched before it is finished.
    """

    def __init__(
        self,
        connector: KVConnector,
        scheduler: Scheduler,
        runner: ModelRunner,
        controller: SpeculationController | None,
        sync: StepSync,
        input_processor: InputProcessor,
        provenance: Provenance,
        overlap: bool,
    ) -> None:
        self.input_processor = input_processor
        self.fingerprint, self.vocabulary, self.findings, self.summary = provenance
        self.connector = connector
        self.engine_metrics = scheduler.engine_metrics
        self.kv_cache_manager = scheduler.kv_cache_manager
        self._scheduler = scheduler
        self._runner = runner
        self._controller = controller
        self._sync = sync
        self._overlap = overlap
        self._in_flight: deque[_InFlightStep] = deque()
        self._blocked_on_handoffs = False  # no request can go on until the other side has answered
        self._num_steps = 0
        self._last_step_times = StepTimes()
        self._last_finished_at = 0.0

    def add(self, request: Request, waited: float = 0.0, route: Route | None = None) -> None:
        """`waited` is how many seconds the request has already spent on its way here."""
        self._blocked_on_handoffs = False
        self._scheduler.apply_kv_events(self.connector.add(request, waited, route))

    def cancel_handoff(self, request_id: str) -> None:
        """On a decode replica the request goes on, and computes what has not come."""
        self._scheduler.apply_kv_events(self.connector.cancel(request_id))

    def abort(self, request_id: str) -> None:
        self.cancel_handoff(request_id)
        self._scheduler.abort(request_id)

    def abandon(self) -> None:
        """Drops every request, and the step that an exception cut short. The device runs later steps after it."""
        self._scheduler.reset()
        self._in_flight.clear()

    @property
    def has_work(self) -> bool:
        """While this holds, `step` must be called: if not for requests, then for ranks that wait in a collective."""
        return self._must_step or len(self._scheduler.grammar_queue) > 0

    def step(self) -> list[RequestUpdate]:
        outputs = self._take_arrivals()
        if self._in_flight and not self._can_overlap():
            outputs += self._finish_step()
            outputs += self._poll_connector()  # what that step computed can be sent in this one
        num_left_in_flight = 0
        if self._sync.wake(self._has_work_to_schedule):
            self._in_flight.append(self._launch())
            if self._overlap and not self._blocked_on_handoffs:
                num_left_in_flight = 1
        while len(self._in_flight) > num_left_in_flight:
            outputs += self._finish_step()
        return outputs

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        queues = scheduler.queues
        pool = scheduler.kv_cache_manager.pool
        return EngineStats(
            running=len(queues.running),
            waiting=len(queues.waiting) + len(scheduler.grammar_queue),
            backlog_tokens=queues.num_backlog_tokens,
            kv_blocks_total=pool.total,
            kv_blocks_used=pool.total - pool.available - len(pool.pinned),
            kv_blocks_cached=pool.cached + len(pool.pinned),
            preemptions=queues.num_preemptions,
            steps=self._num_steps,
            last_step=self._last_step_times,
            adapters=tuple(scheduler.requests.adapter_counts),
        )

    @property
    def _has_work_to_schedule(self) -> bool:
        queues = self._scheduler.queues
        return bool(queues.running or queues.waiting or self.connector.has_transfers)

    @property
    def _must_step(self) -> bool:
        if self._in_flight or not self._sync.asleep:
            return True
        return self._has_work_to_schedule and not self._blocked_on_handoffs

    def _take_arrivals(self) -> list[RequestUpdate]:
        """Grammars, deadlines and the connector. They come before `_can_overlap`, since an arrival may preempt."""
        outputs = self._scheduler.poll(is_idle=not self._must_step)
        return outputs + self._poll_connector()

    def _poll_connector(self) -> list[RequestUpdate]:
        outputs = []
        while events := self.connector.poll():
            outputs += self._scheduler.apply_kv_events(events)
        return outputs

    def _can_overlap(self) -> bool:
        if not self._scheduler.can_overlap():
            return False
        return not (self._controller and self._controller.needs_tokens(self._scheduler.queues.running))

    def _launch(self) -> _InFlightStep:
        """Schedules a step and queues it on the device, which it does not wait for."""
        started_at = time.perf_counter()
        scheduled = self._scheduler.schedule()
        scheduled_at = time.perf_counter()
        drafts = self._plan_drafts(scheduled)
        propose_seconds = time.perf_counter() - scheduled_at

        transfers = self.connector.build_meta()
        scheduler_output = self._scheduler.build_output(scheduled, drafts, transfers)
        self._blocked_on_handoffs = self.connector.num_handoffs > 0 and not (scheduled or any(transfers))

        flags = self._runner.flags(scheduler_output)
        planned_at = time.perf_counter()
        forward_plan = self._sync.lead(flags, scheduler_output.pack)
        sync_seconds = time.perf_counter() - planned_at
        launched = self._runner.launch(scheduler_output, forward_plan)
        return _InFlightStep(scheduled, scheduler_output, launched, started_at, propose_seconds, sync_seconds)

    def _plan_drafts(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        if self._controller and scheduled:
            return self._controller.draft(scheduled)
        return self.connector.plan_drafts(scheduled)

    def _finish_step(self) -> list[RequestUpdate]:
        """Waits for the oldest step in flight, and commits it."""
        step = self._in_flight.popleft()
        runner_output = self._runner.collect(step.launched)
        if self._controller and step.scheduler_output.drafter_plans:  # before the commit finishes any request
            self._controller.observe_feedback(step.scheduled, runner_output)
        outputs = self._scheduler.commit(runner_output)
        events = self.connector.on_step_done(step.scheduled, runner_output, outputs)
        outputs += self._scheduler.apply_kv_events(events)

        overlapped = step.started_at < self._last_finished_at
        self._last_finished_at = time.perf_counter()
        if step.scheduled:  # a step for the sake of other ranks, or of transfers, leaves no trace
            self._blocked_on_handoffs = False
            self._record_step(step, runner_output, overlapped)
        return outputs

    def _record_step(self, step: _InFlightStep, runner_output: ModelRunnerOutput, overlapped: bool) -> None:
        propose = runner_output.draft_seconds
        score = runner_output.score_seconds
        sample = runner_output.sample_seconds
        sync = 0.0
        idle = 0.0
        if not overlapped:  # or the host's part was hidden behind the step before it
            propose += step.propose_seconds
            sync = step.sync_seconds
            elapsed = self._last_finished_at - step.started_at
            idle = max(0.0, elapsed - propose - score - sample - sync)
        if self._controller:
            self._controller.observe_step(step.scheduler_output, runner_output, None if overlapped else idle)
        self._num_steps += 1
        self._last_step_times = StepTimes(*(1000 * seconds for seconds in (propose, score, sample, idle, sync)))
        num_draft_tokens = sum(draft.rows for _, draft in step.scheduler_output.drafted)
        self.engine_metrics.count_step(self._last_step_times, num_draft_tokens)
