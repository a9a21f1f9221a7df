"""Puts the protocols and the server's own routes together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from ... import __version__
from ..generation.adapters import Registry
from ..generation.served_model import ServedModel
from ..routing.router import Router
from ..settings.options import ServerConfig
from .auth import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, AuthMiddleware
from .errors import EXPECTED, api_error
from .openai.routes import OPENAI
from .operations import operation_routes
from .playground import playground_routes
from .protocol import HttpProtocol, error_response
from .service import GenerationService

PROTOCOLS = (OPENAI,)


def create_app(
    config: ServerConfig,
    model: ServedModel,
    router: Router,
    adapters: Registry,
    protocols: Sequence[HttpProtocol] = PROTOCOLS,
) -> FastAPI:
    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(title="Outrider", version=__version__, docs_url=None, redoc_url=None)
    refuse = partial(error_response, protocols)
    max_bytes = MAX_BODY_BYTES_WITH_IMAGES if model.image_placer.has_vision else MAX_BODY_BYTES
    app.add_middleware(AuthMiddleware, config=config, max_bytes=max_bytes, refuse=refuse)

    async def handle_error(request: Request, error: Exception) -> Response:
        return refuse(api_error(error), request.scope)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)

    service = GenerationService(config, model, router, adapters)
    for protocol in protocols:
        app.include_router(protocol.routes(service), responses=_documented_errors(protocol))
    app.include_router(operation_routes(router, config.model_names[0]), responses=_documented_errors(protocols[0]))
    app.include_router(playground_routes())
    return app


def _documented_errors(protocol: HttpProtocol) -> dict[int | str, dict[str, Any]]:
    return {status: {"content": {"application/json": {}}, "model": protocol.error_schema} for status in ("4XX", "5XX")}
