"""The ingress's connection to one TP rank 0, and what it knows of that rank from its last report."""

import asyncio
import socket
import time
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ...workers.core.block_hasher import checkpoint_name
from ...workers.core.metrics import EngineMetrics
from ...workers.core.outputs import EngineStats, RequestUpdate
from ...workers.core.request import Request
from ...workers.kv_transfer.messages import Route
from ...workers.rank.protocol import (
    HEADER,
    Abort,
    Command,
    Endpoint,
    EngineOutputs,
    Profile,
    Submit,
    decode_outputs,
    frame,
    pack,
)
from ...workers.rank.repeats import Repeats

_SUMMED = ("running", "waiting", "kv_blocks_total", "kv_blocks_used", "kv_blocks_cached", "preemptions")
_STEP_RATE = 0.1
MOST_BLOCKS = 2048  # of a prompt to name, which takes a few milliseconds


def num_seqs_of(request: Request) -> int:
    """The requests of one beam search come and go together, so the first stands for all its beams."""
    if request.beams is None:
        return 1
    return 0 if request.beams.place else request.beams.width


class _PendingPrefill(NamedTuple):
    tokens: int
    blocks: list[int]


class RankClient:
    stats: EngineStats

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        self.engine_metrics = EngineMetrics()
        self.draining = False
        self.unfinished: dict[str, int] = {}  # the sequences of each request
        self.last_step_at = time.monotonic()
        self.step_ms = 0.0
        self.last_miss_at = 0.0
        self._num_other_requests = 0  # requests from other ingresses
        self._cached: set[int] = set()
        self._pending_prefills: dict[str, _PendingPrefill] = {}  # prompts that it was sent and has yet to compute
        self._pending_blocks: Counter[int] = Counter()  # their blocks
        self._trace: asyncio.Future[bytes] | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._repeats = Repeats()
        self._recent_steps: deque[tuple[float, int]] = deque()

    @property
    def load(self) -> int:
        return sum(self.unfinished.values()) + self._num_other_requests

    @property
    def backlog_tokens(self) -> int:
        return max(self.stats.backlog_tokens, sum(pending.tokens for pending in self._pending_prefills.values()))

    @property
    def is_profiling(self) -> bool:
        return self._trace is not None

    def cached_blocks(self, blocks: list[int]) -> int:
        """How many of a prompt's first blocks it has, or soon will."""
        missing = (
            at for at, block in enumerate(blocks) if block not in self._cached and block not in self._pending_blocks
        )
        count = next(missing, len(blocks))
        # Where a prompt has more blocks than were named, its checkpoints cannot be seen.
        while self.endpoint.is_hybrid and 0 < count < MOST_BLOCKS:
            if checkpoint_name(blocks[count - 1]) in self._cached:
                break
            count -= 1
        return count

    def expect(self, request_id: str, tokens: int, blocks: list[int]) -> None:
        """It is about to compute so many tokens, which fill these blocks."""
        self._pending_prefills[request_id] = _PendingPrefill(tokens, blocks)
        self._pending_blocks.update(blocks)
        if blocks:
            self.last_miss_at = time.monotonic()

    def forget(self, request_id: str) -> None:
        self.unfinished.pop(request_id, None)
        self._end_prefill(request_id)

    async def open(self) -> None:
        self._reader, self._writer = await asyncio.open_connection(self.endpoint.host, self.endpoint.port)
        self._repeats = Repeats()  # the rank's end of a new connection remembers nothing
        _keep_alive(self._writer.get_extra_info("socket"))
        self._writer.write(self.endpoint.secret)
        outputs = await self._read()
        self.stats = outputs.stats
        self._apply_outputs(outputs)

    def close(self) -> None:
        """The rank, if it lives, aborts the requests that came this way."""
        if self._writer:
            self._writer.transport.abort()

    def send(self, command: Command) -> None:
        if not self._writer or self._writer.is_closing():  # `relay` is about to fail
            return
        try:
            self._writer.write(frame(pack(command, self._repeats)))
        except Exception:
            self._repeats = Repeats()  # no later request may lean on one that the rank never got
            raise

    def submit(self, requests: list[Request], routes: dict[str, Route]) -> None:
        self.unfinished |= {request.id: num_seqs_of(request) for request in requests}
        self.send(Submit(requests, time.time(), routes))

    def abort(self, ids: list[str]) -> None:
        for request_id in ids:
            self.forget(request_id)
        self.send(Abort(ids))

    async def profile(self, steps: int) -> bytes:
        self._trace = asyncio.get_running_loop().create_future()
        try:
            self.send(Profile(steps))
            return await self._trace
        finally:
            self._trace = None
            self.send(Profile(0))

    async def relay(self, deliver: Callable[[RequestUpdate], None]) -> None:
        while True:
            outputs = await self._read()
            self._apply_outputs(outputs)
            for update in outputs.updates:
                if update.id not in self.unfinished:
                    continue
                if update.finish:
                    self.forget(update.id)
                else:
                    self._end_prefill(update.id)
                deliver(update)

    def status(self) -> dict[str, Any]:
        stats = self.stats
        since = time.monotonic() - 60
        return {name: getattr(stats, name) for name in _SUMMED} | {
            "waiting": max(stats.waiting, self.load - stats.running),
            "steps_per_minute": sum(steps for at, steps in self._recent_steps if at > since),
        }

    def _end_prefill(self, request_id: str) -> None:
        if pending := self._pending_prefills.pop(request_id, None):
            for block in pending.blocks:
                self._pending_blocks[block] -= 1
                if not self._pending_blocks[block]:
                    del self._pending_blocks[block]

    async def _read(self) -> EngineOutputs:
        (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
        return decode_outputs(await self._reader.readexactly(size))

    def _apply_outputs(self, outputs: EngineOutputs) -> None:
        if steps := outputs.stats.steps - self.stats.steps:
            self.last_step_at = time.monotonic()
            latest = outputs.stats.last_step.total
            self.step_ms += (latest - self.step_ms) * (_STEP_RATE if self.step_ms else 1)
            self._recent_steps.append((self.last_step_at, steps))
            while self._recent_steps[0][0] < self.last_step_at - 60:
                self._recent_steps.popleft()
        self.stats = outputs.stats
        self._num_other_requests = outputs.others
        self.draining = outputs.draining
        self.engine_metrics = outputs.engine_metrics or self.engine_metrics
        for block, cached in outputs.cached.items():
            if cached:
                self._cached.add(block)
            else:
                self._cached.discard(block)
        if outputs.traces and self._trace and not self._trace.done():
            self._trace.set_result(outputs.traces[-1])


def _keep_alive(sock: socket.socket) -> None:
    """Notices within half a minute that the way to a silent rank is broken."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), 5)
