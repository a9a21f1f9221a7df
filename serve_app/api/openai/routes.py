"""The routes of OpenAI's protocol, with those that vLLM adds to it."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ....workers.core.errors import InvalidRequest
from ..body_route import BodyRoute
from ..protocol import MAY_STREAM, HttpProtocol
from ..rendering import Json
from ..service import GenerationService
from .embeddings import EmbeddingRequest, answer_embeddings
from .errors import ErrorBody, error_body
from .models import ServedModels
from .renderer import ChatRenderer, CompletionRenderer
from .schemas import ChatCompletionRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .scoring import scoring_routes


def openai_routes(service: GenerationService) -> APIRouter:
    routes = APIRouter(route_class=BodyRoute)
    model = service.model

    @routes.post("/v1/chat/completions", responses=MAY_STREAM)
    async def chat(body: ChatCompletionRequest, http: Request) -> Response:
        adapter = await service.find_adapter(body.model)
        images = await service.fetch_images(body.image_urls())
        request = await service.run_in_thread(partial(body.to_request, adapter, images), http)
        renderer = partial(ChatRenderer, body, service)
        return await service.generate(request, http, renderer, stream=body.stream, field_names=body.field_names())

    @routes.post("/v1/completions", responses=MAY_STREAM)
    async def complete(body: CompletionRequest, http: Request) -> Response:
        adapter = await service.find_adapter(body.model)
        request = await service.run_in_thread(partial(body.to_request, adapter), http)
        renderer = partial(CompletionRenderer, body, service)
        return await service.generate(request, http, renderer, stream=body.stream, field_names=body.field_names())

    @routes.post("/v1/embeddings")
    async def embed(body: EmbeddingRequest, http: Request) -> Response:
        return await answer_embeddings(body, http, service)

    @routes.post("/tokenize")
    async def tokenize(body: TokenizeRequest, http: Request) -> Json:
        await service.find_adapter(body.model)
        if (body.prompt is None) == (not body.messages):
            raise InvalidRequest("prompt", "send either prompt or messages")
        images = await service.fetch_images(body.image_urls())

        def encode() -> list[int]:
            if body.prompt is not None:
                return list(model.encode_prompt(body.prompt, body.add_special_tokens, body.task_id))
            token_ids, _ = model.encode_messages(body.to_messages(images), body.tool_definitions(), body.task_id)
            return token_ids

        tokens = await service.run_in_thread(encode, http, is_slow=bool(images))
        return {"count": len(tokens), "max_model_len": service.router.input_processor.max_model_len, "tokens": tokens}

    @routes.post("/detokenize")
    async def detokenize(body: DetokenizeRequest, http: Request) -> Json:
        await service.find_adapter(body.model)
        input_processor = service.router.input_processor
        max_ids = max(1 << 16, 2 * input_processor.max_model_len)
        if len(body.tokens) > max_ids:
            raise InvalidRequest("tokens", f"takes up to {max_ids} ids")

        def decode() -> str:
            return model.tokenizer.decode(input_processor.checked_ids("tokens", body.tokens))

        return {"prompt": await service.run_in_thread(decode, http)}

    routes.routes += scoring_routes(service).routes + ServedModels(service).routes().routes
    return routes


OPENAI = HttpProtocol(routes=openai_routes, error_schema=ErrorBody, error_body=error_body)
