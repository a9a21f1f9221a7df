"""Answers lines in OpenAI's Batch format by the server's own routes, with no socket in between."""

import asyncio
import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from starlette.types import Message

from ..api.app import create_api
from ..api.auth import Caller
from ..api.rendering import Renderer
from ..api.service import GenerationService
from ..generation.adapters import Registry
from ..generation.output_processor import OutputProcessor
from ..generation.request import GenerationRequest
from ..generation.response_store import LocalResponseStore
from ..generation.served_model import ServedModel
from ..routing.dispatcher import Dispatcher
from ..settings.options import ServerConfig
from .backlog import Answer
from .input_lines import BatchLine
from .records import Record
from .result_lines import batch_answer


class _ServiceWithFlags(GenerationService):
    """The command's sampling flags stand in for what a body does not say, in whichever protocol."""

    flags: Mapping[str, Any]

    async def generate(
        self,
        request: GenerationRequest,
        http: Request,
        new_renderer: Callable[[OutputProcessor], Renderer],
        **options: Any,
    ) -> Response:
        unset = {name: value for name, value in self.flags.items() if getattr(request.params, name) is None}
        request = replace(request, params=replace(request.params, **unset))
        return await super().generate(request, http, new_renderer, **options)


class BatchRoutes:
    def __init__(
        self, config: ServerConfig, model: ServedModel, router: Dispatcher, adapters: Registry, flags: Mapping[str, Any]
    ) -> None:
        # No line can know the id of another's response, so none is kept.
        service = _ServiceWithFlags(config, model, router, adapters, LocalResponseStore(max_bytes=0))
        service.flags = flags
        self._app = create_api(service)

    async def answer(self, record: Record, line: BatchLine) -> Answer:
        incoming = asyncio.Queue[Message]()
        incoming.put_nowait({"type": "http.request", "body": json.dumps(line.body).encode()})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        scope = {
            "type": "http",
            "method": "POST",
            "path": line.url,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
            "user": Caller(tenant="", is_admin=True),
        }
        await self._app(scope, incoming.get, send)
        start, *pieces = sent
        body = json.loads(b"".join(piece["body"] for piece in pieces))
        return batch_answer(record, start["status"], f"req_{secrets.token_hex(12)}", body)
