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
        self.is_authenticated = False
        self.request_ids: set[str] = set()  # of those that came this way and have not ended
        # For the next frame. These are merged while the reader is behind.
        self.outputs: dict[str, RequestUpdate] = {}
        self.cache_changes: dict[int, bool] = {}
        self.traces: list[bytes] = []
        self.engine_metrics: EngineMetrics | None = None
        self._sent_state: tuple[EngineStats, int, bool] | None = None
        self._repeats = Repeats()
        self._read_buffer = bytearray()
        self._write_buffer = memoryview(b"")

    @property
    def is_flushed(self) -> bool:
        return not (self._write_buffer or self.outputs)

    def receive(self, secret: bytes) -> list[Command]:
        data = self.socket.recv(1 << 22)
        if not data:
            raise ConnectionError("closed")
        buffer = self._read_buffer
        buffer += data
        if not self.is_authenticated and len(buffer) >= SECRET_BYTES:
            if not hmac.compare_digest(buffer[:SECRET_BYTES], secret):
                raise ConnectionError("wrong secret")
            self.is_authenticated = True
            del buffer[:SECRET_BYTES]
        commands = []
        while self.is_authenticated and len(buffer) >= HEADER.size:
            (body_size,) = HEADER.unpack_from(buffer)
            end = HEADER.size + body_size
            if len(buffer) < end:
                break
            command = decode_command(buffer[HEADER.size : end])
            commands.append(unpack(command, self._repeats))
            del buffer[:end]
        return commands

    def send(self, stats: EngineStats, num_other_requests: int, draining: bool) -> bool:
        """Returns whether all was sent."""
        state = (stats, num_other_requests, draining)
        while self._write_buffer or self._has_news(state):
            if not self._write_buffer:
                self._write_buffer = memoryview(frame(self._take_news(state)))
            try:
                num_sent = self.socket.send(self._write_buffer)
            except BlockingIOError:
                return False
            self._write_buffer = self._write_buffer[num_sent:]
        return True

    def _has_news(self, state: tuple[EngineStats, int, bool]) -> bool:
        if self.outputs or self.cache_changes or self.traces or self.engine_metrics:
            return True
        return state != self._sent_state

    def _take_news(self, state: tuple[EngineStats, int, bool]) -> EngineOutputs:
        news = EngineOutputs(list(self.outputs.values()), *state, self.cache_changes, self.engine_metrics, self.traces)
        self._sent_state = state
        self.outputs = {}
        self.cache_changes = {}
        self.engine_metrics = None
        self.traces = []
        return news
