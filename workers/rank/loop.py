"""The one long loop of a TP rank 0: take commands, step the engine, send its outputs."""

import secrets
import selectors
import time

from ...parallel.mesh import Mesh
from ...parallel.ports import listen_on
from ...parallel.transport import SelectableQueue
from ..engine.engine import Engine
from .connection import Connection
from .profiling import StepProfiler
from .protocol import SECRET_BYTES, Abort, Command, Endpoint, Prefill, Profile, Recall, Submit

_MAX_UNAUTHENTICATED = 64  # connections that have not shown the secret yet
_MAX_TRANSIT_S = 60.0  # a longer one is a difference between two nodes' clocks
_HANDOFF_POLL_PERIOD_S = 0.25  # for their deadlines
_METRICS_PERIOD_S = 1.0


class RankLoop:
    def __init__(self, engine: Engine, mesh: Mesh, host: str, stream_interval: float = 0.0) -> None:
        """While requests only decode, their tokens are sent no more often than every `stream_interval` seconds."""
        self._stream_interval = stream_interval
        self._send_at = 0.0  # outputs may wait until then
        self._is_holding = False
        self._engine = engine
        self._heartbeat = mesh.heartbeat
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._listener = listen_on(host)
        self._drain_signal = SelectableQueue()
        self._selector = selectors.DefaultSelector()
        read_by_the_step = [engine.connector.wakeup_socket, *mesh.wakeup.incoming]
        for sock in filter(None, (self._listener, self._drain_signal.wakeup_socket, *read_by_the_step)):
            self._selector.register(sock, selectors.EVENT_READ)
        self._connections: list[Connection] = []
        self._owners: dict[str, Connection] = {}  # by request id
        self._unanswered: set[str] = set()  # a first token never waits
        self._profilers: list[tuple[Connection, StepProfiler]] = []  # only the first runs
        self._metrics_sent_at = 0.0
        self._draining = False
        engine.kv_cache_manager.watch(self._on_cache_change)
        self.stats = engine.stats()
        self.endpoint = Endpoint(
            host=host,
            port=self._listener.getsockname()[1],
            secret=self._secret,
            input_processor=engine.input_processor,
            fingerprint=engine.fingerprint,
            vocabulary=engine.vocabulary,
            block_hasher=engine.kv_cache_manager.block_hasher,
            is_hybrid=engine.kv_cache_manager.state_manager is not None,
            partner=engine.connector.peer_info,
        )

    def drain(self) -> bool:
        """From any thread: tells every ingress to send no more. Returns whether all that they sent has ended."""
        self._draining = True
        self._drain_signal.wake()
        is_busy = self._owners or self.stats.running or self.stats.waiting
        return not is_busy and all(connection.is_flushed for connection in list(self._connections))

    def run(self) -> None:
        while True:
            self.run_once()

    def run_once(self, idle_timeout: float | None = None) -> None:
        self._poll_sockets(idle_timeout)
        if self._is_holding and self._unanswered:
            self._send_outputs()  # what was held back must not wait for a prefill
        self._step()
        self._is_holding = self._engine.has_work and not self._unanswered and time.monotonic() < self._send_at
        if not self._is_holding:
            self._send_outputs()

    def _poll_sockets(self, timeout: float | None) -> None:
        if self._engine.has_work:
            timeout = 0
        elif self._engine.connector.num_handoffs:
            timeout = min(timeout or _HANDOFF_POLL_PERIOD_S, _HANDOFF_POLL_PERIOD_S)
        with self._heartbeat.resting():
            ready = self._selector.select(timeout)
        for key, events in ready:
            if key.fileobj is self._listener:
                self._accept()
            elif key.fileobj is self._drain_signal.wakeup_socket:
                self._drain_signal.take_all()
            elif events & selectors.EVENT_READ and key.data in self._connections:
                self._read(key.data)

    def _step(self) -> None:
        engine = self._engine
        if self._profilers and engine.has_work:
            _, profiler = self._profilers[0]
            profiler.before_step()
        for output in engine.step():
            if owner := self._owners.get(output.id):  # a prefill replica answers to the decode side alone
                output.merge_into(owner.outputs)
                if output.id in self._unanswered or output.finish:
                    self._unanswered.discard(output.id)
                    self._send_at = 0.0
                if output.finish:
                    self._disown(output.id)
        steps_before = self.stats.steps
        self.stats = engine.stats()
        if self._profilers:
            connection, profiler = self._profilers[0]
            if trace := profiler.after_steps(self.stats.steps - steps_before, is_idle=not engine.has_work):
                connection.traces.append(trace)
                del self._profilers[0]

    def _send_outputs(self) -> None:
        now = time.monotonic()
        self._send_at = now + self._stream_interval
        with_metrics = not self._engine.has_work or now - self._metrics_sent_at > _METRICS_PERIOD_S
        if with_metrics:
            self._metrics_sent_at = now
        for connection in [connection for connection in self._connections if connection.is_authenticated]:
            if with_metrics:
                connection.engine_metrics = self._engine.engine_metrics
            num_other_requests = len(self._owners) - len(connection.request_ids)
            try:
                all_sent = connection.send(self.stats, num_other_requests, self._draining)
                events = selectors.EVENT_READ if all_sent else selectors.EVENT_READ | selectors.EVENT_WRITE
                self._selector.modify(connection.socket, events, connection)
            except OSError:
                self._close(connection)

    def _on_cache_change(self, name: int, is_cached: bool) -> None:
        for connection in self._connections:
            if connection.is_authenticated:
                connection.cache_changes[name] = is_cached

    def _accept(self) -> None:
        unauthenticated = [connection for connection in self._connections if not connection.is_authenticated]
        if len(unauthenticated) >= _MAX_UNAUTHENTICATED:
            self._close(unauthenticated[0])
        sock, _ = self._listener.accept()
        connection = Connection(sock)
        self._connections.append(connection)
        self._selector.register(sock, selectors.EVENT_READ, connection)

    def _read(self, connection: Connection) -> None:
        was_authenticated = connection.is_authenticated
        try:
            commands = connection.receive(self._secret)
        except OSError:
            self._close(connection)
            return
        if connection.is_authenticated and not was_authenticated:  # a new ingress learns all that there is so far
            connection.cache_changes = dict.fromkeys(self._engine.kv_cache_manager.cached_names(), True)
            connection.engine_metrics = self._engine.engine_metrics
        for command in commands:
            self._handle_command(command, connection)

    def _handle_command(self, command: Command, connection: Connection) -> None:
        match command:
            case Submit(requests, sent_at, routes):
                transit_seconds = time.time() - sent_at
                waited = transit_seconds if 0 < transit_seconds < _MAX_TRANSIT_S else 0.0
                for request in requests:
                    self._owners[request.id] = connection
                    self._unanswered.add(request.id)
                    connection.request_ids.add(request.id)
                    self._engine.add(request, waited, routes.get(request.id))
            case Prefill(request, route):
                self._engine.add(request, route=route)
            case Recall(request_ids):
                for request_id in request_ids:
                    self._engine.cancel_handoff(request_id)
            case Abort(request_ids):
                self._abort(request_ids)
            case Profile(num_steps):
                self._stop_profilers(connection)
                if num_steps:
                    self._profilers.append((connection, StepProfiler(num_steps)))

    def _abort(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self._disown(request_id)
            self._engine.abort(request_id)

    def _disown(self, request_id: str) -> None:
        self._unanswered.discard(request_id)
        if owner := self._owners.pop(request_id, None):
            owner.request_ids.discard(request_id)

    def _stop_profilers(self, connection: Connection) -> None:
        for owner, profiler in list(self._profilers):
            if owner is connection:
                profiler.stop()
                self._profilers.remove((owner, profiler))

    def _close(self, connection: Connection) -> None:
        self._abort(list(connection.request_ids))
        self._stop_profilers(connection)
        self._connections.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
