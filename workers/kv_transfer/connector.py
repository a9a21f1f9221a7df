"""A replica's part in hand-offs, as its engine sees it. It runs on TP rank 0, between steps."""

import socket
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import DraftPlan, KVTransfers, ModelRunnerOutput
from ..scheduler.grammar_queue import GrammarQueue
from ..scheduler.scheduler import ScheduledSequence, Scheduler
from .messages import Cancel, Message, PeerInfo, Route
from .worker import KVConnectorWorker


class KVConnector:
    """As it stands, that of a replica which both prefills and decodes, and so has no part."""

    card: PeerInfo | None = None
    wakeup_socket: socket.socket | None = None  # readable when a message has come

    def __init__(self, grammar_queue: GrammarQueue, scheduler: Scheduler) -> None:
        self.grammar_queue = grammar_queue
        self._scheduler = scheduler
        self.transfers = KVTransfers([], [], [])  # for the next step to carry out

    @property
    def open_handoffs(self) -> int:
        return 0

    def take_transfers(self) -> KVTransfers:
        transfers = self.transfers
        self.transfers = KVTransfers([], [], [])
        return transfers

    def add(self, request: Request, waited: float, route: Route | None) -> None:
        self.grammar_queue.add(request, waited)

    def cancel(self, request_id: str) -> None:
        """Give up its hand-off, if it has one, and tell the other side."""

    def advance(self) -> list[RequestUpdate]:
        """First in each step, and a few times a second while any hand-off is open. It may add and end requests."""
        return []

    def ship(self) -> None:
        """Just before each step is scheduled. It must add no request."""

    def scheduled(self, chunks: list[ScheduledSequence], drafts: list[DraftPlan]) -> list[DraftPlan]:
        """Returns the drafts that the step is to have."""
        return drafts

    def committed(
        self, chunks: list[ScheduledSequence], result: ModelRunnerOutput, updates: list[RequestUpdate]
    ) -> list[RequestUpdate]:
        """Returns the updates that are for the ingress."""
        return updates


@dataclass(kw_only=True)
class Handoff:
    request: Request
    route: Route
    heard_at: float = field(default_factory=time.monotonic)  # of its last progress

    @property
    def overdue(self) -> bool:
        return time.monotonic() - self.heard_at > self.route.timeout


class PairedConnector(KVConnector, ABC):
    """What the prefill and the decode side have in common."""

    card: PeerInfo

    def __init__(self, grammar_queue: GrammarQueue, scheduler: Scheduler, kv_worker: KVConnectorWorker) -> None:
        super().__init__(grammar_queue, scheduler)
        self.card = kv_worker.card
        self.wakeup_socket = kv_worker.mailbox.wakeup_socket
        self._kv_worker = kv_worker
        self._block_size = scheduler.kv_cache_manager.block_size

    def _read_mail(self) -> None:
        for message in self._kv_worker.mailbox.take_all():
            self._hear(message)

    @abstractmethod
    def _hear(self, message: Message) -> None: ...

    def _tell(self, handoff: Handoff, message: Message) -> None:
        def note(delivered: bool) -> None:
            if not delivered and not isinstance(message, Cancel):
                self._kv_worker.mailbox.put(Cancel(message.id))

        self._kv_worker.transport.send(handoff.route.partner.addresses[0], message, note)
