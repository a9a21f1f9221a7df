"""The two Ray Serve deployments: the ingress, and the engine replica that owns the rank actor."""

import asyncio
import logging
import sys
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from ..workers.actor import RankActor
from ..workers.channel import Endpoint
from ..workers.config import EngineConfig
from .api.app import create_app
from .api.served_model import ServedModel
from .embedded_ray import keep_replica_on_loopback
from .options import ServerConfig
from .replica_client import ReplicaClient

_SPARE_CONNECTIONS = 8192  # beyond the queue, so that it is the ingress that refuses, and /health still answers


class EngineReplica:
    async def __init__(self, config: EngineConfig, gpus: int) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        rank_class: Any = ray.remote(RankActor)
        self._rank = rank_class.options(num_cpus=1, num_gpus=gpus).remote()
        self._endpoint: Endpoint = await self._rank.start.remote(config)
        self._loop = asyncio.ensure_future(self._rank.run.remote())

    async def locate(self) -> tuple[str, Endpoint]:
        return serve.get_replica_context().replica_id.unique_id, self._endpoint

    async def check_health(self) -> None:
        if self._loop.done():
            raise RuntimeError(f"the rank has stopped: {self._loop.exception()}")


class Ingress:
    async def __init__(self, config: ServerConfig, engine: Any) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        _log_to_stderr()
        model = await asyncio.to_thread(ServedModel.load, config)
        replica = ReplicaClient(engine.locate.remote, config.max_num_queued_reqs)
        await replica.connect()
        self._app = create_app(config, model, replica)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


def cluster_has_gpu() -> bool:
    return ray.is_initialized() and ray.cluster_resources().get("GPU", 0) >= 1


def bind(config: ServerConfig) -> Any:
    gpus = int(config.engine.device == "cuda" or (config.engine.device == "auto" and cluster_has_gpu()))
    engine: Any = serve.deployment(
        name="Engine",
        ray_actor_options={"num_cpus": 0},
        placement_group_bundles=[{"CPU": 1, "GPU": 1} if gpus else {"CPU": 1}],
        max_constructor_retry_count=1,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
    )(EngineReplica)
    ingress: Any = serve.deployment(
        name="Ingress",
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=config.max_num_queued_reqs + _SPARE_CONNECTIONS,
        max_constructor_retry_count=1,
        graceful_shutdown_wait_loop_s=0.1,
    )(serve.ingress()(Ingress))
    return ingress.bind(config, engine.bind(config.engine, gpus))


def _log_to_stderr() -> None:
    logger = logging.getLogger("outrider")
    logger.addHandler(logging.StreamHandler(sys.__stderr__))  # Serve redirects sys.stderr to its files
    logger.setLevel(logging.INFO)
    logger.propagate = False
