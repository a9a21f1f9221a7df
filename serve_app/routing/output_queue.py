"""Where the updates for one HTTP call wait for its reader."""

import asyncio

from ...workers.core.outputs import RequestUpdate


class OutputQueue:
    """Updates are merged while the reader is behind."""

    def __init__(self) -> None:
        self._updates: dict[str, RequestUpdate] = {}
        self._arrived = asyncio.Event()
        self._error: Exception | None = None

    def put(self, update: RequestUpdate) -> None:
        update.merge_into(self._updates)
        self._arrived.set()

    def fail(self, error: Exception) -> None:
        """The reader gets it after the updates that came before."""
        self._error = error
        self._arrived.set()

    async def take(self) -> list[RequestUpdate]:
        while not self._updates:
            if self._error:
                raise self._error
            self._arrived.clear()
            await self._arrived.wait()
        updates = self._updates
        self._updates = {}
        return list(updates.values())
