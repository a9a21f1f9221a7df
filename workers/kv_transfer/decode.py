"""The decode side: holds blocks for a request, takes in its KV, and computes what does not come."""

import logging
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import DraftPlan
from ..scheduler.grammar_queue import GrammarQueue
from ..scheduler.scheduler import ScheduledSequence, Scheduler
from ..scheduler.sequence import Sequence
from .connector import Handoff, PairedConnector
from .messages import Cancel, ChunkReceived, FirstToken, KVRequest, Message, Reserve, Route, TransferDone
from .worker import KVConnectorWorker

logger = logging.getLogger(__name__)

_EARLY_MAIL_S = 10  # the prefill side may speak of a request before the ingress has


@dataclass(kw_only=True)
class _Wait(Handoff):
    arrived_at: float
    queued: bool = False
    needless: bool = False
    ordered_from: int | None = None  # the tokens that were cached
    landed: Counter[ChunkReceived] = field(default_factory=Counter)
    first: FirstToken | None = None
    baton: TransferDone | None = None


class DecodeConnector(PairedConnector):
    def __init__(self, grammar_queue: GrammarQueue, scheduler: Scheduler, kv_worker: KVConnectorWorker) -> None:
        super().__init__(grammar_queue, scheduler, kv_worker)
        self._waits: dict[str, _Wait] = {}
        self._early: list[tuple[float, Message]] = []

    @property
    def open_handoffs(self) -> int:
        return len(self._waits)

    def add(self, request: Request, waited: float, route: Route | None) -> None:
        if route is None or not self.card.can_share(route.partner, len(request.prompt)):
            self.grammar_queue.add(request, waited)
            return
        wait = self._waits[request.id] = _Wait(request=request, route=route, arrived_at=time.monotonic() - waited)
        if route.entrance == "decode" and all(other.queued for other in self._relatives_of(wait)):
            self._queue(wait)
        early = self._early
        self._early = []
        for at, message in early:
            self._hear(message, at)

    def cancel(self, request_id: str) -> None:
        """The request goes on here, with what has come so far."""
        if wait := self._waits.get(request_id):
            self._queue(wait)
            if wait.ordered_from is not None or wait.route.entrance == "prefill":
                self._tell(wait, Cancel(request_id))
            self._close(wait, "not_needed" if wait.needless else "given_up")

    def advance(self) -> list[RequestUpdate]:
        self._read_mail()
        updates = list[RequestUpdate]()
        imported = 0
        for request_id, wait in list(self._waits.items()):
            if (sequence := self._scheduler.find(request_id)) is None:
                if wait.overdue or (wait.queued and request_id not in self.grammar_queue):
                    self.cancel(request_id)
                continue
            if wait.first and not sequence.has_output and sequence.awaits_from is not None:
                updates.append(self._scheduler.commit_first(sequence, wait.first.update))
            if sequence.ended:
                self._tell(wait, Cancel(request_id))
                self._close(wait, "ended_at_first_token")
            elif not sequence.parked:
                wait.heard_at = time.monotonic()  # it waits for this side's blocks, as any request may
            elif wait.overdue:
                logger.warning("the hand-off of request %s is overdue, so its prompt is computed here", request_id)
                self.cancel(request_id)
            else:
                imported += self._take_in(wait, sequence, self._kv_worker.piece_blocks - imported)
        return updates

    def scheduled(self, chunks: list[ScheduledSequence], drafts: list[DraftPlan]) -> list[DraftPlan]:
        """Orders go out before the step, so that the prefill side need not wait for it."""
        for request_id, wait in list(self._waits.items()):
            if (sequence := self._scheduler.find(request_id)) is None:
                continue
            if sequence.awaits_from is None:  # it was mostly cached, or has been preempted
                wait.needless = wait.ordered_from is None
                self.cancel(request_id)
            elif sequence.parked and wait.ordered_from is None:
                wait.ordered_from = sequence.num_computed_tokens
                wait.heard_at = time.monotonic()
                route = replace(wait.route, partner=self.card)
                self._tell(wait, KVRequest(wait.request, route, sequence.num_computed_tokens // self._block_size))
        return drafts

    def _hear(self, message: Message, at: float | None = None) -> None:
        now = time.monotonic()
        if (wait := self._waits.get(message.id)) is None:
            if isinstance(message, ChunkReceived):
                self.transfers.closed.append(message.id)
            else:
                self._early = [one for one in (*self._early, (at or now, message)) if now - one[0] < _EARLY_MAIL_S]
            return
        wait.heard_at = now
        if isinstance(message, Reserve):
            self._queue(wait)
        elif isinstance(message, ChunkReceived):
            wait.landed[message] += 1
        elif isinstance(message, FirstToken):
            wait.first = message
        elif isinstance(message, TransferDone):
            wait.baton = message
        else:
            self.cancel(message.id)

    def _queue(self, wait: _Wait) -> None:
        """The other samples of its prompt go in behind it, and take their KV from it."""
        for one in (wait, *self._relatives_of(wait)):
            if not one.queued:
                one.queued = True
                self.grammar_queue.add(one.request, time.monotonic() - one.arrived_at, one.route.min_tokens)

    def _relatives_of(self, wait: _Wait) -> list[_Wait]:
        parent_id = wait.request.parent_id
        return (
            [one for one in self._waits.values() if one.request.parent_id == parent_id and one is not wait]
            if parent_id
            else []
        )

    def _take_in(self, wait: _Wait, sequence: Sequence, room: int) -> int:
        """Pieces that every rank has, in order, and no more in a step than it will hardly notice."""
        length = len(wait.request.prompt)
        blocks = 0
        for piece in sorted(wait.landed, key=lambda piece: piece.first_block):
            if (
                wait.landed[piece] < piece.parcels
                or piece.first_block * self._block_size != sequence.num_computed_tokens
            ):
                break
            end = piece.first_block + piece.blocks
            # Until its first token is here, it may yet have to compute the prompt's last row, or all their scores.
            if (end * self._block_size >= length and not sequence.has_output) or sequence.unscored:
                break
            if blocks >= room or not self._kv_worker.has_chunk(piece.id, piece.first_block):
                break
            self.transfers.imports.append((piece.id, piece.first_block, sequence.blocks[piece.first_block : end]))
            self._scheduler.note_imported(sequence, min(end * self._block_size, length))
            del wait.landed[piece]
            blocks = blocks + piece.blocks
            wait.heard_at = time.monotonic()
        if wait.baton and sequence.num_computed_tokens == length:
            self._scheduler.take_over(sequence, wait.ordered_from or 0, wait.baton.drafted, wait.baton.drafts)
            self._close(wait, "done")
        return blocks

    def _close(self, wait: _Wait, outcome: str) -> None:
        self._scheduler.engine_metrics.count_handoff(outcome)
        del self._waits[wait.request.id]
        self.grammar_queue.stop_awaiting(wait.request.id)
        if wait.ordered_from is not None:
            self.transfers.closed.append(wait.request.id)
