"""The Ray Serve application: its ingress, and how that is bound to the replicas that own the rank actors."""

import asyncio
import hashlib
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from fastapi import FastAPI
from ray import serve

from ...workers.core.config import EngineConfig
from ...workers.core.request import Adapter
from ...workers.rank.protocol import ReplicaInfo
from ..api.app import create_app
from ..generation.adapters import LocalRegistry
from ..generation.served_model import ServedModel
from ..routing.router import Router
from ..routing.stats_log import log_stats
from ..settings.keys import refuse_keys_in_args
from ..settings.options import ServerConfig, Size, name_of, read_server_options
from .adapter_store import RegistryReplica
from .embedded_ray import keep_replica_on_loopback
from .pinning import pinned
from .preflight import check_model
from .replica.engine_replica import EngineReplica, ReplicaSettings, ask_all
from .replica.logs import SERVE_LOG, log_to_stderr
from .replica.placement import ResourceRequest
from .scaling import wanted_replicas
from .serve_instance import at_serve_address
from .shared_state import SharedReplica, SharedRequestCounts, SharedResponses

INGRESS = "Ingress"
ENGINE = "Engine"
PREFILL = "Prefill"
_SPARE_CONNECTIONS = 8192  # beyond the queue, so that it is the ingress that refuses, and /health still answers
_HEAD_NODE = "node:__internal_head__"
_SEARCH_PERIOD_S = 0.5
_CLEAN_UP_S = 5
# Serve's own cap for each replica. A new controller counts every sick replica that it finds as a failed start.
_STARTS_PER_REPLICA = 3
_SURGE_PERCENT = 20  # rounded up to a replica


@dataclass
class ServeDiscovery:
    handle: Any
    least: int

    async def replica_infos(self) -> list[ReplicaInfo]:
        return await ask_all(self.handle, "replica_info")

    async def wake(self) -> None:
        await self.handle.replica_info.remote()  # a call that waits in Serve's own queue is what starts a first replica

    async def wait_for_replica_of(self, args_digest: str) -> None:
        """So that the ingress of an update whose engine fails never answers in its name from the old replicas."""
        while args_digest not in (digests := await ask_all(self.handle, "args_digest")):
            if not digests and self.least == 0:
                await self.wake()
            await asyncio.sleep(_SEARCH_PERIOD_S)


@dataclass
class SharedRegistry:
    """A `RegistryReplica`, as an ingress sees it."""

    handle: Any

    async def names(self) -> list[str]:
        return await self.handle.names.remote()

    async def find(self, name: str) -> Adapter | None:
        return await self.handle.find.remote(name)

    async def add(self, adapter: Adapter) -> str:
        return await self.handle.add.remote(adapter)

    async def remove(self, name: str) -> Adapter | None:
        return await self.handle.remove.remote(name)


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: ServerConfig, args_digest: str, engines: Any, prefills: Any, adapters: Any, shared: Any
    ) -> None:
        keep_replica_on_loopback()
        log_to_stderr(config.log_level)
        _log_notices(config)
        config = await asyncio.to_thread(at_serve_address, config)
        model = await asyncio.to_thread(ServedModel.load, config)
        fleet = ServeDiscovery(engines, config.size.least)
        prefill_fleet = None if prefills is None else ServeDiscovery(prefills, config.prefill_size.least)
        await fleet.wait_for_replica_of(args_digest)
        self._router = Router(fleet, prefill_fleet, config, model.vocabulary)
        await self._router.connect()
        registry = LocalRegistry(config.adapters) if adapters is None else SharedRegistry(adapters)
        store = None if shared is None else SharedResponses(shared)
        counts = None if shared is None else SharedRequestCounts(shared, ingress=secrets.token_hex(8))
        self._app = create_app(config, model, self._router, registry, responses=store, counts=counts)
        self._logging = asyncio.create_task(log_stats(self._router))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def drain(self) -> None:
        await self._router.drain()

    async def give_up(self, reason: str) -> None:
        self._router.fail_all(reason)
        await self._router.drain()


def bind_args(args: Mapping[str, Any]) -> Any:
    """What fails here fails before Serve has touched a running replica."""
    refuse_keys_in_args([name_of(key) for key in args])
    config = pinned(at_serve_address(read_server_options(args)))
    checkpoint = check_model(config)
    ServedModel.load(config)
    config = replace(config, notices=(*config.notices, *checkpoint.notices))
    _log_notices(config)
    return bind(config, args_digest=hashlib.sha256(repr(sorted(args.items())).encode()).hexdigest())


def bind(config: ServerConfig, args_digest: str = "") -> Any:
    """`args_digest` tells one version of a deployed config from the next."""
    ingress: Any = serve.deployment(
        name=INGRESS,
        num_replicas=config.num_ingress_replicas,
        ray_actor_options=_light_actor(config),
        max_ongoing_requests=config.max_num_queued_reqs + _SPARE_CONNECTIONS,
        max_constructor_retry_count=_STARTS_PER_REPLICA * config.num_ingress_replicas,
        max_surge_percent=100,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_timeout + _CLEAN_UP_S,
    )(serve.ingress()(Ingress))
    engines = _bind_replicas(ENGINE, config.decode_engine, config.size, config, args_digest)
    prefills = None
    if config.prefill_engine:
        prefills = _bind_replicas(PREFILL, config.prefill_engine, config.prefill_size, config, args_digest)
    adapters = _bind_registry(config) if config.lora_dir else None
    shared = _bind_shared(config) if config.num_ingress_replicas > 1 else None
    return ingress.bind(config, args_digest, engines, prefills, adapters, shared)


def _light_actor(config: ServerConfig) -> dict[str, Any]:
    """Ray never lets go of a node that has an actor, so in a GPU cluster those with no GPU stay on the head."""
    scales = config.size.least < config.size.most or config.prefill_size.least < config.prefill_size.most
    if ResourceRequest.of(config.engine).gpus and (scales or config.num_ingress_replicas == 1):
        return {"num_cpus": 0, "resources": {_HEAD_NODE: 0.001}}
    return {"num_cpus": 0}


def _bind_shared(config: ServerConfig) -> Any:
    store: Any = serve.deployment(name="Shared", ray_actor_options=_light_actor(config), max_ongoing_requests=1024)
    return store(SharedReplica).bind()


def _bind_registry(config: ServerConfig) -> Any:
    registry: Any = serve.deployment(name="Adapters", ray_actor_options=_light_actor(config), max_ongoing_requests=1024)
    scope = config.engine.model, config.lora_dir, config.engine.max_lora_rank
    return registry(RegistryReplica).bind(config.adapters, scope)


def _bind_replicas(name: str, engine: EngineConfig, size: Size, config: ServerConfig, args_digest: str) -> Any:
    count: dict[str, Any] = {"num_replicas": size.most}
    if size.least < size.most:
        period = min(2.0, max(0.5, config.upscale_delay / 2))
        count = {
            "autoscaling_config": {
                "min_replicas": size.least,
                "initial_replicas": max(1, size.least),  # so that a mistake shows at start-up
                "max_replicas": size.most,
                "upscale_delay_s": config.upscale_delay,
                "downscale_delay_s": config.downscale_delay,
                "metrics_interval_s": period,
                "look_back_period_s": 3 * period,
                "policy": {"policy_function": wanted_replicas},
            }
        }
    # Of several replicas, Serve stops a few, and spares the rest if their successors fail. None needs prefill.
    may_be_alone = name == ENGINE and size.least <= 1
    deployment: Any = serve.deployment(
        name=name,
        ray_actor_options=_light_actor(config),
        max_ongoing_requests=1024,
        max_constructor_retry_count=_STARTS_PER_REPLICA * size.most,
        max_surge_percent=_SURGE_PERCENT if may_be_alone else 0,
        health_check_period_s=1,
        health_check_timeout_s=15,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=config.drain_timeout + _CLEAN_UP_S,
        **count,
    )(EngineReplica)
    resources = ResourceRequest.of(engine)
    settings = ReplicaSettings(
        engine=resources.pin_device(engine),
        resources=resources,
        placement_timeout=config.placement_timeout,
        stall_timeout=config.stall_timeout,
        drain_timeout=config.drain_timeout,
        target_ongoing_requests=config.target_ongoing_requests,
        log_level=config.log_level,
        args_digest=args_digest,
    )
    return deployment.bind(settings)


def _log_notices(config: ServerConfig) -> None:
    for notice in config.notices:
        SERVE_LOG.warning("notice: %s", notice)
