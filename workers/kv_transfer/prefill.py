"""The prefill side: computes a prompt, its first token and its first drafts, and sends them as they come."""

import logging
import time
from dataclasses import dataclass, replace

from ..core.draft_tree import NO_DRAFT, DraftTree
from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import NO_DRAFTS, DrafterPlan, DraftPlan, KVExport, ModelRunnerOutput
from ..scheduler.grammar_queue import GrammarQueue
from ..scheduler.scheduler import ScheduledSequence, Scheduler
from ..scheduler.sequence import Sequence
from ..spec_decode.proposer_spec import ProposerSpec
from .connector import Handoff, PairedConnector
from .messages import Cancel, FirstToken, KVRequest, Message, PeerInfo, Reserve, Route, TransferDone
from .worker import KVConnectorWorker

logger = logging.getLogger(__name__)

_FIRST_DRAFTS = 4


@dataclass(kw_only=True)
class _Job(Handoff):
    drafting: bool
    next_block: int | None = None  # to send; unknown until the decode side has ordered
    num_computed_tokens: int = 0
    preemptions: int | None = None  # when its first token came
    drafts: DraftTree = NO_DRAFT


class PrefillConnector(PairedConnector):
    def __init__(
        self,
        grammar_queue: GrammarQueue,
        scheduler: Scheduler,
        kv_worker: KVConnectorWorker,
        proposer_spec: ProposerSpec | None,
    ) -> None:
        """`proposer_spec` is the model drafter's, if there is one."""
        super().__init__(grammar_queue, scheduler, kv_worker)
        self._proposer_spec = proposer_spec
        self._jobs: dict[str, _Job] = {}

    @property
    def open_handoffs(self) -> int:
        return len(self._jobs)

    def add(self, request: Request, waited: float, route: Route | None) -> None:
        """It starts at once, while the decode side finds room."""
        if route and request.id not in self._jobs and (job := self._take_on(request, route)):
            self._tell(job, Reserve(request.id))

    def cancel(self, request_id: str) -> None:
        if job := self._close(request_id):
            self._tell(job, Cancel(request_id))
            self.transfers.closed.append(request_id)

    def advance(self) -> list[RequestUpdate]:
        self._read_mail()
        return []

    def ship(self) -> None:
        for request_id, job in list(self._jobs.items()):
            sequence = self._scheduler.find(request_id)
            if sequence and sequence.num_computed_tokens > job.num_computed_tokens:
                job.num_computed_tokens = sequence.num_computed_tokens
                job.heard_at = time.monotonic()
            gone = sequence is None and request_id not in self.grammar_queue
            preempted = sequence is not None and job.preemptions not in (None, sequence.metrics.preemptions)
            if gone or preempted or job.overdue:
                self.cancel(request_id)
            elif sequence and job.next_block is not None and job.request.stopping.max_tokens > 1:
                self._ship(job, sequence, job.next_block)

    def scheduled(self, chunks: list[ScheduledSequence], drafts: list[DraftPlan]) -> list[DraftPlan]:
        """The drafter reads each chunk in the step after the model has, and then grows a chain from the first token."""
        drafts = [NO_DRAFTS] * len(chunks)
        proposer_spec = self._proposer_spec
        budget = proposer_spec.max_num_tokens + len(chunks) if proposer_spec else 0
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            job = self._jobs.get(chunk.sequence.request.id)
            if not (proposer_spec and job and job.drafting):
                continue
            start = max(sequence.drafted, first_key := proposer_spec.first_key(sequence))
            depth = min(_FIRST_DRAFTS, proposer_spec.depth(sequence)) if sequence.has_output else 0
            if depth > 0 and sequence.length - start <= budget:
                work = DrafterPlan(start, sequence.length - start, first_key, depth)
            elif (tokens := min(sequence.num_computed_tokens + sequence.launched - start, budget)) > 0:
                work = DrafterPlan(start, tokens, first_key)
            else:
                continue
            drafts[index] = DraftPlan(model=work)
            budget = budget - work.tokens
        return drafts

    def committed(
        self, chunks: list[ScheduledSequence], result: ModelRunnerOutput, updates: list[RequestUpdate]
    ) -> list[RequestUpdate]:
        for update in updates:
            job = self._jobs[update.id]
            if update.tokens:
                self._tell(job, FirstToken(update))
            if update.finish and update.tokens:  # it ends there on the other side too
                self._close(update.id)
        for index, chunk in enumerate(chunks):
            sequence = chunk.sequence
            if (open_job := self._jobs.get(sequence.request.id)) and not sequence.ended and sequence.metrics.steps:
                if open_job.preemptions is None:
                    open_job.preemptions = sequence.metrics.preemptions
                open_job.drafts = result.chains.get(index, NO_DRAFT)
                if sequence.pending <= (0 if open_job.drafting else 1):
                    self._scheduler.queues.park(sequence)
        return []

    def _hear(self, message: Message) -> None:
        if isinstance(message, Cancel):
            self._close(message.id)
            self.transfers.closed.append(message.id)  # its parcels may be queued though its job is done
        elif isinstance(message, KVRequest) and (
            job := self._jobs.get(message.id) or self._take_on(message.request, message.route)
        ):
            job.next_block = message.cached_blocks
            job.heard_at = time.monotonic()

    def _take_on(self, request: Request, route: Route) -> _Job | None:
        proposer_spec = self._proposer_spec
        length = len(request.prompt)
        drafting = proposer_spec is not None and request.max_drafts != 0 and length < proposer_spec.max_length
        job = _Job(request=request, route=route, drafting=drafting)
        if not self.card.can_share(route.partner, length):
            logger.warning("refused to prefill request %s: other weights or settings, or too long", request.id)
            self._tell(job, Cancel(request.id))
            return None
        self._jobs[request.id] = job
        self.grammar_queue.add(replace(request, parent_id="", timeout=None, prediction=()))
        return job

    def _ship(self, job: _Job, sequence: Sequence, first: int) -> None:
        """Whole blocks that are final, and at the end all the rest."""
        length = len(job.request.prompt)
        partner = job.route.partner
        most = self._kv_worker.piece_blocks
        ready = min(sequence.num_computed_tokens, sequence.drafted if job.drafting else length, length - 1)
        final = -(-length // self._block_size) if sequence.parked else ready // self._block_size
        end = min(final, first + self._room_for(partner))
        for at in range(first, end, most):
            blocks = sequence.blocks[at : min(at + most, end)]
            self.transfers.exports.append(KVExport(job.request.id, at, blocks, partner.addresses, partner.heads))
            job.heard_at = time.monotonic()
        job.next_block = max(first, end)
        if sequence.parked and job.next_block >= final:
            self._tell(job, TransferDone(job.request.id, min(sequence.drafted, length) * job.drafting, job.drafts))
            self._close(job.request.id)

    def _room_for(self, partner: PeerInfo) -> int:
        planned = sum(len(export.blocks) for export in self.transfers.exports if export.addresses == partner.addresses)
        return self._kv_worker.room_for(partner) - planned

    def _close(self, request_id: str) -> _Job | None:
        self.grammar_queue.abort(request_id)
        return self._jobs.pop(request_id, None)
