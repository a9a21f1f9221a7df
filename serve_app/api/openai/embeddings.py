"""A call to /v1/embeddings: its body, its requests and its reply."""

import base64
from collections.abc import Mapping
from functools import partial
from typing import Literal

from fastapi import Request, Response

from ....workers.core.errors import InvalidRequest
from ....workers.core.outputs import RequestUpdate
from ....workers.core.params import SamplingParams, Side
from ...generation.embedding import prepare_embeddings
from ...generation.prepare import PreparedCall
from ...generation.request import PromptList
from ..auth import require_priority
from ..body import Body, Whole
from ..errors import refusal_of
from ..rendering import Json
from ..responses import WholeResponse
from ..service import GenerationService
from .schemas import PromptInput, each_prompt
from .unsupported import IN_EMBEDDINGS

_FIELD_NAMES = {"prompt": "input"}


class EmbeddingRequest(Body):
    unsupported = IN_EMBEDDINGS

    input: PromptInput
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = SamplingParams.priority
    timeout: float | None = None


async def answer_embeddings(body: EmbeddingRequest, http: Request, service: GenerationService) -> Response:
    call = await prepare_call(body, http, service, _FIELD_NAMES)
    return WholeResponse(call, partial(_render, body, service, call), service.router, field_names={})


async def prepare_call(
    body: EmbeddingRequest, http: Request, service: GenerationService, field_names: Mapping[str, str]
) -> PreparedCall:
    adapter = await service.find_adapter(body.model)
    params = SamplingParams(**body.sampling_fields(EmbeddingRequest))
    require_priority(http.user, params.priority)
    service.model.pooling.check(body.dimensions)
    prompts = PromptList(each_prompt(body.input), body.add_special_tokens)
    prepare = partial(
        prepare_embeddings,
        prompts,
        params,
        service.model,
        service.router.input_processor,
        tenant=http.user.tenant,
        adapter=adapter,
    )
    try:
        return await service.run_in_thread(prepare, http)
    except InvalidRequest as error:
        raise refusal_of(error, field_names) from None


def _render(
    body: EmbeddingRequest, service: GenerationService, call: PreparedCall, updates: list[RequestUpdate]
) -> Json:
    normalize = body.normalize if body.use_activation is None else body.use_activation
    data = []
    for index, (request, update) in enumerate(zip(call.requests, updates, strict=True)):
        assert update.scores is not None
        vector = service.model.pooling.embedding(update.scores, len(request.prompt), body.dimensions, normalize)
        values = vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.data).decode()
        data.append({"object": "embedding", "index": index, "embedding": values})
    usage = {"prompt_tokens": call.num_prompt_tokens, "total_tokens": call.num_prompt_tokens}
    return {"object": "list", "model": body.model or service.config.model_names[0], "data": data, "usage": usage}
