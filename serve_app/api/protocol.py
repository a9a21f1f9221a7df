"""What an HTTP API provides, and what the server does with it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fastapi import APIRouter
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.types import Scope

from .errors import ApiError
from .service import GenerationService


@dataclass(frozen=True, kw_only=True)
class HttpProtocol:
    routes: Callable[[GenerationService], APIRouter]
    error_schema: type[BaseModel]
    error_body: Callable[[ApiError], BaseModel]
    path_prefixes: tuple[str, ...] = ()  # errors under these take its shape, even those from before the route


def error_response(protocols: Sequence[HttpProtocol], error: ApiError, scope: Scope) -> JSONResponse:
    """The first protocol answers for the paths that no other claims."""
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    owner = next((protocol for protocol in protocols if path.startswith(protocol.path_prefixes)), protocols[0])
    return JSONResponse(owner.error_body(error).model_dump(), error.status_code, error.headers)
