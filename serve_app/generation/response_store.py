"""The responses that a later request may go on from. They are kept in memory, and end with the server."""

from collections import Counter, OrderedDict, defaultdict
from typing import Protocol

MAX_STORED_BYTES = 256 << 20
_ENTRY_BYTES = 256  # what an entry costs beside its record


class ResponseStore(Protocol):
    """All the ingresses of a server see the same, and each tenant only its own."""

    async def put(self, tenant: str, response_id: str, record: bytes) -> None: ...

    async def get(self, tenant: str, response_id: str) -> bytes | None: ...

    async def delete(self, tenant: str, response_id: str) -> bool: ...


class LocalResponseStore:
    """When it is full, the tenant that holds most loses its least recently used, so that none can push out another."""

    def __init__(self, max_bytes: int = MAX_STORED_BYTES) -> None:
        self._max_bytes = max_bytes
        self._records: defaultdict[str, OrderedDict[str, bytes]] = defaultdict(OrderedDict)
        self._sizes = Counter[str]()

    async def put(self, tenant: str, response_id: str, record: bytes) -> None:
        self._records[tenant][response_id] = record
        self._sizes[tenant] += len(record) + _ENTRY_BYTES
        while self._sizes.total() > self._max_bytes:
            [(largest, _)] = self._sizes.most_common(1)
            await self.delete(largest, next(iter(self._records[largest])))

    async def get(self, tenant: str, response_id: str) -> bytes | None:
        if (record := self._records[tenant].get(response_id)) is not None:
            self._records[tenant].move_to_end(response_id)
        return record

    async def delete(self, tenant: str, response_id: str) -> bool:
        if (record := self._records[tenant].pop(response_id, None)) is not None:
            self._sizes[tenant] -= len(record) + _ENTRY_BYTES
        return record is not None
