"""A call to /v1/embeddings: its body, its requests and its reply."""

import base64
from typing import Literal

from ....workers.core.errors import InvalidRequest
from ....workers.core.input_processor import InputProcessor
from ....workers.core.outputs import RequestUpdate
from ....workers.core.params import SamplingParams, Side
from ....workers.core.request import Adapter
from ...text.truncation import truncation_for
from .. import limits
from ..auth import Caller, require_priority
from .body import Body, Whole
from .formats import Json
from .schemas import Prompts, each_prompt
from .served_model import ServedModel
from .unsupported import IN_EMBEDDINGS


class EmbeddingRequest(Body):
    unsupported = IN_EMBEDDINGS

    input: Prompts
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    normalize: bool | None = None
    use_activation: bool | None = None  # vLLM's newer name
    truncate_prompt_tokens: int | None = None
    truncation_side: Side | None = None
    add_special_tokens: bool = True
    cache_salt: str | None = None
    priority: int = 0
    timeout: float | None = None


class Embeddings:
    def __init__(
        self, body: EmbeddingRequest, model: ServedModel, rules: InputProcessor, caller: Caller, adapter: Adapter | None
    ) -> None:
        self._body = body
        self._model = model
        self.requests = []
        params = SamplingParams(
            cache_salt=body.cache_salt,
            priority=body.priority,
            timeout=body.timeout,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            truncation_side=body.truncation_side,
        )
        truncation = truncation_for(params, rules, default_side="right")
        require_priority(caller, params.priority)
        model.pooling.check(body.dimensions)
        inputs = each_prompt(body.input)
        tokens = 0
        try:
            limits.check_choices(len(inputs), params)
            for one in inputs:
                prompt = model.encode_prompt(one, body.add_special_tokens, None, truncation) if one else []
                limits.check_tokens([tokens := tokens + len(prompt)], 0, params, "input")
                self.requests.append(
                    rules.embedding_request(prompt, params, model.pooling.mean, caller.tenant, adapter)
                )
        except InvalidRequest as error:
            if error.field == "truncate_prompt_tokens":
                raise
            place = f"entry {len(self.requests)} " if 1 < len(inputs) <= limits.MAX_CHOICES else ""
            raise InvalidRequest("input", place + error.problem) from None
        self._updates: dict[str, RequestUpdate] = {}

    @property
    def finished(self) -> bool:
        return len(self._updates) == len(self.requests)

    @property
    def updates(self) -> list[RequestUpdate]:
        return list(self._updates.values())

    def add(self, update: RequestUpdate) -> RequestUpdate:
        """A request's first update is its last."""
        return self._updates.setdefault(update.id, update)

    def usage(self) -> Json:
        tokens = sum(len(request.prompt) for request in self.requests)
        return {"prompt_tokens": tokens, "total_tokens": tokens}

    def whole(self) -> Json:
        body = self._body
        data = []
        normalize = body.normalize if body.use_activation is None else body.use_activation
        for index, request in enumerate(self.requests):
            scores = self._updates[request.id].scores
            assert scores is not None
            vector = self._model.pooling.embedding(scores, len(request.prompt), body.dimensions, normalize)
            values = vector.tolist() if body.encoding_format == "float" else base64.b64encode(vector.data).decode()
            data.append({"object": "embedding", "index": index, "embedding": values})
        return {"object": "list", "model": body.model or self._model.names[0], "data": data, "usage": self.usage()}
