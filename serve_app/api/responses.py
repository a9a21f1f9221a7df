"""Responses that run one call's requests on the engine for as long as its client stays."""

import asyncio
import contextlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...workers.core.errors import InvalidRequest
from ...workers.core.outputs import RequestUpdate
from ..generation.events import Event
from ..generation.output_processor import FAILURES, OutputProcessor
from ..generation.prepare import PreparedCall
from ..routing.dispatcher import Dispatcher
from ..routing.output_queue import OutputQueue
from .access import Outcome
from .errors import EXPECTED, ApiError, api_error, refusal_of
from .rendering import Json, KeepsAlive, Remembers, Renderer

logger = logging.getLogger(__name__)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
KEEP_ALIVE_S = 10.0
_MOST_SCORES_ON_THE_LOOP = 4096  # a few milliseconds of work
_FLOATS_FOR_A_SCORE = 8
_LARGE_REPLIES = ThreadPoolExecutor(1, "outrider-replies")  # more threads would take the GIL from the loop more often


class _EngineResponse(Response, ABC):
    def __init__(self, call: PreparedCall, router: Dispatcher, field_names: Mapping[str, str]) -> None:
        super().__init__()
        self._call = call
        self._router = router
        self._field_names = field_names
        self._num_unfinished = len(call.requests)
        self._outcome = Outcome()
        self._cached_tokens = {request.id: 0 for request in call.requests[:: call.n]}  # of each prompt

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._outcome = outcome = Outcome.of(scope)
        answering = asyncio.create_task(self._run(scope, receive, send))
        leaving = asyncio.create_task(_wait_for_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            if self._num_unfinished and not answering.done():
                outcome.finish_reasons.add("abort")
            answering.cancel()
            leaving.cancel()
            outcome.num_prompt_tokens = self._call.num_prompt_tokens
            outcome.num_cached_tokens = sum(self._cached_tokens.values())

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with self._router.submit(self._call.requests) as output_queue:
                await self._answer(output_queue, scope, receive, send)
            return
        except InvalidRequest as error:
            failure = refusal_of(error, self._field_names)
        except Exception as error:
            if not isinstance(error, EXPECTED):
                logger.exception("request %a failed", Headers(scope=scope).get("x-request-id", "")[:128])
            failure = api_error(error)
        await self._fail(failure, send)

    @abstractmethod
    async def _answer(self, output_queue: OutputQueue, scope: Scope, receive: Receive, send: Send) -> None: ...

    async def _fail(self, failure: ApiError, send: Send) -> None:
        raise failure  # the app's handler gives it the shape of the route's protocol

    def _count(self, update: RequestUpdate) -> ApiError | None:
        """Returns the error, if this update ends its request in one."""
        if not self._call.prompt_only:
            self._outcome.num_output_tokens += len(update.tokens)
        if update.id in self._cached_tokens:
            self._cached_tokens[update.id] = update.cached_tokens
        finish = update.finish
        if finish is None:
            return None
        self._num_unfinished -= 1
        self._outcome.finish_reasons.add(finish.reason)
        if finish.reason not in FAILURES:
            return None
        if finish.reason == "timeout":
            return ApiError(504, finish.message, "timeout", "timeout")
        return ApiError(500, finish.message)


class WholeResponse(_EngineResponse):
    """`render` gets all the updates of each request as one, in the order of the requests."""

    def __init__(
        self,
        call: PreparedCall,
        render: Callable[[list[RequestUpdate]], Json],
        router: Dispatcher,
        field_names: Mapping[str, str],
        memory: Remembers | None = None,
    ) -> None:
        super().__init__(call, router, field_names)
        self._memory = memory
        self._render = render

    async def _answer(self, output_queue: OutputQueue, scope: Scope, receive: Receive, send: Send) -> None:
        merged: dict[str, RequestUpdate] = {}
        while self._num_unfinished:
            for update in await output_queue.take():
                if failure := self._count(update):
                    raise failure
                update.merge_into(merged)
        updates = [merged[request.id] for request in self._call.requests]
        if _has_many_scores(updates):
            body = await asyncio.get_running_loop().run_in_executor(_LARGE_REPLIES, self._encode, updates)
        else:
            body = self._encode(updates)
        if self._memory:
            await self._memory.remember()
        await Response(body, media_type="application/json")(scope, receive, send)

    def _encode(self, updates: list[RequestUpdate]) -> bytes:
        return msgspec.json.encode(self._render(updates))


class StreamedResponse(_EngineResponse):
    """Its headers wait for the first token or keep-alive, so that a failure before that still has its own status."""

    def __init__(
        self, processor: OutputProcessor, renderer: Renderer, router: Dispatcher, field_names: Mapping[str, str]
    ) -> None:
        super().__init__(processor.call, router, field_names)
        self._processor = processor
        self._renderer = renderer
        self._has_begun = False
        self._pinger = renderer if isinstance(renderer, KeepsAlive) else None
        self._sent_at = time.monotonic()

    async def _answer(self, output_queue: OutputQueue, scope: Scope, receive: Receive, send: Send) -> None:
        while self._num_unfinished:
            updates = await self._take(output_queue, send)
            chunks, failure = self._process(updates)
            if _has_many_scores(updates):
                body = await asyncio.get_running_loop().run_in_executor(_LARGE_REPLIES, self._encode, chunks)
            else:
                body = self._encode(chunks)
            if body:
                await self._send(send, body, more_body=True)
            if failure:
                raise failure
        if isinstance(self._renderer, Remembers):
            await self._renderer.remember()
        await self._send(send, self._renderer.end(), more_body=False)

    async def _take(self, output_queue: OutputQueue, send: Send) -> list[RequestUpdate]:
        """Updates may bring nothing to send, as while a call is held back."""
        while self._pinger:
            if (patience := self._sent_at + KEEP_ALIVE_S - time.monotonic()) > 0:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(patience):
                        return await output_queue.take()
            await self._send(send, self._pinger.keep_alive(), more_body=True)
        return await output_queue.take()

    def _process(self, updates: list[RequestUpdate]) -> tuple[list[list[Event]], ApiError | None]:
        """The events to send for each update, and the first failure."""
        chunks = []
        first_failure = None
        for update in updates:
            failure = self._count(update)
            events = self._processor.feed(update)
            if failure is None:
                chunks.append(events)
                continue
            first_failure = first_failure or failure
            if update.tokens:
                chunks.append(events[:-1])  # the error takes the place of `Finished`
        return chunks, first_failure

    def _encode(self, chunks: list[list[Event]]) -> bytes:
        return b"".join(map(self._renderer.chunk, chunks))

    async def _fail(self, failure: ApiError, send: Send) -> None:
        if not self._has_begun:
            raise failure
        self._outcome.finish_reasons.add("timeout" if failure.code == "timeout" else "error")
        self._outcome.error = failure.code or ""
        await self._send(send, self._renderer.error(failure), more_body=False)

    async def _send(self, send: Send, body: bytes, more_body: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        self._sent_at = time.monotonic()
        await send({"type": "http.response.body", "body": body, "more_body": more_body})


def _has_many_scores(updates: list[RequestUpdate]) -> bool:
    """Those are written in a thread, so that the other streams go on meanwhile."""
    num_scores = 0
    for update in updates:
        if update.logprobs:
            num_scores += len(update.logprobs) * (1 + len(update.logprobs[0].top))
        if scores := update.scores:
            if scores.logprobs:
                num_scores += len(scores.logprobs) * (1 + len(scores.logprobs[0].top))
            num_scores += len(scores.hidden_state or ()) // _FLOATS_FOR_A_SCORE
    return num_scores > _MOST_SCORES_ON_THE_LOOP


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
