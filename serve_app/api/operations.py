"""The routes for those who run the server."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from ... import __version__
from ..routing.router import Router
from .access import RequestCounts
from .auth import require_admin
from .body_route import BodyRoute
from .errors import ApiError
from .metrics import DeploymentMetrics
from .rendering import Json

_MOST_PROFILED_STEPS = 64
_PROFILE_TIMEOUT_S = 120


class ProfileRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")
    steps: int = Field(5, ge=1, le=_MOST_PROFILED_STEPS)
    replica: str | None = Field(None, max_length=256)


def operation_routes(router: Router, model_name: str, counts: RequestCounts) -> APIRouter:
    routes = APIRouter(route_class=BodyRoute)

    @routes.get("/health")
    async def health() -> Json:
        router.require_service()
        return {"status": "ok"}

    @routes.get("/version")
    async def version() -> Json:
        return {"version": __version__}

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        collector = DeploymentMetrics(router, model_name, await counts.totals())
        return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/worker_status")
    async def worker_status(http: Request) -> Json:
        require_admin(http.user, "/worker_status")
        return {"replicas": router.status()}

    @routes.post("/profile", response_class=Response, responses={200: {"content": {"application/gzip": {}}}})
    async def profile(body: ProfileRequest, http: Request) -> Response:
        require_admin(http.user, "/profile")
        replicas = [replica for replica in router.replicas if body.replica in (None, replica.info.id)]
        ranks = [rank for replica in replicas for rank in replica.ranks]
        if not ranks:
            raise ApiError(404, "there is no such replica; /worker_status lists them", "replica")
        rank = max(ranks, key=lambda rank: rank.load)
        if rank.is_profiling:
            raise ApiError(409, "that replica is already being profiled")
        try:
            trace = await asyncio.wait_for(rank.profile(body.steps), _PROFILE_TIMEOUT_S)
        except TimeoutError:
            raise ApiError(504, f"no trace came within {_PROFILE_TIMEOUT_S} s; the replica needs requests") from None
        headers = {"Content-Disposition": 'attachment; filename="trace.json.gz"'}
        return Response(trace, media_type="application/gzip", headers=headers)

    return routes
