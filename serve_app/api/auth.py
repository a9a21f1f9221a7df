"""What every request passes before its route: the key, and the size of its body."""

import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..settings.keys import is_loopback
from ..settings.options import ServerConfig
from .errors import ApiError
from .json_limits import check_json_size
from .playground import STATIC_PREFIX
from .route_path import route_path

MAX_BODY_BYTES = 16 << 20
MAX_BODY_BYTES_WITH_IMAGES = 72 << 20
_OPEN_PATHS = ("/health", "/")
_ADMIN_KEY = "the admin key, which --admin-key or OUTRIDER_ADMIN_KEY sets"


@dataclass(frozen=True)
class Caller:
    tenant: str
    is_admin: bool


def require_admin(caller: Caller, what: str) -> None:
    if not caller.is_admin:
        raise ApiError(403, f"{what} needs {_ADMIN_KEY}")


def require_priority(caller: Caller, priority: int) -> None:
    if priority < 0 and not caller.is_admin:
        raise ApiError(403, f"priority: a priority above the default needs {_ADMIN_KEY}", "priority")


class AuthMiddleware:
    """Plain ASGI, because Starlette's BaseHTTPMiddleware hides disconnects from the routes."""

    def __init__(
        self, app: ASGIApp, config: ServerConfig, max_bytes: int, refuse: Callable[[ApiError, Scope], ASGIApp]
    ) -> None:
        self._app = app
        self._refuse = refuse
        self._max_bytes = max_bytes
        all_are_admins = config.admin_key is None and is_loopback(config.host)
        self._callers = {_digest(key.encode()): all_are_admins for key in config.api_key}
        if config.admin_key is not None:
            self._callers[_digest(config.admin_key.encode())] = True
        self._anyone = None if config.api_key else Caller("", is_admin=all_are_admins)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or _is_open(scope):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        caller = self._identify(headers)
        too_large = ApiError(413, f"the body is larger than {self._max_bytes >> 20} MiB")
        if caller is None:
            refusal = ApiError(
                401, "send a valid key as `Authorization: Bearer KEY` or `x-api-key: KEY`", code="invalid_api_key"
            )
            return await self._refuse(refusal, scope)(scope, receive, send)
        if int(headers.get("content-length", 0)) > self._max_bytes:
            return await self._refuse(too_large, scope)(scope, receive, send)
        parts = list[bytes]()
        received = 0

        async def receive_within_limit() -> Message:
            nonlocal received
            message = await receive()
            parts.append(message.get("body", b""))
            received += len(parts[-1])
            if received > self._max_bytes:
                raise too_large
            if not message.get("more_body"):
                check_json_size(b"".join(parts))
                parts.clear()
            return message

        return await self._app({**scope, "user": caller}, receive_within_limit, send)

    def _identify(self, headers: Headers) -> Caller | None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            digest = _digest(key.strip().encode("latin-1"))
            for key_digest, is_admin in self._callers.items():
                if hmac.compare_digest(digest, key_digest):
                    return Caller(digest, is_admin)
        return self._anyone


def _is_open(scope: Scope) -> bool:
    path = route_path(scope)
    return path in _OPEN_PATHS or path.startswith(STATIC_PREFIX)


def _digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()
