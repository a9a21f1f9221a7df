"""What an HTTP API provides, and what the server does with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.types import Scope

from .access import Outcome
from .errors import ApiError
from .route_path import route_path
from .service import GenerationService

MAY_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


@dataclass(frozen=True, kw_only=True)
class HttpProtocol:
    routes: Callable[[GenerationService], APIRouter]  # with no router included in it
    error_schema: type[BaseModel]
    error_body: Callable[[ApiError], BaseModel]
    path_prefixes: tuple[str, ...] = ()  # errors under these take its shape, even those from before the route


def error_response(protocols: Sequence[HttpProtocol], error: ApiError, scope: Scope) -> JSONResponse:
    """The first protocol answers for the paths that no other claims."""
    Outcome.of(scope).error = error.code or error.field or ""
    path = route_path(scope)
    owner = next((protocol for protocol in protocols if path.startswith(protocol.path_prefixes)), protocols[0])
    return JSONResponse(owner.error_body(error).model_dump(), error.status_code, error.headers)
