"""The ingress's end of the channel to an engine replica. It outlives the replica, and reconnects to the next."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

from ..workers.channel import HEADER, Abort, Endpoint, Report, Submit, decode_report, frame
from ..workers.errors import InvalidRequest
from ..workers.outputs import EngineStats, RequestUpdate
from ..workers.request import Request

logger = logging.getLogger(__name__)
_RETRY_S = 0.5


class QueueFull(Exception):
    pass


class ReplicaUnavailable(Exception):
    pass


class Inbox:
    """Updates for the requests of one HTTP call, merged while its reader is behind."""

    def __init__(self) -> None:
        self._updates: dict[str, RequestUpdate] = {}
        self._arrived = asyncio.Event()
        self._lost = False

    def put(self, update: RequestUpdate) -> None:
        update.merge_into(self._updates)
        self._arrived.set()

    def lose(self) -> None:
        self._lost = True
        self._arrived.set()

    async def take(self) -> list[RequestUpdate]:
        while not self._updates:
            if self._lost:
                raise ReplicaUnavailable("the engine stopped during the request, and is being restarted")
            self._arrived.clear()
            await self._arrived.wait()
        updates, self._updates = self._updates, {}
        return list(updates.values())


class ReplicaClient:
    endpoint: Endpoint
    _stats: EngineStats

    def __init__(self, locate: Callable[[], Awaitable[tuple[str, Endpoint]]], max_queued: int) -> None:
        self._locate, self._max_queued = locate, max_queued
        self._writer: asyncio.StreamWriter | None = None
        self._inboxes: dict[str, Inbox] = {}
        self._connected = asyncio.Event()
        self._replica_id = ""
        self._last_step_at = time.monotonic()
        self._recent_steps: deque[tuple[float, int]] = deque()

    async def connect(self) -> None:
        self._task = asyncio.create_task(self._stay_connected())
        await self._connected.wait()

    @property
    def ready(self) -> bool:
        return self._writer is not None

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[Inbox]:
        """Whatever has not finished when the block ends is aborted."""
        if self._writer is None:
            raise ReplicaUnavailable("the engine is being restarted")
        capacity = self.endpoint.rules.max_num_seqs + self._max_queued
        if len(requests) > capacity:
            raise InvalidRequest("n", f"the call has {len(requests)} choices, and this server holds {capacity} at once")
        if len(self._inboxes) + len(requests) > capacity:
            raise QueueFull("the server's queue is full; try again shortly")
        inbox = Inbox()
        self._writer.write(frame(Submit(requests, time.time())))
        self._inboxes |= {request.id: inbox for request in requests}
        try:
            yield inbox
        finally:
            unfinished = [request.id for request in requests if self._inboxes.pop(request.id, None)]
            if unfinished and self._writer is not None:
                self._writer.write(frame(Abort(unfinished)))

    def status(self) -> dict[str, Any]:
        """From the last report, so it answers while the rank hangs."""
        stats, now = self._stats, time.monotonic()
        return {
            "id": self._replica_id,
            "role": "mixed",
            "state": "ready" if self.ready else "restarting",
            "last_step_age_s": round(now - self._last_step_at, 3),
            "running": stats.running,
            "waiting": max(stats.waiting, len(self._inboxes) - stats.running),
            "kv_blocks_total": stats.kv_blocks_total,
            "kv_blocks_used": stats.kv_blocks_used,
            "kv_blocks_cached": stats.kv_blocks_cached,
            "preemptions": stats.preemptions,
            "step_latency_ms": round(stats.last_step.total, 3),
            "step_phases_ms": {phase: round(ms, 3) for phase, ms in asdict(stats.last_step).items()},
            "steps_per_minute": sum(steps for at, steps in self._recent_steps if at > now - 60),
            "ranks": [{"tp_rank": 0, "dp_rank": 0, "node_id": self.endpoint.node_id, "pid": self.endpoint.pid}],
        }

    async def _stay_connected(self) -> None:
        while True:
            try:
                await self._relay(*await self._locate())
            except Exception as error:
                if self._writer is not None:
                    logger.error("lost the engine replica %s: %r", self._replica_id, error)
            self._writer = None
            for inbox in self._inboxes.values():
                inbox.lose()
            self._inboxes.clear()
            await asyncio.sleep(_RETRY_S)

    async def _relay(self, replica_id: str, endpoint: Endpoint) -> None:
        reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
        try:
            writer.write(endpoint.secret)
            self._stats = (await _read_report(reader)).stats
            self._replica_id, self.endpoint, self._writer = replica_id, endpoint, writer
            self._connected.set()
            while True:
                self._dispatch(await _read_report(reader))
        finally:
            writer.close()

    def _dispatch(self, report: Report) -> None:
        for update in report.updates:
            if inbox := self._inboxes.get(update.id):
                inbox.put(update)
                if update.finish:
                    del self._inboxes[update.id]
        if steps := report.stats.steps - self._stats.steps:
            self._last_step_at = time.monotonic()
            self._recent_steps.append((self._last_step_at, steps))
            while self._recent_steps[0][0] < self._last_step_at - 60:
                self._recent_steps.popleft()
        self._stats = report.stats


async def _read_report(reader: asyncio.StreamReader) -> Report:
    (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
    return decode_report(await reader.readexactly(size))
