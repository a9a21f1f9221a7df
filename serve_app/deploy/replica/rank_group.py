"""A replica's rank actors. At the first failure all are ended: the others would wait in a collective for ever."""

import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from collections.abc import Callable
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ....workers.core.config import EngineConfig
from ....workers.core.errors import StartupError
from ....workers.core.outputs import EngineStats
from ....workers.rank.actor import CONCURRENCY_GROUPS, RUNTIME_ENV, RankActor
from ....workers.rank.protocol import Endpoint, RankInfo
from ....workers.rank.ray_transport import NAMESPACE
from ....workers.rank.watchdog import Watchdog
from .placement import ResourceRequest

logger = logging.getLogger(__name__)

_START_UP_PATIENCE_S = 300  # imports and the first connections show no progress
_LONGEST_PERIOD_S = 5.0  # between questions, which take time from the kernels; a death is heard of at once
_LAST_WORDS_S = 1
_DRAIN_PERIOD_S = 0.5


class RankGroup:
    def __init__(
        self, config: EngineConfig, resources: ResourceRequest, placement: PlacementGroup, stall_timeout: float
    ) -> None:
        self.failure: str | None = None
        self.summary = ""
        self.sites: list[RankInfo] = []
        self.endpoints: list[Endpoint] = []
        self._config = config
        self._placement = placement
        self._stall_timeout = stall_timeout
        self._period = min(_LONGEST_PERIOD_S, stall_timeout / 5)
        self._now = 0.0  # counts the watch's own turns, so that a pause of this process is not laid to the ranks
        self._watchdog = Watchdog(resources.ranks, self._now)
        self._running: asyncio.Task[None] | None = None
        self._questions: dict[int, asyncio.Task[None]] = {}
        rank_class: Any = ray.remote(concurrency_groups=CONCURRENCY_GROUPS)(RankActor)  # type: ignore[call-overload]
        self._actors = [
            rank_class.options(
                name=name,
                namespace=NAMESPACE,
                num_cpus=resources.cpus,
                num_gpus=resources.gpus,
                runtime_env=RUNTIME_ENV if resources.gpus else None,
                scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
            ).remote(name)
            for bundle, name in enumerate(f"rank-{secrets.token_hex(8)}" for _ in range(resources.ranks))
        ]

    async def start(self) -> None:
        try:
            await self._number_ranks()
            rendezvous = None
            if len(self._actors) > 1:
                one_machine = len({site.machine for site in self.sites}) == 1
                rendezvous = await self._actors[0].open_rendezvous.remote(one_machine)
            starts = self._on_each(lambda actor, rank: actor.start.remote(self._config, rank, rendezvous))
            patience = max(self._stall_timeout, _START_UP_PATIENCE_S)
            if failure := await self._watch(starts, lambda: self._watchdog.stall(self._now, patience)):
                raise StartupError(failure)
            self.summary = await self._actors[0].summary.remote()
        except BaseException:
            self.end()
            raise
        self.endpoints = [endpoint for start in starts if (endpoint := start.result())]
        self._running = asyncio.create_task(self._run())

    async def stats(self) -> list[EngineStats]:
        """Of each DP rank."""
        return await asyncio.gather(*(actor.stats.remote() for actor in self._leaders))

    async def drain(self, timeout: float) -> None:
        """The first pause lets the ingresses hear of it, and lets what they had already sent arrive."""
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):
            async with asyncio.timeout(timeout):
                quiet = 0
                while self.endpoints and not self.failure and quiet < 2:
                    done = await asyncio.gather(*(actor.drain.remote() for actor in self._leaders))
                    quiet = quiet + 1 if all(done) else 0
                    await asyncio.sleep(_DRAIN_PERIOD_S * (quiet < 2))
        if self._running:
            self._running.cancel()  # or it would report their end as a failure

    @property
    def _leaders(self) -> list[Any]:
        return self._actors[:: self._config.layout.tp]

    def end(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._placement)  # with which Ray also ends a process that no longer answers

    async def _number_ranks(self) -> None:
        """Bundles are in no order. Ranks go node by node, the fullest first, so that few TP groups span two."""
        sites: list[RankInfo] = await asyncio.gather(*(actor.locate.remote() for actor in self._actors))
        crowd = Counter(site.node_id for site in sites)
        keys = [(-crowd[site.node_id], site.node_id, site.gpu or 0) for site in sites]
        order = sorted(range(len(sites)), key=keys.__getitem__)
        self._actors = [self._actors[index] for index in order]
        self.sites = [sites[index] for index in order]

    async def _run(self) -> None:
        self._watchdog = Watchdog(len(self._actors), self._now)
        loops = self._on_each(lambda actor, _: actor.run.remote())
        try:
            self.failure = await self._watch(loops, lambda: self._watchdog.stall(self._now, self._stall_timeout))
        finally:
            self.failure = self.failure or "the watch on its ranks has stopped"
            self.end()

    def _on_each(self, call: Callable[[Any, int], Any]) -> list[asyncio.Future[Any]]:
        futures = [asyncio.ensure_future(call(actor, rank)) for rank, actor in enumerate(self._actors)]
        for future in futures:  # once one has failed, the failures of the others are no news
            future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return futures

    async def _watch(self, calls: list[asyncio.Future[Any]], verdict: Callable[[], str | None]) -> str | None:
        """Until all the calls have returned. If one fails first, or `verdict` finds fault, returns why."""
        while not all(call.done() and not call.exception() for call in calls):
            self._ask_everyone()
            await asyncio.wait(calls, timeout=self._period, return_when=asyncio.FIRST_EXCEPTION)
            self._now += self._period
            if any(_error_of(call) for call in calls) or verdict():
                return await self._report(calls, verdict())
        return None

    def _ask_everyone(self) -> None:
        async def ask(rank: int) -> None:
            with contextlib.suppress(ray.exceptions.RayError):
                health = await self._actors[rank].health.remote()
                self._watchdog.record(rank, health, self._now)

        for rank in range(len(self._actors)):
            if rank not in self._questions or self._questions[rank].done():
                self._questions[rank] = asyncio.create_task(ask(rank))

    async def _report(self, calls: list[asyncio.Future[Any]], verdict: str | None) -> str:
        self._ask_everyone()
        await asyncio.wait(self._questions.values(), timeout=_LAST_WORDS_S)
        errors = {rank: error for rank, call in enumerate(calls) if (error := _error_of(call))}
        if mistakes := [error for error in errors.values() if isinstance(error, StartupError)]:
            return str(getattr(mistakes[0], "cause", mistakes[0]))  # the user's to fix, and no stack would help
        died = [rank for rank, error in errors.items() if isinstance(error, ray.exceptions.RayActorError)]
        reason = f"rank {died[0]} has died" if died else f"rank {min(errors)} has failed" if errors else str(verdict)
        lines = [f"{reason}; ending all {len(calls)} rank(s) of its replica"]
        layout = self._config.layout
        for rank, site in enumerate(self.sites):
            place = f"TP {layout.tp_rank(rank)}, DP {layout.dp_rank(rank)}, pid {site.pid} on {site.host}"
            lines.append(f"  rank {rank} ({place}), {self._watchdog.describe(rank, self._now)}")
            if rank in errors and rank not in died:
                lines += [f"    {line}" for line in str(errors[rank]).splitlines()]
        logger.error("\n".join(lines))
        return reason


def _error_of(call: asyncio.Future[Any]) -> BaseException | None:
    return call.exception() if call.done() else None
