"""Sends each request to the best DP rank, and resumes it on another if its replica is lost."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import InputProcessor
from ...workers.core.outputs import Finish, RequestMetrics, RequestUpdate
from ...workers.core.request import Request
from ..settings.options import ServerConfig
from .inflight_request import InflightRequest
from .output_queue import OutputQueue
from .policy import blocks_of, choose
from .prefills import HandoffTerms, Prefills
from .rank_client import RankClient, num_seqs_of
from .replica_client import ReplicaClient
from .replica_pool import ReplicaDiscovery, ReplicaPool

_DRAIN_PERIOD_S = 0.25  # which is also the time that the last reply gets to be written


class QueueFull(Exception):
    pass


class ReplicaUnavailable(Exception):
    pass


class KillsReplicas(Exception):
    pass


class Router:
    input_processor: InputProcessor  # of the rank with the least room, so that a request can go to any

    def __init__(
        self, engines: ReplicaDiscovery, prefills: ReplicaDiscovery | None, config: ServerConfig, vocabulary: str
    ) -> None:
        terms = HandoffTerms(config.pd_entrance, config.pd_min_prompt_tokens, config.pd_timeout)
        self._pool = ReplicaPool(engines, vocabulary, self)
        self._prefills = Prefills(prefills, vocabulary, terms) if prefills else None
        self._pools = [self._pool, *([self._prefills.pool] if self._prefills else [])]
        self._max_queued = config.max_num_queued_reqs
        self._resume_timeout = config.resume_timeout
        self._ranks_per_replica = config.engine.data_parallel_size
        self._requests: dict[str, InflightRequest] = {}
        self._stranded: dict[InflightRequest, asyncio.TimerHandle] = {}  # those with no rank, and when each gives up
        self._on_trial: InflightRequest | None = None
        self._connected = asyncio.Event()
        self._closed = False

    async def connect(self) -> None:
        """Only a replica knows the limits that requests are checked against."""
        self._following = [asyncio.create_task(pool.follow()) for pool in self._pools]
        while not self._connected.is_set():
            self._pool.wake()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), 1)

    async def drain(self) -> None:
        """Takes no more requests, and returns when the last has ended."""
        self._closed = True
        busy = True
        while busy:
            busy = bool(self._requests)
            await asyncio.sleep(_DRAIN_PERIOD_S)

    def fail_all(self, reason: str) -> None:
        """No replica will come, so the requests that wait for one end now."""
        for inflight in list(self._stranded):
            self._fail(inflight, ReplicaUnavailable(reason))

    def require_service(self) -> None:
        if self._closed or self._pool.broken:
            raise ReplicaUnavailable("the server is stopping" if self._closed else "the engine is being restarted")

    @property
    def replicas(self) -> list[ReplicaClient]:
        return [replica for pool in self._pools for replica in pool.connected]

    def status(self) -> list[dict[str, Any]]:
        return [status for pool in self._pools for status in pool.status()]

    def runs_adapter(self, name: str) -> bool:
        """For this ingress or for another."""
        adapters = (inflight.request.adapter for inflight in self._requests.values())
        if any(adapter and adapter.name == name for adapter in adapters):
            return True
        return any(name in rank.stats.adapters for replica in self.replicas for rank in replica.ranks)

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[OutputQueue]:
        """Whatever has not finished when the block ends is aborted."""
        self.require_service()
        ranks = max(1, self._pool.least, len(self._pool.connected)) * self._ranks_per_replica
        capacity = ranks * self.input_processor.max_num_seqs + self._max_queued
        num_seqs = sum(map(num_seqs_of, requests))
        if num_seqs > capacity:
            field, what = ("num_beams", "beams") if requests[0].beams else ("n", "choices")
            raise InvalidRequest(field, f"the call has {num_seqs} {what}, and this server holds {capacity} at once")
        num_placed = sum(replica.load for replica in self._pool.connected)
        num_stranded = sum(inflight.num_seqs for inflight in self._stranded)
        if num_placed + num_stranded + num_seqs > capacity:
            raise QueueFull("the server's queue is full; try again shortly")
        output_queue = OutputQueue()
        inflights = [InflightRequest(request, output_queue) for request in requests]
        self._requests |= {inflight.request.id: inflight for inflight in inflights}
        try:
            for prompt, samples in groupby(
                inflights, lambda inflight: inflight.request.prompt
            ):  # they share their prefix
                if not self._pool.ready:
                    for inflight in samples:
                        self._strand(inflight)
                elif not self._place(list(samples)):
                    raise self.input_processor.too_long("prompt", "is too long", len(prompt))
            yield output_queue
        finally:
            self._abort([inflight for inflight in inflights if inflight.request.id in self._requests])

    def replica_ready(self, replica: ReplicaClient) -> None:
        candidates = [ready.info.endpoints[0].input_processor for ready in self._pool.ready or [replica]]
        self.input_processor = min(candidates, key=lambda input_processor: input_processor.max_length)
        self._connected.set()
        self._resume()

    def replica_lost(self, replica: ReplicaClient) -> None:
        if self._on_trial and self._on_trial.rank in replica.ranks:
            self._on_trial = None
        for inflight in [inflight for inflight in self._requests.values() if inflight.rank in replica.ranks]:
            if self._prefills:
                self._prefills.abort(inflight.request.id)
            if replica.draining or inflight.record_loss():
                self._strand(inflight)
            else:
                self._fail(inflight, KillsReplicas(f"{inflight.losses} replicas stopped while running this request"))
        self._resume()

    def deliver(self, update: RequestUpdate) -> None:
        inflight = self._requests.pop(update.id) if update.finish else self._requests[update.id]
        inflight.deliver(update)
        if self._prefills:
            self._prefills.release(update)
        if inflight is self._on_trial and (update.finish or not inflight.on_trial):
            self._on_trial = None
            self._resume()

    def _place(self, inflights: list[InflightRequest]) -> bool:
        first = inflights[0]
        places = [(rank, replica) for rank, replica in self._pool.places if first.fits(rank)]
        if not places:
            return False
        has_choice = len(places) > 1 or self._prefills is not None
        blocks = blocks_of(first.request, places[0][0].endpoint.block_hasher) if has_choice else []
        decision = choose(places, len(first.request.prompt), blocks)
        requests = [inflight.assign(decision.rank) for inflight in inflights]
        # A suspect must not take a prefill replica down with it too.
        routes = self._prefills.arrange(requests, decision, blocks) if self._prefills and not first.losses else {}
        decision.rank.expect(first.request.id, 0 if routes else decision.missing_tokens, decision.missing_blocks)
        decision.rank.submit(requests, routes)
        return True

    def _resume(self) -> None:
        """Suspects go one at a time, so that the one that kills replicas does not take the others down with it."""
        for inflight in sorted(self._stranded, key=lambda inflight: -inflight.failed_trials):
            if inflight not in self._stranded or (inflight.on_trial and self._on_trial):
                continue
            together = self._stranded_with(inflight)
            if self._place(together):
                for placed in together:
                    self._stranded.pop(placed).cancel()
                if inflight.on_trial:
                    self._on_trial = inflight
            elif self._pool.complete:
                why = "the engine stopped, and came back with other weights, other kernels or less memory"
                self._fail(inflight, ReplicaUnavailable(why))

    def _stranded_with(self, inflight: InflightRequest) -> list[InflightRequest]:
        """Apart, the requests of a beam search would each run all of it."""
        if inflight.request.beams is None:
            return [inflight]
        return [other for other in self._stranded if other.request.parent_id == inflight.request.parent_id]

    def _strand(self, inflight: InflightRequest) -> None:
        inflight.unassign()
        self._pool.wake()
        left = inflight.seconds_left
        later = asyncio.get_running_loop().call_later
        if left and left < self._resume_timeout:
            self._stranded[inflight] = later(left, self._time_out, inflight)
        else:
            self._stranded[inflight] = later(self._resume_timeout, self._give_up, inflight)

    def _give_up(self, inflight: InflightRequest) -> None:
        if self._on_trial:  # the engine is back, and this one only waits for its turn
            self._strand(inflight)
            return
        why = "the engine stopped during the request, and was not back" if inflight.losses else "no replica was ready"
        self._fail(inflight, ReplicaUnavailable(f"{why} within {self._resume_timeout:g} s"))

    def _time_out(self, inflight: InflightRequest) -> None:
        self._forget(inflight)
        message = f"the request passed its timeout of {inflight.request.timeout:g} s while it waited for a replica"
        inflight.deliver(
            RequestUpdate(inflight.request.id, finish=Finish("timeout", RequestMetrics(), message=message))
        )

    def _fail(self, inflight: InflightRequest, error: Exception) -> None:
        self._forget(inflight)
        inflight.output_queue.fail(error)

    def _abort(self, inflights: list[InflightRequest]) -> None:
        by_rank: dict[RankClient, list[str]] = defaultdict(list)
        for inflight in inflights:
            self._forget(inflight)
            if inflight.rank:
                by_rank[inflight.rank].append(inflight.request.id)
        for rank, ids in by_rank.items():
            rank.abort(ids)
        if self._on_trial in inflights:
            self._on_trial = None
            self._resume()

    def _forget(self, inflight: InflightRequest) -> None:
        del self._requests[inflight.request.id]
        if self._prefills:
            self._prefills.abort(inflight.request.id)
        if timer := self._stranded.pop(inflight, None):
            timer.cancel()
