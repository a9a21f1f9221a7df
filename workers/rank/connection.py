"""A rank's end of its connection to one ingress. It never waits for the reader."""

import hmac
import socket

from ..core.metrics import EngineMetrics
from ..core.outputs import EngineStats, RequestUpdate
from .protocol import HEADER, SECRET_BYTES, Command, EngineOutputs, decode_command, frame, unpack
from .repeats import Repeats


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.trusted = False
        self.requests: set[str] = set()  # that came this way and have not ended
        # All these are merged while the reader is behind.
        self.updates: dict[str, RequestUpdate] = {}
        self.cached: dict[int, bool] = {}
        self.traces: list[bytes] = []
        self.engine_metrics: EngineMetrics | None = None
        self._reported: tuple[EngineStats, int, bool] | None = None
        self._repeats = Repeats()
        self._inbox = bytearray()
        self._outbox = memoryview(b"")

    @property
    def flushed(self) -> bool:
        return not (self._outbox or self.updates)

    def receive(self, secret: bytes) -> list[Command]:
        data = self.socket.recv(1 << 22)
        if not data:
            raise ConnectionError("closed")
        self._inbox += data
        if not self.trusted and len(self._inbox) >= SECRET_BYTES:
            if not hmac.compare_digest(self._inbox[:SECRET_BYTES], secret):
                raise ConnectionError("wrong secret")
            self.trusted = True
            del self._inbox[:SECRET_BYTES]
        commands = []
        while self.trusted and len(self._inbox) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                break
            command = decode_command(self._inbox[HEADER.size : end])
            commands.append(unpack(command, self._repeats))
            del self._inbox[:end]
        return commands

    def send(self, stats: EngineStats, others: int, draining: bool) -> bool:
        """Returns whether all was sent."""
        state = stats, others, draining
        while (
            self._outbox or self.updates or self.cached or self.traces or self.engine_metrics or state != self._reported
        ):
            if not self._outbox:
                report = EngineOutputs(
                    list(self.updates.values()), *state, self.cached, self.engine_metrics, self.traces
                )
                self._outbox = memoryview(frame(report))
                self._reported = state
                self.updates = {}
                self.cached = {}
                self.engine_metrics = None
                self.traces = []
            try:
                self._outbox = self._outbox[self.socket.send(self._outbox) :]
            except BlockingIOError:
                return False
        return True
