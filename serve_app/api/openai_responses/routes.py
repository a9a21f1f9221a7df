"""The routes of OpenAI's Responses API."""

from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response

from ....workers.core.errors import InvalidRequest
from ..access import Outcome
from ..body_route import BodyRoute
from ..errors import ApiError, refusal_of
from ..openai.errors import ErrorBody, error_body
from ..protocol import MAY_STREAM, HttpProtocol
from ..rendering import Json
from ..service import GenerationService
from .items import Item
from .renderer import ResponseRenderer
from .schemas import FIELD_NAMES, ResponsesRequest
from .storage import Shelf


class ResponsesApi:
    def __init__(self, service: GenerationService) -> None:
        self._service = service

    def routes(self) -> APIRouter:
        routes = APIRouter(prefix="/v1/responses", route_class=BodyRoute)
        routes.post("", responses=MAY_STREAM)(self.create_response)
        routes.get("/{response_id}")(self.get_response)
        routes.delete("/{response_id}")(self.delete_response)
        routes.get("/{response_id}/input_items")(self.list_input_items)
        return routes

    async def create_response(self, body: ResponsesRequest, http: Request) -> Response:
        service = self._service
        adapter = await service.find_adapter(body.model)
        try:
            items = await self._earlier_items(body, http) + body.items
            tools = body.offered_tools(items)
            read = partial(body.conversation, items, service.model.image_placer.has_vision)
            turns, urls = await service.run_in_thread(read, http)
            request = body.to_request(turns, await service.fetch_images(urls), tools, adapter)
        except InvalidRequest as error:
            raise refusal_of(error, FIELD_NAMES) from None
        keep = partial(self._shelf(http).put, items=items)
        renderer = partial(ResponseRenderer, body, body.model or service.config.model_names[0], tools, keep)
        try:
            return await service.generate(request, http, renderer, stream=body.stream, field_names=FIELD_NAMES)
        except ApiError as error:
            if not (error.overflow and body.stream):
                raise
            Outcome.of(http.scope).error = error.code or ""
            return Response(renderer(None).error(error), media_type="text/event-stream")  # Codex knows it only so

    async def get_response(self, response_id: str, http: Request) -> Json:
        return (await self._shelf(http).require(response_id)).response

    async def delete_response(self, response_id: str, http: Request) -> Json:
        await self._shelf(http).delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    async def list_input_items(
        self,
        response_id: str,
        http: Request,
        order: Literal["asc", "desc"] = "desc",
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> Json:
        stored = await self._shelf(http).require(response_id)
        items = [_as_listed(item) | {"id": f"item_{index}"} for index, item in enumerate(stored.input)]
        if order == "desc":
            items.reverse()
        ids = [item["id"] for item in items]
        if after is not None and after not in ids:
            raise InvalidRequest("after", "is not the id of one of the items")
        rest = items[0 if after is None else ids.index(after) + 1 :]
        page = rest[:limit]
        ends = {"first_id": page[0]["id"] if page else "", "last_id": page[-1]["id"] if page else ""}
        return {"object": "list", "data": page, "has_more": len(rest) > limit, **ends}

    async def _earlier_items(self, body: ResponsesRequest, http: Request) -> list[Item]:
        if body.previous_response_id is None:
            return []
        if (stored := await self._shelf(http).get(body.previous_response_id)) is None:
            problem = f"the response {body.previous_response_id!r} is not stored; send the whole input"
            raise ApiError(
                400, f"previous_response_id: {problem}", "previous_response_id", "previous_response_not_found"
            )
        return await self._service.run_in_thread(stored.items, http)

    def _shelf(self, http: Request) -> Shelf:
        return Shelf(self._service.responses, http.user.tenant)


def _as_listed(item: Json) -> Json:
    if isinstance(text := item.get("content"), str):
        item = item | {
            "content": [{"type": "output_text" if item["role"] == "assistant" else "input_text", "text": text}]
        }
    return item | {"status": "completed"}


RESPONSES = HttpProtocol(
    routes=lambda service: ResponsesApi(service).routes(), error_schema=ErrorBody, error_body=error_body
)
