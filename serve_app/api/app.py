"""Puts the protocols and the server's own routes together."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Match, Route

from ... import __version__
from ..generation.adapters import Registry
from ..generation.response_store import LocalResponseStore, ResponseStore
from ..generation.served_model import ServedModel
from ..routing.router import Router
from ..settings.options import ServerConfig
from .access import AccessMiddleware, LocalRequestCounts, RequestCounts
from .anthropic.routes import ANTHROPIC
from .auth import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, AuthMiddleware
from .errors import EXPECTED, api_error
from .openai.routes import OPENAI
from .openai_responses.routes import RESPONSES
from .operations import operation_routes
from .playground import playground_routes
from .protocol import HttpProtocol, error_response
from .service import GenerationService

PROTOCOLS = (OPENAI, RESPONSES, ANTHROPIC)


def create_app(
    config: ServerConfig,
    model: ServedModel,
    router: Router,
    adapters: Registry,
    protocols: Sequence[HttpProtocol] = PROTOCOLS,
    responses: ResponseStore | None = None,
    counts: RequestCounts | None = None,
) -> FastAPI:
    counts = counts or LocalRequestCounts()
    service = GenerationService(config, model, router, adapters, responses or LocalResponseStore())
    own_routes = [operation_routes(router, config.model_names[0], counts), playground_routes()]
    app = create_api(service, protocols, own_routes)
    refuse = partial(error_response, protocols)
    max_bytes = MAX_BODY_BYTES_WITH_IMAGES if model.image_placer.has_vision else MAX_BODY_BYTES
    app.add_middleware(AuthMiddleware, config=config, max_bytes=max_bytes, refuse=refuse)
    if config.allowed_origins:  # outside the key's check, since a browser asks first without one
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["*"],
        )
    app.add_middleware(AccessMiddleware, routes=app.state.routes, counts=counts)
    return app


def create_api(
    service: GenerationService, protocols: Sequence[HttpProtocol] = PROTOCOLS, own_routes: Sequence[APIRouter] = ()
) -> FastAPI:
    """The routes and their errors, with nothing that guards them. Its `state.routes` lists them."""
    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(title="Outrider", version=__version__, docs_url=None, redoc_url=None)

    async def handle_error(request: Request, error: Exception) -> Response:
        refusal = api_error(error)
        if refusal.status_code == 405:
            refusal.headers = {"Allow": _allowed_methods(app.state.routes, request)}
        return error_response(protocols, refusal, request.scope)

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, handle_error)

    owned = [(protocol.routes(service), protocol) for protocol in protocols]
    owned += [(routes, protocols[0]) for routes in own_routes]
    app.state.routes = list(app.routes)
    for routes, protocol in owned:
        app.include_router(routes, responses=_documented_errors(protocol))
        app.state.routes += routes.routes
    return app


def _allowed_methods(routes: Sequence[Route], request: Request) -> str:
    """Starlette would name only those of the path's first route."""
    matching = [route for route in routes if route.matches(request.scope)[0] != Match.NONE]
    return ", ".join(sorted({method for route in matching for method in route.methods or ()}))


def _documented_errors(protocol: HttpProtocol) -> dict[int | str, dict[str, Any]]:
    return {status: {"content": {"application/json": {}}, "model": protocol.error_schema} for status in ("4XX", "5XX")}
