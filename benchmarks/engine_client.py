"""Lets the load generator drive an engine in its own process, with no server between them."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from typing import Any, Self

from ..workers.core.errors import InvalidRequest
from ..workers.core.outputs import RequestUpdate
from ..workers.core.request import Request
from ..workers.engine.engine import Engine
from .client import ServerError, StreamChunk


class EngineClient:
    """Every open stream takes its turn at stepping the engine."""

    def __init__(self, model: str, engine: Engine, request_for: Callable[[dict[str, Any]], Request]) -> None:
        self.model: str | None = model
        self._engine = engine
        self._request_for = request_for
        self._updates: dict[str, RequestUpdate] = {}

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        while self._engine.has_work:  # its other ranks fall asleep
            self._engine.step()

    async def stream(self, body: dict[str, Any]) -> AsyncIterator[StreamChunk]:
        try:
            request = self._request_for(body)
            tokens = 0
        except InvalidRequest as error:
            raise ServerError(str(error)) from None
        self._engine.add(request)
        while True:
            await asyncio.sleep(0)
            if (update := self._updates.pop(request.id, None)) is None:
                for update in self._engine.step():
                    update.merge_into(self._updates)
                continue
            tokens += len(update.tokens)
            if update.finish and update.finish.message:
                raise ServerError(update.finish.message)
            usage: dict[str, Any] = {"prompt_tokens": len(request.prompt), "completion_tokens": tokens}
            usage["prompt_tokens_details"] = {"cached_tokens": update.cached_tokens}
            yield StreamChunk("", True, usage, asdict(update.finish.metrics) if update.finish else None)
            if update.finish:
                return
