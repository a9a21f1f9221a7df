"""One log line and one count for every request, whether or not it reaches a route."""

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from starlette.datastructures import Headers, MutableHeaders
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .route_path import route_path

logger = logging.getLogger(__name__)
_CLIENT_LEFT = 499  # nginx's
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS")
_ROUTINE = ("/health", "/metrics", "/worker_status", "/static/{name}")
_OTHER = "other"  # so that no client can add labels
_MOST_SHOWN = 128  # characters of what a client chose


class RequestKind(NamedTuple):
    method: str
    route: str
    status: int


class RequestCounts(Protocol):
    """Of all the ingresses of a server."""

    def add(self, kind: RequestKind) -> None: ...

    async def totals(self) -> Mapping[RequestKind, int]: ...


class LocalRequestCounts:
    def __init__(self) -> None:
        self._counts = Counter[RequestKind]()

    def add(self, kind: RequestKind) -> None:
        self._counts[kind] += 1

    async def totals(self) -> Mapping[RequestKind, int]:
        return self._counts


@dataclass
class Outcome:
    """What those who answer a request know of it. It never holds the text of a prompt or a reply."""

    finish_reasons: set[str] = field(default_factory=set)
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_output_tokens: int = 0
    error: str = ""  # its code, or the field at fault

    @staticmethod
    def of(scope: Scope) -> "Outcome":
        return scope.setdefault("outrider.outcome", Outcome())


class AccessMiddleware:
    def __init__(self, app: ASGIApp, routes: Sequence[Route], counts: RequestCounts) -> None:
        self._app = app
        self._routes = routes
        self._counts = counts

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started_at = time.monotonic()
        request_id = Headers(scope=scope).get("x-request-id", "")[:_MOST_SHOWN]
        outcome = Outcome.of(scope)
        status = _CLIENT_LEFT

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if request_id:
                    MutableHeaders(scope=message)["request-id"] = request_id  # Anthropic's name for it
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        except Exception:
            status = 500 if status == _CLIENT_LEFT else status
            raise
        finally:
            self._record(scope, status, outcome, request_id, time.monotonic() - started_at)

    def _record(self, scope: Scope, status: int, outcome: Outcome, request_id: str, seconds: float) -> None:
        path = route_path(scope)
        route = next((route.path_format for route in self._routes if route.path_regex.fullmatch(path)), _OTHER)
        kind = RequestKind(scope["method"] if scope["method"] in _METHODS else _OTHER, route, status)
        self._counts.add(kind)
        shown = ascii(path[:_MOST_SHOWN]) if route == _OTHER else route
        error = f" error={outcome.error[:_MOST_SHOWN]!a}" if outcome.error else ""
        logger.log(
            _level_of(kind, outcome),
            "%s %s %d finish=%s prompt=%d cached=%d completion=%d seconds=%.3f id=%a%s",
            *(kind.method, shown, status, ",".join(sorted(outcome.finish_reasons)) or "-"),
            *(outcome.num_prompt_tokens, outcome.num_cached_tokens, outcome.num_output_tokens),
            *(seconds, request_id, error),
        )


def _level_of(kind: RequestKind, outcome: Outcome) -> int:
    if kind.status >= 500 or "error" in outcome.finish_reasons:
        return logging.ERROR
    if outcome.error or 400 <= kind.status < _CLIENT_LEFT:
        return logging.WARNING
    return logging.DEBUG if kind.route in _ROUTINE else logging.INFO
