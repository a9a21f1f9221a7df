"""What the server does for the routes of every protocol."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fastapi import Request, Response

from ...workers.checkpoint.peft_format import MAX_NAME_LENGTH
from ...workers.core.errors import InvalidRequest
from ...workers.core.request import Adapter
from ..generation.adapters import Registry
from ..generation.output_processor import OutputProcessor
from ..generation.prepare import prepare
from ..generation.request import GenerationRequest, Messages
from ..generation.response_store import ResponseStore
from ..generation.served_model import ServedModel
from ..images.fetching import fetch_images
from ..routing.dispatcher import Dispatcher
from ..settings.options import ServerConfig
from .auth import require_priority
from .errors import ApiError, refusal_of
from .rendering import Remembers, Renderer
from .responses import StreamedResponse, WholeResponse

_Result = TypeVar("_Result")
_LONG_BODY_BYTES = 1 << 17


class GenerationService:
    def __init__(
        self, config: ServerConfig, model: ServedModel, router: Dispatcher, adapters: Registry, responses: ResponseStore
    ) -> None:
        self.config = config
        self.model = model
        self.router = router
        self.adapters = adapters
        self.responses = responses
        # Requests that may wait for a grammar or an image must not take the threads that all others are tokenized in.
        self._slow_threads = ThreadPoolExecutor(8, "outrider-slow-requests")
        self._long_threads = ThreadPoolExecutor(4, "outrider-long-requests")  # nor must those with much to tokenize

    async def find_adapter(self, model_name: str | None) -> Adapter | None:
        """None stands for the model itself."""
        names = self.config.model_names
        if not model_name or model_name in names:
            return None
        if len(model_name) <= MAX_NAME_LENGTH and (adapter := await self.adapters.find(model_name)):
            return adapter
        if self.config.answers_to(model_name):
            return None
        message = f"the model {model_name[:200]!r} does not exist; this server has {names[0]!r}"
        raise ApiError(404, message, "model", "model_not_found")

    async def fetch_images(self, urls: Sequence[str]) -> list[bytes]:
        self.model.image_placer.require_vision(len(urls))
        return await fetch_images(urls, self.config.allowed_media_domains)

    async def run_in_thread(self, work: Callable[[], _Result], http: Request, is_slow: bool = False) -> _Result:
        """For work that grows with the body, which would hold up the running streams."""
        threads = None
        if is_slow:
            threads = self._slow_threads
        elif len(await http.body()) > _LONG_BODY_BYTES:
            threads = self._long_threads
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    async def generate(
        self,
        request: GenerationRequest,
        http: Request,
        new_renderer: Callable[[OutputProcessor], Renderer],
        *,
        stream: bool,
        field_names: Mapping[str, str],
    ) -> Response:
        """Answers under the caller's key. `field_names` gives the body's name for each field that it spells anew."""
        request = replace(request, tenant=http.user.tenant)
        require_priority(http.user, request.params.priority)
        work = partial(prepare, request, self.model, self.router.input_processor)
        try:
            call = await self.run_in_thread(work, http, _is_slow(request))
        except InvalidRequest as error:
            raise refusal_of(error, field_names) from None

        processor = OutputProcessor(call)
        renderer = new_renderer(processor)
        if stream:
            return StreamedResponse(processor, renderer, self.router, field_names)
        return WholeResponse(
            call,
            lambda updates: renderer.whole([processor.feed(update) for update in updates]),
            self.router,
            field_names,
            renderer if isinstance(renderer, Remembers) else None,
        )


def _is_slow(request: GenerationRequest) -> bool:
    has_images = isinstance(request.input, Messages) and request.input.images
    return bool(has_images or request.tools or request.params.structured_outputs)
