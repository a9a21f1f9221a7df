"""Runs one call's requests on the engine for as long as its client stays."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...workers.core.outputs import RequestUpdate
from ..routing.output_queue import OutputQueue
from ..routing.router import Router
from .errors import EXPECTED, api_error
from .openai.embeddings import Embeddings
from .openai.formats import Json
from .openai.reply import Reply, failure_of

logger = logging.getLogger(__name__)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MOST_SCORES_ON_THE_LOOP = 4096  # a few milliseconds of work
_FLOATS_FOR_A_SCORE = 8
_LARGE_REPLIES = ThreadPoolExecutor(1, "outrider-replies")  # more threads would take the GIL from the loop more often


class GenerationResponse(Response):
    """A stream's headers wait for its first token, so that a failure before it still has its own status."""

    def __init__(self, reply: Reply | Embeddings, router: Router, request_id: str) -> None:
        super().__init__()
        self._reply = reply
        self._router = router
        self._request_id = request_id
        self._stream = reply if isinstance(reply, Reply) and reply.streamed else None
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        outcome = "the client left"
        answering = asyncio.create_task(self._answer(scope, receive, send))
        leaving = asyncio.create_task(_disconnect(receive))
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            outcome = answering.result() if answering.done() else outcome
        finally:
            answering.cancel()
            leaving.cancel()
            usage = self._reply.usage()
            logger.info(
                "request %r: %s; %d prompt and %d completion tokens in %.2f s",
                self._request_id[:128],
                outcome,
                usage["prompt_tokens"],
                usage.get("completion_tokens", 0),
                time.monotonic() - start,
            )

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> str:
        try:
            with self._router.submit(self._reply.requests) as output_queue:
                await self._follow(output_queue, send)
            if self._stream:
                await self._send_events(send, _events(self._stream.closing_chunks()), last=True)
            else:
                body = await _written(lambda: msgspec.json.encode(self._reply.whole()), self._reply.updates)
                await Response(body, media_type="application/json")(scope, receive, send)
            return "done"
        except Exception as error:
            if not isinstance(error, EXPECTED):
                logger.exception("request %r failed", self._request_id[:128])
            failure = api_error(error)
        if self._streaming:
            await self._send_events(send, _events([failure.body]), last=True)
        else:
            await failure.response(scope, receive, send)
        return f"error {failure.status_code}"

    async def _follow(self, output_queue: OutputQueue, send: Send) -> None:
        while not self._reply.finished:
            updates = [self._reply.add(update) for update in await output_queue.take()]
            if self._stream and (shown := [one for one in updates if one.tokens or not failure_of(one)]):
                await self._send_events(send, await _written(partial(_events, map(self._stream.chunk, shown)), shown))
            if failure := next(filter(None, map(failure_of, updates)), None):
                raise failure

    async def _send_events(self, send: Send, events: bytes, last: bool = False) -> None:
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": list(_STREAM_HEADERS)})
        body = events + b"data: [DONE]\n\n" * last
        await send({"type": "http.response.body", "body": body, "more_body": not last})


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %s\n\n" % msgspec.json.encode(chunk) for chunk in chunks)


async def _written(write: Callable[[], bytes], updates: list[RequestUpdate]) -> bytes:
    """Many scores are written in a thread, so that the other streams go on meanwhile."""
    tables = [one.logprobs for one in updates] + [one.scores.logprobs for one in updates if one.scores]
    scores = sum(len(table) * (1 + len(table[0].top)) for table in tables if table)
    scores += sum(len(one.scores.hidden_state or ()) for one in updates if one.scores) // _FLOATS_FOR_A_SCORE
    if scores <= _MOST_SCORES_ON_THE_LOOP:
        return write()
    return await asyncio.get_running_loop().run_in_executor(_LARGE_REPLIES, write)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
