"""A replica's part in hand-offs, as its engine sees it. It runs on TP rank 0, between steps."""

import socket
from typing import Protocol

from ..core.outputs import RequestUpdate
from ..core.request import Request
from ..core.scheduler_output import NO_DRAFTS, DraftPlan, KVTransfers, ModelRunnerOutput
from ..scheduler.kv_events import Admit, KVEvent
from ..scheduler.sequence import ScheduledSequence, Sequence
from .messages import PeerInfo, Route


class SchedulerView(Protocol):
    """All that a connector sees of the scheduler. It reads sequences, and never writes to one."""

    def has_request(self, request_id: str) -> bool: ...

    def get_sequence(self, request_id: str) -> Sequence | None: ...


class KVConnector(Protocol):
    """It answers with events, which the scheduler must apply before the connector is called again."""

    peer_info: PeerInfo | None
    wakeup_socket: socket.socket | None  # readable when there is a reason to poll

    @property
    def num_handoffs(self) -> int:
        """Those that are open. While there are any, poll a few times a second, for their deadlines."""

    @property
    def has_transfers(self) -> bool:
        """Whether `build_meta` has work for a step, even one that computes nothing."""

    def add(self, request: Request, waited: float, route: Route | None) -> list[KVEvent]:
        """Every request comes this way, and is admitted now or later."""

    def cancel(self, request_id: str) -> list[KVEvent]:
        """Gives up the request's hand-off, if it has one, and tells the other side."""

    def poll(self) -> list[KVEvent]:
        """Reads the other side's messages and moves the hand-offs on. Call it until it returns nothing."""

    def plan_drafts(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        """The drafter's work on a replica that has no speculation controller."""

    def build_meta(self) -> KVTransfers:
        """Once a step is scheduled: what travels in its `SchedulerOutput` to each `KVConnectorWorker.start`."""

    def on_step_done(
        self, scheduled: list[ScheduledSequence], runner_output: ModelRunnerOutput, outputs: list[RequestUpdate]
    ) -> list[KVEvent]:
        """After the step's commit, which gave `outputs`."""


class NullConnector:
    """That of a replica which both prefills and decodes."""

    peer_info: PeerInfo | None = None
    wakeup_socket: socket.socket | None = None
    num_handoffs = 0
    has_transfers = False

    def add(self, request: Request, waited: float, route: Route | None) -> list[KVEvent]:
        return [Admit(request, waited)]

    def cancel(self, request_id: str) -> list[KVEvent]:
        return []

    def poll(self) -> list[KVEvent]:
        return []

    def plan_drafts(self, scheduled: list[ScheduledSequence]) -> list[DraftPlan]:
        return [NO_DRAFTS] * len(scheduled)

    def build_meta(self) -> KVTransfers:
        return KVTransfers([], [], [])

    def on_step_done(
        self, scheduled: list[ScheduledSequence], runner_output: ModelRunnerOutput, outputs: list[RequestUpdate]
    ) -> list[KVEvent]:
        return []
