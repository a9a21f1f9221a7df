"""What several ingresses must agree on, kept in one small replica: stored responses and the counts of requests."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..api.access import RequestKind
from ..generation.response_store import LocalResponseStore
from .embedded_ray import keep_replica_on_loopback

_REPORT_PERIOD_S = 1.0


class SharedReplica(LocalResponseStore):
    def __init__(self) -> None:
        keep_replica_on_loopback()
        super().__init__()
        self._counts: dict[str, Counter[RequestKind]] = {}

    async def report_counts(self, ingress: str, counts: Counter[RequestKind]) -> Counter[RequestKind]:
        """An ingress sends all of its own each time, so a report that is lost or repeated does no harm."""
        self._counts[ingress] = self._counts.get(ingress, Counter()) | counts
        return sum(self._counts.values(), Counter())


@dataclass
class SharedResponses:
    """The responses of a `SharedReplica`, as an ingress sees them."""

    handle: Any

    async def put(self, tenant: str, response_id: str, record: bytes) -> None:
        await self.handle.put.remote(tenant, response_id, record)

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        return await self.handle.get.remote(tenant, response_id)

    async def delete(self, tenant: str, response_id: str) -> bool:
        return await self.handle.delete.remote(tenant, response_id)


class SharedRequestCounts:
    def __init__(self, handle: Any, ingress: str) -> None:
        self._handle = handle
        self._ingress = ingress
        self._own = Counter[RequestKind]()
        self._totals = Counter[RequestKind]()
        self._reporting: asyncio.Task[None] | None = None

    def add(self, kind: RequestKind) -> None:
        self._own[kind] += 1
        self._reporting = self._reporting or asyncio.create_task(self._report_soon())

    async def totals(self) -> Mapping[RequestKind, int]:
        with contextlib.suppress(Exception):  # while the replica is away, the other metrics matter most
            async with asyncio.timeout(_REPORT_PERIOD_S):
                self._totals = await self._handle.report_counts.remote(self._ingress, self._own.copy())
        return self._totals

    async def _report_soon(self) -> None:
        await asyncio.sleep(_REPORT_PERIOD_S)
        self._reporting = None
        await self.totals()
