"""Keeps a connection to every healthy replica of one role, as they come and go."""

import asyncio
import contextlib
import logging
import time
from functools import partial
from typing import Any, Protocol

from ...workers.core.outputs import RequestUpdate
from ...workers.rank.protocol import ReplicaInfo
from .rank_client import RankClient
from .replica_client import ReplicaClient

logger = logging.getLogger(__name__)

_SEARCH_PERIOD_S = 0.25
_CHECK_PERIOD_S = 3  # a lost node closes no connection, so only the list shows that its replica has gone
_MISSES = 3  # lists in a row, since one may leave out a replica that is merely slow
_SHOW_LOST_S = 600  # a pool that scales may never replace a lost replica


class ReplicaDiscovery(Protocol):
    """The replicas of one role, as Ray Serve knows them."""

    least: int

    async def replica_infos(self) -> list[ReplicaInfo]:
        """Of the healthy replicas that answer. It raises if it cannot ask."""

    async def wake(self) -> None:
        """Has a replica started, if there is none."""


class Listener(Protocol):
    def replica_ready(self, replica: ReplicaClient) -> None: ...

    def replica_lost(self, replica: ReplicaClient) -> None: ...

    def deliver(self, update: RequestUpdate) -> None: ...


class ReplicaPool:
    def __init__(self, discovery: ReplicaDiscovery, vocabulary: str, listener: Listener) -> None:
        self.connected: list[ReplicaClient] = []
        self.least = discovery.least
        self._discovery = discovery
        self._vocabulary = vocabulary
        self._listener = listener
        self._connections: dict[str, asyncio.Task[None]] = {}
        self._misses: dict[str, int] = {}
        self._lost: dict[ReplicaClient, float] = {}  # shown until they are replaced
        self._incompatible: set[str] = set()
        self._waking: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()

    @property
    def ready(self) -> list[ReplicaClient]:
        return [replica for replica in self.connected if not replica.draining]

    @property
    def places(self) -> list[tuple[RankClient, ReplicaClient]]:
        return [(rank, replica) for replica in self.ready for rank in replica.ranks]

    @property
    def complete(self) -> bool:
        return len(self.ready) >= max(1, self.least)

    @property
    def broken(self) -> bool:
        """It has no replica through a fault, and not because it is scaled to zero or is being updated."""
        return self.least > 0 and bool(self._lost) and not self.ready

    def status(self) -> list[dict[str, Any]]:
        living = [replica.status("draining" if replica.draining else "ready") for replica in self.connected]
        return living + [replica.status("restarting") for replica in self._lost]

    def wake(self) -> None:
        if self.least == 0 and not self.ready and (self._waking is None or self._waking.done()):
            self._waking = asyncio.create_task(self._wake())

    async def follow(self) -> None:
        while True:
            self._changed.clear()
            try:
                self._sync_connections(
                    {info.id: info for info in await self._discovery.replica_infos() if self._can_use(info)}
                )
            except Exception as error:  # the replicas may be serving well while Ray is in trouble
                logger.debug("cannot list the replicas: %r", error)
            self._lost = {replica: at for replica, at in self._lost.items() if self.broken or _is_recent(at)}
            with contextlib.suppress(TimeoutError):
                period = _CHECK_PERIOD_S if len(self.ready) >= self.least else _SEARCH_PERIOD_S
                await asyncio.wait_for(self._changed.wait(), period)

    async def _wake(self) -> None:
        while not self.ready:
            try:
                await self._discovery.wake()
            except Exception as error:
                logger.warning("cannot start a replica: %s", type(error).__name__)
                await asyncio.sleep(_CHECK_PERIOD_S)
                return
            self._changed.set()
            await asyncio.sleep(_SEARCH_PERIOD_S)

    def _can_use(self, info: ReplicaInfo) -> bool:
        """In a rolling update to another model, an ingress must keep to the replicas of its own."""
        if info.endpoints[0].vocabulary != self._vocabulary and info.id not in self._incompatible:
            self._incompatible.add(info.id)
            logger.warning("replica %s has another tokenizer than this ingress, which will not use it", info.id)
        return info.id not in self._incompatible

    def _sync_connections(self, listed: dict[str, ReplicaInfo]) -> None:
        leaving = {replica.info.id for replica in self.connected if replica.draining}  # Serve lists those no more
        missing = self._connections.keys() - listed.keys() - leaving
        self._misses = {replica_id: self._misses.get(replica_id, 0) + 1 for replica_id in missing}
        for replica_id, misses in self._misses.items():
            if misses >= _MISSES:
                self._connections[replica_id].cancel()
        for replica_id in listed.keys() - self._connections.keys():
            replica = ReplicaClient(listed[replica_id])
            connection = asyncio.create_task(replica.serve(partial(self._add, replica), self._listener.deliver))
            connection.add_done_callback(partial(self._remove, replica))
            self._connections[replica_id] = connection

    def _add(self, replica: ReplicaClient) -> None:
        self.connected.append(replica)
        if self._lost:
            del self._lost[next(iter(self._lost))]
        self._listener.replica_ready(replica)

    def _remove(self, replica: ReplicaClient, connection: asyncio.Task[None]) -> None:
        del self._connections[replica.info.id]
        cause = None if connection.cancelled() else connection.exception()
        logger.debug("the connection to replica %s ended", replica.info.id, exc_info=cause)
        if replica in self.connected:
            self.connected.remove(replica)
            if not replica.draining:
                logger.error("lost replica %s with %d requests in flight", replica.info.id, replica.load)
                self._lost[replica] = time.monotonic()
            self._listener.replica_lost(replica)
            for rank in replica.ranks:
                rank.unfinished.clear()
            self._changed.set()


def _is_recent(moment: float) -> bool:
    return time.monotonic() - moment < _SHOW_LOST_S
