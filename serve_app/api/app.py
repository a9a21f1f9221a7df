"""The routes."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from ... import __version__
from ...workers.core.errors import InvalidRequest
from ..generation.adapters import Registry
from ..images.fetching import fetch_images
from ..routing.router import Router
from ..settings.options import ServerConfig
from .auth import MAX_BODY_BYTES, MAX_BODY_BYTES_WITH_IMAGES, AuthMiddleware
from .body_route import BodyRoute
from .errors import EXPECTED, ErrorBody, api_error
from .openai.conversation import Conversation
from .openai.embeddings import EmbeddingRequest, Embeddings
from .openai.formats import ChatFormat, ChoiceFormat, CompletionFormat, Json
from .openai.models import ServedModels
from .openai.reply import Reply
from .openai.schemas import ChatCompletionRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .openai.served_model import ServedModel
from .operations import operation_routes
from .playground import playground_routes
from .sse import GenerationResponse

_Result = TypeVar("_Result")
_Responses = dict[int | str, dict[str, Any]]
_ERRORS: _Responses = {kind: {"content": {"application/json": {}}, "model": ErrorBody} for kind in ("4XX", "5XX")}
_LONG_BODY_BYTES = 1 << 17
_MAY_STREAM: _Responses = {200: {"content": {"text/event-stream": {}}}}


def create_app(config: ServerConfig, model: ServedModel, router: Router, adapters: Registry) -> FastAPI:
    # FastAPI's documentation pages load scripts from other sites.
    app = FastAPI(title="Outrider", version=__version__, docs_url=None, redoc_url=None, responses=_ERRORS)
    app.router.route_class = BodyRoute
    max_bytes = MAX_BODY_BYTES_WITH_IMAGES if model.images.sees else MAX_BODY_BYTES
    app.add_middleware(AuthMiddleware, config=config, max_bytes=max_bytes)
    catalog = ServedModels(config, model, adapters, router)

    # Requests that may wait for a grammar or an image must not take the threads that all others are tokenized in.
    slow_threads = ThreadPoolExecutor(8, "outrider-slow-requests")
    long_threads = ThreadPoolExecutor(4, "outrider-long-requests")  # nor must those with much to tokenize

    async def refuse(request: Request, error: Exception) -> Response:
        return api_error(error).response

    for kind in (*EXPECTED, Exception):
        app.add_exception_handler(kind, refuse)

    async def images_of(body: Conversation) -> list[bytes]:
        model.images.require_vision(len(urls := body.image_urls()))
        return await fetch_images(urls, config.allowed_media_domains)

    async def prepared(work: Callable[[], _Result], http: Request, is_slow: object = False) -> _Result:
        """In a thread, so that tokenizing a long prompt does not hold up the running streams."""
        threads = None
        if is_slow:
            threads = slow_threads
        elif len(await http.body()) > _LONG_BODY_BYTES:
            threads = long_threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def generate(
        body: ChatCompletionRequest | CompletionRequest, http: Request, shape: type[ChoiceFormat]
    ) -> Response:
        adapter = await catalog.adapter_for(body.model)
        files, tools = (await images_of(body), body.tools) if isinstance(body, ChatCompletionRequest) else ([], None)
        order_for = partial(model.order_for, body, router.rules, http.user, adapter, files)
        reply = Reply(body, await prepared(order_for, http, files or tools or body.structure()[0]), model, shape)
        return GenerationResponse(reply, router, http.headers.get("x-request-id", ""))

    @app.post("/v1/chat/completions", responses=_MAY_STREAM)
    async def chat(body: ChatCompletionRequest, http: Request) -> Response:
        return await generate(body, http, ChatFormat)

    @app.post("/v1/completions", responses=_MAY_STREAM)
    async def complete(body: CompletionRequest, http: Request) -> Response:
        return await generate(body, http, CompletionFormat)

    @app.post("/v1/embeddings")
    async def embed(body: EmbeddingRequest, http: Request) -> Response:
        adapter = await catalog.adapter_for(body.model)
        reply = await prepared(partial(Embeddings, body, model, router.rules, http.user, adapter), http)
        return GenerationResponse(reply, router, http.headers.get("x-request-id", ""))

    @app.post("/tokenize")
    async def tokenize(body: TokenizeRequest, http: Request) -> Json:
        await catalog.adapter_for(body.model)
        if (body.prompt is None) == (not body.messages):
            raise InvalidRequest("prompt", "send either prompt or messages")
        if body.prompt is None:
            files = await images_of(body)
            tokens, _ = await prepared(partial(model.encode_conversation, body, body.task_id, files), http, files)
        else:
            encode = partial(model.encode_prompt, body.prompt, body.add_special_tokens, body.task_id)
            tokens = await prepared(encode, http)
        return {"count": len(tokens), "max_model_len": router.rules.max_model_len, "tokens": tokens}

    @app.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, http: Request) -> Json:
        await catalog.adapter_for(body.model)
        rules = router.rules
        if len(body.tokens) > (most := max(1 << 16, 2 * rules.max_model_len)):
            raise InvalidRequest("tokens", f"takes up to {most} ids")
        text = await prepared(lambda: model.tokenizer.decode(rules.checked_ids("tokens", body.tokens)), http)
        return {"prompt": text}

    app.include_router(catalog.routes())
    app.include_router(operation_routes(router, model.names[0]))
    app.include_router(playground_routes())
    return app
