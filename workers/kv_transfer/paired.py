"""What the prefill and the decode connector have in common."""

import socket
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..core.request import Request
from ..core.scheduler_output import KVTransfers
from ..scheduler.kv_events import KVEvent
from .connector import SchedulerView
from .messages import Cancel, Message, PeerInfo, Route
from .worker import KVConnectorWorker


@dataclass(kw_only=True)
class Handoff:
    request: Request
    route: Route
    progressed_at: float = field(init=False)

    def __post_init__(self) -> None:
        self.record_progress()

    def record_progress(self) -> None:
        self.progressed_at = time.monotonic()

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() - self.progressed_at > self.route.timeout


HandoffT = TypeVar("HandoffT", bound=Handoff)


class PairedConnector(ABC, Generic[HandoffT]):
    def __init__(self, scheduler: SchedulerView, worker: KVConnectorWorker, block_size: int) -> None:
        self.peer_info: PeerInfo | None = worker.peer_info
        self.wakeup_socket: socket.socket | None = worker.inbox.wakeup_socket
        self._scheduler = scheduler
        self._worker = worker
        self._block_size = block_size
        self._handoffs: dict[str, HandoffT] = {}
        self._events: list[KVEvent] = []  # for the next answer
        self._transfers = KVTransfers([], [], [])  # for the next step

    @property
    def num_handoffs(self) -> int:
        return len(self._handoffs)

    @property
    def has_transfers(self) -> bool:
        return any(self._transfers)

    def cancel(self, request_id: str) -> list[KVEvent]:
        if handoff := self._handoffs.get(request_id):
            self._give_up(handoff)
        return self._take_events()

    def poll(self) -> list[KVEvent]:
        for message in self._worker.inbox.take_all():
            self._on_message(message)
        for handoff in list(self._handoffs.values()):
            if self._events:  # what the scheduler shows is out of date until it has applied them
                break
            self._advance(handoff)
        return self._take_events()

    def build_meta(self) -> KVTransfers:
        transfers = self._transfers
        self._transfers = KVTransfers([], [], [])
        return transfers

    @abstractmethod
    def _on_message(self, message: Message) -> None: ...

    @abstractmethod
    def _advance(self, handoff: HandoffT) -> None:
        """Does what the state of the request's sequence now allows."""

    @abstractmethod
    def _give_up(self, handoff: HandoffT) -> None: ...

    def _take_events(self) -> list[KVEvent]:
        events = self._events
        self._events = []
        return events

    def _send(self, handoff: Handoff, message: Message) -> None:
        """A message that cannot be delivered counts as a cancel from the other side."""

        def on_done(delivered: bool) -> None:
            if not delivered and not isinstance(message, Cancel):
                self._worker.inbox.put(Cancel(message.id))

        self._worker.transport.send(handoff.route.partner.leader, message, on_done)
