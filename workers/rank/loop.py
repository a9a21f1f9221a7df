"""The one long loop of a TP rank 0: take commands, step the engine, report."""

import secrets
import selectors
import time

from ...parallel.mesh import Mesh
from ...parallel.ports import listen_on
from ...parallel.transport import SelectableQueue
from ..core.block_hasher import short_name
from ..engine.engine import Engine
from .connection import Connection
from .profiling import Profiling
from .protocol import SECRET_BYTES, Abort, Command, Endpoint, Prefill, Profile, Recall, Submit

_MAX_STRANGERS = 64  # connections that have not shown the secret yet
_MAX_TRANSIT_S = 60.0  # a longer one is a difference between two nodes' clocks
_HANDOFF_PERIOD_S = 0.25  # between looks at their deadlines
_METRICS_PERIOD_S = 1.0


class RankLoop:
    def __init__(self, engine: Engine, mesh: Mesh, host: str) -> None:
        self._engine = engine
        self._heartbeat = mesh.heartbeat
        self._secret = secrets.token_bytes(SECRET_BYTES)
        self._listener = listen_on(host)
        self._alarm = SelectableQueue()
        self._selector = selectors.DefaultSelector()
        wakeup_sockets = [
            self._alarm.wakeup_socket,
            engine.connector.wakeup_socket,
            *mesh.wakeup.incoming,
        ]  # the engine's step reads the last two
        for sock in filter(None, (self._listener, *wakeup_sockets)):
            self._selector.register(sock, selectors.EVENT_READ)
        self._connections: list[Connection] = []
        self._owners: dict[str, Connection] = {}
        self._profiles: list[tuple[Connection, Profiling]] = []
        self._tallied_at = 0.0
        self._draining = False
        engine.kv_cache_manager.pool.on_change = self._note_cached
        self.stats = engine.stats()
        self.endpoint = Endpoint(
            host,
            self._listener.getsockname()[1],
            self._secret,
            engine.rules,
            engine.fingerprint,
            engine.vocabulary,
            engine.kv_cache_manager.block_hasher,
            engine.connector.peer_info,
        )

    def drain(self) -> bool:
        """From any thread: tell every ingress to send no more. Returns whether all that they sent has ended."""
        self._draining = True
        self._alarm.put(None)
        busy = self._owners or self.stats.running or self.stats.waiting
        return not busy and all(connection.flushed for connection in list(self._connections))

    def run(self) -> None:
        while True:
            self.turn()

    def turn(self, idle_timeout: float | None = None) -> None:
        engine = self._engine
        if engine.connector.num_handoffs:
            idle_timeout = min(idle_timeout or _HANDOFF_PERIOD_S, _HANDOFF_PERIOD_S)
        with self._heartbeat.resting():
            ready = self._selector.select(0 if engine.has_work else idle_timeout)
        for key, events in ready:
            if key.fileobj is self._listener:
                self._accept()
            elif key.fileobj is self._alarm.wakeup_socket:
                self._alarm.take_all()
            elif events & selectors.EVENT_READ and key.data in self._connections:
                self._read(key.data)
        self._step()
        self._report()

    def _step(self) -> None:
        if self._profiles and self._engine.has_work:
            self._profiles[0][1].before_step()
        for update in self._engine.step():
            if owner := self._owners.get(update.id):  # a prefill replica answers to the decode side alone
                update.merge_into(owner.updates)
                if update.finish:
                    self._disown(update.id)
        before = self.stats
        self.stats = self._engine.stats()
        for connection, profiling in self._profiles[:1]:
            if trace := profiling.after_steps(self.stats.steps - before.steps, idle=not self._engine.has_work):
                connection.traces.append(trace)
                del self._profiles[0]

    def _report(self) -> None:
        if tallying := not self._engine.has_work or time.monotonic() - self._tallied_at > _METRICS_PERIOD_S:
            self._tallied_at = time.monotonic()
        for connection in [connection for connection in self._connections if connection.trusted]:
            connection.engine_metrics = self._engine.engine_metrics if tallying else connection.engine_metrics
            try:
                done = connection.send(self.stats, len(self._owners) - len(connection.requests), self._draining)
                events = selectors.EVENT_READ | (0 if done else selectors.EVENT_WRITE)
                self._selector.modify(connection.socket, events, connection)
            except OSError:
                self._drop(connection)

    def _note_cached(self, digest: bytes, cached: bool) -> None:
        for connection in self._connections:
            if connection.trusted:
                connection.cached[short_name(digest)] = cached

    def _accept(self) -> None:
        strangers = [connection for connection in self._connections if not connection.trusted]
        if len(strangers) >= _MAX_STRANGERS:
            self._drop(strangers[0])
        connection = Connection(self._listener.accept()[0])
        self._connections.append(connection)
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _read(self, connection: Connection) -> None:
        was_trusted = connection.trusted
        try:
            commands = connection.receive(self._secret)
        except OSError:
            self._drop(connection)
            return
        if connection.trusted and not was_trusted:
            connection.cached = dict.fromkeys(map(short_name, self._engine.kv_cache_manager.pool.hashes), True)
            connection.engine_metrics = self._engine.engine_metrics
        for command in commands:
            self._obey(command, connection)

    def _obey(self, command: Command, connection: Connection) -> None:
        match command:
            case Submit(requests, sent_at, routes):
                waited = transit if 0 < (transit := time.time() - sent_at) < _MAX_TRANSIT_S else 0.0
                for request in requests:
                    self._owners[request.id] = connection
                    connection.requests.add(request.id)
                    self._engine.add(request, waited, routes.get(request.id))
            case Prefill(request, route):
                self._engine.add(request, route=route)
            case Recall(ids):
                for request_id in ids:
                    self._engine.cancel_handoff(request_id)
            case Abort(ids):
                self._abort(ids)
            case Profile(steps):
                self._stop_profiles(connection)
                self._profiles += [(connection, Profiling(steps))] if steps else []

    def _abort(self, ids: list[str]) -> None:
        for request_id in ids:
            self._disown(request_id)
            self._engine.abort(request_id)

    def _disown(self, request_id: str) -> None:
        if owner := self._owners.pop(request_id, None):
            owner.requests.discard(request_id)

    def _stop_profiles(self, connection: Connection) -> None:
        for entry in [entry for entry in self._profiles if entry[0] is connection]:
            entry[1].stop()
            self._profiles.remove(entry)

    def _drop(self, connection: Connection) -> None:
        self._abort(list(connection.requests))
        self._stop_profiles(connection)
        self._connections.remove(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
