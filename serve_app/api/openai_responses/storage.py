"""What is kept of a response: itself, and all the input that it had, so that it needs no earlier one."""

from collections.abc import Sequence

import msgspec
from pydantic import TypeAdapter

from ...generation.response_store import ResponseStore
from ..body import check_counts
from ..errors import ApiError
from ..rendering import Json
from .items import Item

_ITEMS = TypeAdapter(list[Item])


class StoredResponse(msgspec.Struct):
    response: Json
    input: list[Json]

    def items(self) -> list[Item]:
        """Its input, and then its output."""
        return _ITEMS.validate_python(check_counts("input", self.input + self.response["output"]))


class Shelf:
    """One tenant's part of the store."""

    def __init__(self, store: ResponseStore, tenant: str) -> None:
        self._store = store
        self._tenant = tenant

    async def put(self, response: Json, items: Sequence[Item]) -> None:
        record = StoredResponse(response, [item.model_dump(by_alias=True, exclude_none=True) for item in items])
        await self._store.put(self._tenant, response["id"], msgspec.json.encode(record))

    async def get(self, response_id: str) -> StoredResponse | None:
        record = await self._store.get(self._tenant, response_id)
        return None if record is None else msgspec.json.decode(record, type=StoredResponse)

    async def require(self, response_id: str) -> StoredResponse:
        if (stored := await self.get(response_id)) is None:
            raise _not_found(response_id)
        return stored

    async def delete(self, response_id: str) -> None:
        if not await self._store.delete(self._tenant, response_id):
            raise _not_found(response_id)


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"there is no response {response_id[:100]!r}", "response_id", "not_found")
