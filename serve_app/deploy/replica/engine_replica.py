"""The Serve replica that owns a group of ranks.

In an update Serve starts the new replica first, and stops the old one only once that is ready. Where the devices do not
suffice for both, the old one lends its own, and takes them back if the new one fails.
"""

import asyncio
import contextlib
import logging
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ray import serve
from ray.serve.exceptions import DeploymentUnavailableError

from ....workers.core.config import EngineConfig
from ....workers.core.outputs import EngineStats
from ....workers.rank.protocol import ReplicaInfo
from ..embedded_ray import keep_replica_on_loopback
from ..scaling import PRESSURE, pressure_of, target_requests
from .logs import SERVE_LOG, log_to_stderr
from .placement import ResourceRequest, reserve
from .rank_group import RankGroup

logger = logging.getLogger(__name__)

_LISTING_TIMEOUT_S = 5
_HANDOVER_S = 5  # for Ray to give freed devices to the replica that waits for them


@dataclass(frozen=True)
class ReplicaSettings:
    engine: EngineConfig
    resources: ResourceRequest
    placement_timeout: float
    stall_timeout: float
    drain_timeout: float
    target_ongoing_requests: float | None
    log_level: str
    args_digest: str


@dataclass(frozen=True)
class Holding:
    """The devices that a replica has, or is about to take back."""

    replica_id: str
    code_version: str | None
    resources: ResourceRequest


async def ask_all(handle: Any, method: str, *arguments: object) -> list[Any]:
    """The answers of a deployment's running replicas, less those that fail or are slow."""
    try:
        asking = handle.broadcast(method, *arguments)
        answers = await asking.results_async(timeout_s=_LISTING_TIMEOUT_S, return_exceptions=True)
    except DeploymentUnavailableError:
        return []
    return [answer for answer in answers if answer is not None and not isinstance(answer, BaseException)]


class EngineReplica:
    """Makes its own placement group, since Serve would wait for one for ever and not say what is missing."""

    _ranks: RankGroup | None = None
    _lending: asyncio.Task[None] | None = None

    async def __init__(self, settings: ReplicaSettings) -> None:  # type: ignore[misc]
        keep_replica_on_loopback()
        log_to_stderr(settings.log_level)
        self._settings = settings
        self._context = serve.get_replica_context()
        self._stats: dict[int, EngineStats] = {}
        placement = await reserve(settings.resources, settings.placement_timeout, on_wait=self._borrow_devices)
        await self._start_ranks(placement)

    async def _start_ranks(self, placement: Any) -> None:
        settings = self._settings
        ranks = RankGroup(settings.engine, settings.resources, placement, settings.stall_timeout)
        await ranks.start()
        self._ranks = ranks
        SERVE_LOG.info(ranks.summary)

    async def replica_info(self) -> ReplicaInfo | None:
        if self._ranks is None or self._ranks.failure:
            return None
        name = self._context.replica_id.unique_id
        return ReplicaInfo(name, self._settings.engine.role, self._ranks.sites, self._ranks.endpoints)

    async def summary(self) -> str | None:
        return self._ranks.summary if self._ranks else None

    async def args_digest(self) -> str:
        return self._settings.args_digest

    async def holding(self) -> Holding:
        return Holding(self._context.replica_id.unique_id, self._context.code_version, self._settings.resources)

    async def _borrow_devices(self) -> None:
        """From a replica of an earlier version, if that would be enough."""
        siblings = serve.get_deployment_handle(self._context.deployment, self._context.app_name)
        for held in await ask_all(siblings, "holding"):
            if held.code_version != self._context.code_version and self._settings.resources.fits_instead_of(
                held.resources
            ):
                await ask_all(siblings, "lend_devices", held.replica_id)
                return

    async def lend_devices(self, replica_id: str) -> None:
        if replica_id == self._context.replica_id.unique_id:
            logger.warning("replica %s makes way for a new version, and comes back if that fails", replica_id)
            self._lending = asyncio.create_task(self._lend(self._lending))

    async def _lend(self, earlier: asyncio.Task[None] | None) -> None:
        if earlier:  # Serve tries a new version several times
            earlier.cancel()
            with contextlib.suppress(asyncio.CancelledError, Exception):
                await earlier
        await self._stop_ranks()
        await asyncio.sleep(_HANDOVER_S)
        await self._start_ranks(await reserve(self._settings.resources, timeout=None))

    async def _stop_ranks(self) -> None:
        ranks = self._ranks
        self._ranks = None
        if ranks:
            try:
                await ranks.drain(self._settings.drain_timeout)
            finally:
                ranks.end()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        if self._ranks is None or self._ranks.failure:
            return {}
        engine = self._settings.engine
        num_seqs = self._ranks.endpoints[0].input_processor.max_num_seqs
        requests = target_requests(engine.role, num_seqs, self._settings.target_ongoing_requests)
        earlier = self._stats
        self._stats = dict(enumerate(await self._ranks.stats()))
        each = [pressure_of(now, earlier.get(rank), requests, engine.block_size) for rank, now in self._stats.items()]
        return {PRESSURE: fmean(each)}

    async def check_health(self) -> None:
        if self._ranks and self._ranks.failure:
            raise RuntimeError(self._ranks.failure)
        if self._lending and self._lending.done():
            self._lending.result()  # raises if its ranks did not come back

    async def __del__(self) -> None:
        """Serve sees none of its requests, and so calls this at once."""
        if self._lending:
            self._lending.cancel()
        await self._stop_ranks()
