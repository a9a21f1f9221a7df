"""The decode side: has blocks held for a request, loads its KV, and leaves what does not come to be computed."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import NO_DRAFTS, DraftPlan, KVImport, KVTransfers, ModelRunnerOutput
from ..scheduler.kv_events import (
    Admit,
    BlocksLoaded,
    DrafterLoaded,
    FirstTokenReceived,
    HandoffEnded,
    HandoffOutcome,
    KVEvent,
)
from ..scheduler.sequence import ScheduledSequence, Sequence, SequenceStatus
from .connector import SchedulerView
from .messages import Cancel, ChunkReceived, FirstToken, KVRequest, Message, Reserve, Route, TransferDone
from .paired import Handoff, PairedConnector
from .worker import KVConnectorWorker

logger = logging.getLogger(__name__)

_EARLY_MESSAGE_TTL_S = 10  # the prefill side may speak of a request before the ingress has


@dataclass(kw_only=True)
class _IncomingHandoff(Handoff):
    arrived_at: float
    is_queued: bool = False  # in the scheduler
    requested_from: int | None = None  # the first token whose KV was asked for, once it has been
    received_parts: Counter[ChunkReceived] = field(default_factory=Counter)  # of the chunks not loaded yet
    first_token: RequestUpdate | None = None
    transfer_done: TransferDone | None = None


class DecodeConnector(PairedConnector[_IncomingHandoff]):
    def __init__(self, scheduler: SchedulerView, worker: KVConnectorWorker, block_size: int) -> None:
        super().__init__(scheduler, worker, block_size)
        self._early_messages: list[tuple[float, Message]] = []  # each with the time that it came

    def add(self, request: Request, waited: float, route: Route | None) -> list[KVEvent]:
        if route is None or not self._worker.peer_info.can_share(route.partner, len(request.prompt)):
            self._events.append(Admit(request, waited))
            return self._take_events()
        handoff = _IncomingHandoff(request=request, route=route, arrived_at=time.monotonic() - waited)
        self._handoffs[request.id] = handoff
        # From the prefill entrance, the first sample waits for `Reserve`, and its siblings wait with it.
        if route.entrance == "decode" and all(sibling.is_queued for sibling in self._siblings(handoff)):
            self._enqueue(handoff)
        early_messages = [message for _, message in self._early_messages if message.id == request.id]
        self._early_messages = [entry for entry in self._early_messages if entry[1].id != request.id]
        for message in early_messages:
            self._on_message(message)
        return self._take_events()

    def plan_drafts(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        return [NO_DRAFTS] * len(scheduled)

    def build_meta(self) -> KVTransfers:
        """Also asks for the KV of the sequences just admitted, so that the prefill side need not wait for the step."""
        for request_id, handoff in list(self._handoffs.items()):
            sequence = self._scheduler.get_sequence(request_id)
            if sequence is None:
                continue
            if not sequence.remote_kv.is_expected:  # it was mostly cached, or has been preempted
                self._stop(handoff, "not_needed" if handoff.requested_from is None else "given_up")
            elif sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV and handoff.requested_from is None:
                self._request_kv(handoff, sequence.num_computed_tokens)
        return super().build_meta()

    def on_step_done(
        self, scheduled: list[ScheduledSequence], runner_output: ModelRunnerOutput, outputs: list[RequestUpdate]
    ) -> list[KVEvent]:
        """The ends of the hand-offs that `build_meta` stopped."""
        return self._take_events()

    def _on_message(self, message: Message) -> None:
        handoff = self._handoffs.get(message.id)
        if handoff is None:
            self._on_stray_message(message)
            return
        handoff.record_progress()
        match message:
            case Reserve():
                self._enqueue(handoff)
            case ChunkReceived():
                handoff.received_parts[message] += 1
            case FirstToken():
                handoff.first_token = message.update
            case TransferDone():
                handoff.transfer_done = message
            case Cancel():
                self._give_up(handoff)

    def _on_stray_message(self, message: Message) -> None:
        if isinstance(message, ChunkReceived):  # too late: the workers can drop the chunk
            self._transfers.closed.append(message.id)
            return
        now = time.monotonic()
        recent = [(at, early) for at, early in self._early_messages if now - at < _EARLY_MESSAGE_TTL_S]
        self._early_messages = [*recent, (now, message)]

    def _advance(self, handoff: _IncomingHandoff) -> None:
        request_id = handoff.request.id
        first_token = handoff.first_token
        sequence = self._scheduler.get_sequence(request_id)
        if handoff.is_queued and not self._scheduler.has_request(request_id):
            self._stop(handoff, "ended_at_first_token" if first_token and first_token.finish else "given_up")
        elif sequence is None:  # it waits for `Reserve`, or for its grammar
            if handoff.is_overdue:
                self._give_up(handoff)
        elif first_token and sequence.remote_kv.is_expected and not sequence.has_output:
            self._events.append(FirstTokenReceived(first_token))
        elif sequence.status is not SequenceStatus.WAITING_FOR_REMOTE_KV:
            handoff.record_progress()  # it waits for this side's blocks, as any request may
        elif handoff.is_overdue:
            logger.warning("the hand-off of request %s is overdue, so its prompt is computed here", request_id)
            self._give_up(handoff)
        elif (done := handoff.transfer_done) and sequence.num_computed_tokens == len(handoff.request.prompt):
            start = handoff.requested_from or 0
            self._events.append(DrafterLoaded(request_id, start, done.num_drafter_tokens, done.drafts))
            self._close(handoff, "done")
        elif chunk := self._next_chunk(handoff, sequence):
            self._load(handoff, sequence, chunk)

    def _next_chunk(self, handoff: _IncomingHandoff, sequence: Sequence) -> ChunkReceived | None:
        """The one that continues the sequence's KV, if every rank has it and the next step may load it."""
        chunk = min(handoff.received_parts, key=lambda chunk: chunk.first_block, default=None)
        if chunk is None or chunk.first_block * self._block_size != sequence.num_computed_tokens:
            return None
        if handoff.received_parts[chunk] < chunk.num_parts or not self._worker.has_chunk(chunk.id, chunk.first_block):
            return None
        # Until its first token is here, it may yet have to compute the prompt's last token, or all of them for scores.
        is_last = (chunk.first_block + chunk.num_blocks) * self._block_size >= len(handoff.request.prompt)
        if (is_last and not sequence.has_output) or sequence.num_unscored_tokens:
            return None
        num_loading_blocks = sum(len(kv_import.blocks) for kv_import in self._transfers.imports)
        if num_loading_blocks >= self._worker.blocks_per_chunk:  # more would delay the step's decodes
            return None
        return chunk

    def _load(self, handoff: _IncomingHandoff, sequence: Sequence, chunk: ChunkReceived) -> None:
        end_block = chunk.first_block + chunk.num_blocks
        blocks = sequence.kv.blocks[chunk.first_block : end_block]
        num_tokens = min(end_block * self._block_size, len(handoff.request.prompt))
        state_slot = sequence.kv.state.slot if num_tokens == len(handoff.request.prompt) else None
        kv_import = KVImport(chunk.id, chunk.first_block, blocks, window_blocks=[], state_slot=state_slot)
        self._transfers.imports.append(kv_import)
        self._events.append(BlocksLoaded(kv_import, num_tokens))
        del handoff.received_parts[chunk]
        handoff.record_progress()

    def _request_kv(self, handoff: _IncomingHandoff, num_cached_tokens: int) -> None:
        handoff.requested_from = num_cached_tokens
        handoff.record_progress()
        route_back = replace(handoff.route, partner=self._worker.peer_info)
        self._send(handoff, KVRequest(handoff.request, route_back, num_cached_tokens // self._block_size))

    def _enqueue(self, first: _IncomingHandoff) -> None:
        """Its siblings go in behind it, and fork from it."""
        for handoff in (first, *self._siblings(first)):
            if not handoff.is_queued:
                handoff.is_queued = True
                waited = time.monotonic() - handoff.arrived_at
                self._events.append(Admit(handoff.request, waited, handoff.route.min_tokens))

    def _siblings(self, handoff: _IncomingHandoff) -> list[_IncomingHandoff]:
        """Those of the other samples of its prompt."""
        parent_id = handoff.request.parent_id
        if not parent_id:
            return []
        others = (other for other in self._handoffs.values() if other is not handoff)
        return [other for other in others if other.request.parent_id == parent_id]

    def _give_up(self, handoff: _IncomingHandoff) -> None:
        self._stop(handoff, "given_up")

    def _stop(self, handoff: _IncomingHandoff, outcome: HandoffOutcome) -> None:
        """Ends a hand-off early. Its request goes on here, with what has come so far."""
        self._enqueue(handoff)
        prefill_knows_of_it = handoff.requested_from is not None or handoff.route.entrance == "prefill"
        if prefill_knows_of_it:
            self._send(handoff, Cancel(handoff.request.id))
        self._close(handoff, outcome)

    def _close(self, handoff: _IncomingHandoff, outcome: HandoffOutcome) -> None:
        request_id = handoff.request.id
        del self._handoffs[request_id]
        self._events.append(HandoffEnded(request_id, outcome))
        if handoff.requested_from is not None:
            self._transfers.closed.append(request_id)
