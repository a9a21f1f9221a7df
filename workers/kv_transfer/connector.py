"""A replica's part in hand-offs, as its engine sees it. It runs on TP rank 0, between steps."""

import socket
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import Draft, StepResult, Transfers
from ..scheduler.grammar_queue import Intake
from ..scheduler.scheduler import Chunk, Scheduler
from .messages import Cancel, Message, Partner, Route
from .worker import Dock


class Side:
    """As it stands, that of a replica which both prefills and decodes, and so has no part."""

    card: Partner | None = None
    bell: socket.socket | None = None  # readable when a message has come

    def __init__(self, intake: Intake, scheduler: Scheduler) -> None:
        self.intake, self._scheduler = intake, scheduler
        self.transfers = Transfers([], [], [])  # for the next step to carry out

    @property
    def open_handoffs(self) -> int:
        return 0

    def take_transfers(self) -> Transfers:
        transfers, self.transfers = self.transfers, Transfers([], [], [])
        return transfers

    def add(self, request: Request, waited: float, route: Route | None) -> None:
        self.intake.add(request, waited)

    def cancel(self, request_id: str) -> None:
        """Give up its hand-off, if it has one, and tell the other side."""

    def advance(self) -> list[RequestUpdate]:
        """First in each step, and a few times a second while any hand-off is open. It may add and end requests."""
        return []

    def ship(self) -> None:
        """Just before each step is scheduled. It must add no request."""

    def scheduled(self, chunks: list[Chunk], drafts: list[Draft]) -> list[Draft]:
        """Returns the drafts that the step is to have."""
        return drafts

    def committed(self, chunks: list[Chunk], result: StepResult, updates: list[RequestUpdate]) -> list[RequestUpdate]:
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


class PairedSide(Side, ABC):
    """What the prefill and the decode side have in common."""

    card: Partner

    def __init__(self, intake: Intake, scheduler: Scheduler, dock: Dock) -> None:
        super().__init__(intake, scheduler)
        self.card, self.bell, self._dock = dock.card, dock.mailbox.bell, dock
        self._block_size = scheduler.allocator.block_size

    def _read_mail(self) -> None:
        for message in self._dock.mailbox.take():
            self._hear(message)

    @abstractmethod
    def _hear(self, message: Message) -> None: ...

    def _tell(self, handoff: Handoff, message: Message) -> None:
        def note(delivered: bool) -> None:
            if not delivered and not isinstance(message, Cancel):
                self._dock.mailbox.put(Cancel(message.id))

        self._dock.post.send(handoff.route.partner.addresses[0], message, note)
