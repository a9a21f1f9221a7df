"""The routes of Anthropic's protocol."""

from functools import partial

from fastapi import APIRouter, Request, Response

from ....workers.core.errors import InvalidRequest
from ...generation.request import Messages
from ..body_route import BodyRoute
from ..errors import refusal_of
from ..protocol import MAY_STREAM, HttpProtocol
from ..rendering import Json
from ..service import GenerationService
from .errors import ErrorEnvelope, error_body
from .renderer import MessageRenderer
from .schemas import FIELD_NAMES, CountTokensRequest, MessagesRequest


def anthropic_routes(service: GenerationService) -> APIRouter:
    routes = APIRouter(route_class=BodyRoute)
    model = service.model

    async def read_messages(body: CountTokensRequest, http: Request) -> Messages:
        turns, urls = await service.run_in_thread(partial(body.conversation, model.image_placer.has_vision), http)
        return body.to_messages(turns, await service.fetch_images(urls))

    @routes.post("/v1/messages", responses=MAY_STREAM)
    async def create_message(body: MessagesRequest, http: Request) -> Response:
        adapter = await service.find_adapter(body.model)
        try:
            request = body.to_request(await read_messages(body, http), adapter, model.reasoning_parser is not None)
        except InvalidRequest as error:
            raise refusal_of(error, FIELD_NAMES) from None
        renderer = partial(MessageRenderer, body.model or service.config.model_names[0], body.max_tokens)
        return await service.generate(request, http, renderer, stream=body.stream, field_names=FIELD_NAMES)

    @routes.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountTokensRequest, http: Request) -> Json:
        await service.find_adapter(body.model)
        messages = await read_messages(body, http)
        encode = partial(model.encode_messages, messages, body.tool_definitions())
        tokens, _ = await service.run_in_thread(encode, http, is_slow=bool(messages.images))
        return {"input_tokens": len(tokens)}

    return routes


ANTHROPIC = HttpProtocol(
    routes=anthropic_routes, error_schema=ErrorEnvelope, error_body=error_body, path_prefixes=("/v1/messages",)
)
