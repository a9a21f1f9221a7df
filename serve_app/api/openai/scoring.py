"""vLLM's routes for scoring and reranking. A score is the cosine of two embeddings."""

import secrets
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, Request, Response
from pydantic import Field

from ....workers.core.errors import InvalidRequest
from ....workers.core.outputs import RequestUpdate
from ..body import Body, Many, Whole
from ..body_route import BodyRoute
from ..rendering import Json
from ..responses import WholeResponse
from ..service import GenerationService
from .embeddings import EmbeddingRequest, prepare_call

_Texts = str | Annotated[Many[str], Field(min_length=1)]


class _ScoringOptions(Body):
    model: str | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    priority: int = 0


class ScoreRequest(_ScoringOptions):
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    queries: _Texts | None = None  # vLLM's newer names
    documents: _Texts | None = None


class Document(Body):
    text: str


class RerankRequest(_ScoringOptions):
    query: str
    documents: Annotated[Many[str | Document], Field(min_length=1)]
    top_n: Annotated[Whole, Field(ge=0)] = 0


def scoring_routes(service: GenerationService) -> APIRouter:
    routes = APIRouter(route_class=BodyRoute)

    async def answer(
        body: _ScoringOptions,
        http: Request,
        queries: list[str],
        documents: list[str],
        render: Callable[[list[float]], Json],
    ) -> Response:
        options = body.model_dump(include=set(_ScoringOptions.model_fields))
        call = await prepare_call(
            EmbeddingRequest(input=queries + documents, **options), http, service, {"prompt": "documents"}
        )

        def render_whole(updates: list[RequestUpdate]) -> Json:
            vectors = np.stack(
                [
                    service.model.pooling.embedding(update.scores, len(request.prompt), None, True)
                    for request, update in zip(call.requests, updates, strict=True)
                    if update.scores
                ]
            )
            cosines = (vectors[: len(queries)] * vectors[len(queries) :]).sum(1)
            usage = {"prompt_tokens": call.num_prompt_tokens, "total_tokens": call.num_prompt_tokens}
            head = {"id": f"score-{secrets.token_hex(12)}", "model": body.model or service.config.model_names[0]}
            return head | render(cosines.tolist()) | {"usage": usage}

        return WholeResponse(call, render_whole, service.router, field_names={})

    async def score(body: ScoreRequest, http: Request) -> Response:
        queries = _listed("queries", body.text_1, body.queries)
        documents = _listed("documents", body.text_2, body.documents)
        if len(queries) not in (1, len(documents)):
            raise InvalidRequest("queries", "must be one text, or one for each document")
        return await answer(body, http, queries, documents, _render_scores)

    async def rerank(body: RerankRequest, http: Request) -> Response:
        documents = [one if isinstance(one, str) else one.text for one in body.documents]
        return await answer(body, http, [body.query], documents, partial(_render_ranking, documents, body.top_n))

    for prefix in ("", "/v1"):
        routes.post(f"{prefix}/score")(score)
    for prefix in ("", "/v1", "/v2"):
        routes.post(f"{prefix}/rerank")(rerank)
    return routes


def _listed(field: str, *spellings: Any) -> list[str]:
    given = [texts for texts in spellings if texts is not None]
    if len(given) != 1:
        raise InvalidRequest(field, "must be given once, under this name or as text_1 and text_2")
    return [given[0]] if isinstance(given[0], str) else given[0]


def _render_scores(scores: list[float]) -> Json:
    data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
    return {"object": "list", "data": data}


def _render_ranking(documents: list[str], top_n: int, scores: list[float]) -> Json:
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]
    results = [
        {"index": index, "document": {"text": documents[index]}, "relevance_score": scores[index]} for index in best
    ]
    return {"results": results}
