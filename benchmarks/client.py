"""A streaming chat client for any OpenAI-style server."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import aiohttp

_SILENCE_S = 3600  # a request may queue for long under load
_CONNECT_S = 10


class ServerError(Exception):
    pass


@dataclass(frozen=True, slots=True)
class StreamChunk:
    text: str
    has_token: bool  # false for a chunk that only opens or closes the stream
    usage: dict[str, Any] | None
    metrics: dict[str, Any] | None


class Client(Protocol):
    model: str | None

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *_: object) -> None: ...

    def stream(self, body: dict[str, Any]) -> AsyncIterator[StreamChunk]: ...


class ChatClient:
    """Use it in `async with`, which may be entered again later."""

    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self.model = model
        self._base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1") + "/v1"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def __getstate__(self) -> dict[str, Any]:
        """A copy for another process opens its own connections."""
        return {name: value for name, value in vars(self).items() if name != "_session"}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            headers=self._headers,
            connector=aiohttp.TCPConnector(limit=0, force_close=True),  # servers drop idle connections unannounced
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S, sock_read=_SILENCE_S),
            read_bufsize=1 << 22,
        )
        try:
            self.model = self.model or await self._first_model()
        except BaseException:
            await self._session.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def stream(self, body: dict[str, Any]) -> AsyncIterator[StreamChunk]:
        body = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}} | body
        body = {name: value for name, value in body.items() if value is not None}
        finished = False
        with self._as_server_error():
            async with self._session.post(f"{self._base}/chat/completions", json=body) as response:
                await _check_status(response)
                async for line in response.content:
                    if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                        continue
                    event = json.loads(line[5:])
                    if event.get("error"):
                        raise ServerError(_message_of(event))
                    choice = (event.get("choices") or [{}])[0]
                    delta = choice.get("delta") or {}
                    finished |= bool(choice.get("finish_reason"))
                    has_token = any(delta.get(key) for key in ("content", "reasoning", "reasoning_content"))
                    yield StreamChunk(delta.get("content") or "", has_token, event.get("usage"), event.get("metrics"))
        if not finished:
            raise ServerError("the stream ended before its reply did")

    async def page(self, path: str) -> str:
        """One that lies beside /v1, such as /metrics."""
        with self._as_server_error():
            async with self._session.get(self._base.removesuffix("/v1") + path) as response:
                await _check_status(response)
                return await response.text()

    async def _first_model(self) -> str:
        with self._as_server_error():
            async with self._session.get(f"{self._base}/models") as response:
                await _check_status(response)
                return (await response.json())["data"][0]["id"]

    @contextmanager
    def _as_server_error(self) -> Iterator[None]:
        try:
            yield
        except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
            raise ServerError(f"no usable answer from {self._base}: {error or type(error).__name__}") from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(4096)).decode(errors="replace")
        try:
            text = _message_of(json.loads(text))
        except (ValueError, LookupError, TypeError):
            text = text[:200]
        raise ServerError(f"HTTP {response.status} from {response.url}: {text}")


def _message_of(body: dict[str, Any]) -> str:
    error = body["error"]
    return str(error.get("message", error) if isinstance(error, dict) else error)
