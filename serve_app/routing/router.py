"""Sends each request to the best DP rank, and resumes it on another if its replica is lost."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from typing import Any

from ...workers.core.errors import InvalidRequest
from ...workers.core.input_processor import RequestRules
from ...workers.core.outputs import Finish, RequestMetrics, RequestUpdate
from ...workers.core.request import Request
from ..settings.options import ServerConfig
from .inflight_request import Flight
from .output_queue import Inbox
from .policy import blocks_of, choose
from .prefills import Prefills, Terms
from .rank_client import RankClient, seats_of
from .replica_client import ReplicaClient
from .replica_pool import Fleet, ReplicaPool

_DRAIN_PERIOD_S = 0.25  # which is also the time that the last reply gets to be written


class QueueFull(Exception):
    pass


class ReplicaUnavailable(Exception):
    pass


class KillsReplicas(Exception):
    pass


class Router:
    rules: RequestRules  # of the rank with the least room, so that a request can go to any

    def __init__(self, engines: Fleet, prefills: Fleet | None, config: ServerConfig, vocabulary: str) -> None:
        terms = Terms(config.pd_entrance, config.pd_min_prompt_tokens, config.pd_timeout)
        self._pool, self._prefills = (
            ReplicaPool(engines, vocabulary, self),
            Prefills(prefills, vocabulary, terms) if prefills else None,
        )
        self._pools = [self._pool, *([self._prefills.pool] if self._prefills else [])]
        self._max_queued, self._resume_timeout = config.max_num_queued_reqs, config.resume_timeout
        self._ranks_per_replica = config.engine.data_parallel_size
        self._flights: dict[str, Flight] = {}
        self._stranded: dict[Flight, asyncio.TimerHandle] = {}  # those with no rank, and when each gives up
        self._on_trial: Flight | None = None
        self._connected, self._closed = asyncio.Event(), False

    async def connect(self) -> None:
        """Only a replica knows the limits that requests are checked against."""
        self._following = [asyncio.create_task(pool.follow()) for pool in self._pools]
        while not self._connected.is_set():
            self._pool.wake()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._connected.wait(), 1)

    async def drain(self) -> None:
        """Takes no more requests, and returns when the last has ended."""
        self._closed, busy = True, True
        while busy:
            busy = bool(self._flights)
            await asyncio.sleep(_DRAIN_PERIOD_S)

    def fail_all(self, reason: str) -> None:
        """No replica will come, so the requests that wait for one end now."""
        for flight in list(self._stranded):
            self._fail(flight, ReplicaUnavailable(reason))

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
        own = (flight.request.adapter for flight in self._flights.values())
        reported = (rank.stats.adapters for replica in self.replicas for rank in replica.ranks)
        return any(adapter and adapter.name == name for adapter in own) or any(name in names for names in reported)

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[Inbox]:
        """Whatever has not finished when the block ends is aborted."""
        self.require_service()
        ranks = max(1, self._pool.least, len(self._pool.connected)) * self._ranks_per_replica
        capacity = ranks * self.rules.max_num_seqs + self._max_queued
        if (seats := sum(map(seats_of, requests))) > capacity:
            field, what = ("num_beams", "beams") if requests[0].beams else ("n", "choices")
            raise InvalidRequest(field, f"the call has {seats} {what}, and this server holds {capacity} at once")
        held = sum(replica.load for replica in self._pool.connected) + sum(flight.seats for flight in self._stranded)
        if held + seats > capacity:
            raise QueueFull("the server's queue is full; try again shortly")
        inbox = Inbox()
        flights = [Flight(request, inbox) for request in requests]
        self._flights |= {flight.request.id: flight for flight in flights}
        try:
            for _, samples in groupby(flights, lambda flight: flight.request.prompt):  # they share their prefix
                if not self._pool.ready:
                    for flight in samples:
                        self._strand(flight)
                elif not self._place(list(samples)):
                    raise InvalidRequest("prompt", f"is too long: {self.rules.length_limit}")
            yield inbox
        finally:
            self._abort([flight for flight in flights if flight.request.id in self._flights])

    def replica_ready(self, replica: ReplicaClient) -> None:
        self.rules = min(
            (one.card.endpoints[0].rules for one in self._pool.ready or [replica]), key=lambda rules: rules.max_length
        )
        self._connected.set()
        self._resume()

    def replica_lost(self, replica: ReplicaClient) -> None:
        self._on_trial = None if self._on_trial and self._on_trial.rank in replica.ranks else self._on_trial
        for flight in [flight for flight in self._flights.values() if flight.rank in replica.ranks]:
            if self._prefills:
                self._prefills.abort(flight.request.id)
            if replica.draining or flight.blame():
                self._strand(flight)
            else:
                self._fail(flight, KillsReplicas(f"{flight.losses} replicas stopped while running this request"))
        self._resume()

    def deliver(self, update: RequestUpdate) -> None:
        flight = self._flights.pop(update.id) if update.finish else self._flights[update.id]
        flight.deliver(update)
        if self._prefills:
            self._prefills.note(update)
        if flight is self._on_trial and (update.finish or not flight.on_trial):
            self._on_trial = None
            self._resume()

    def _place(self, flights: list[Flight]) -> bool:
        first, places = flights[0], self._pool.places
        if not (places := [(rank, replica) for rank, replica in places if first.fits(rank)]):
            return False
        has_choice = len(places) > 1 or self._prefills is not None
        blocks = blocks_of(first.request, places[0][0].endpoint.prefixes) if has_choice else []
        choice = choose(places, len(first.request.prompt), blocks)
        requests = [flight.board(choice.rank) for flight in flights]
        # A suspect must not take a prefill replica down with it too.
        routes = self._prefills.arrange(requests, choice, blocks) if self._prefills and not first.losses else {}
        choice.rank.expect(first.request.id, 0 if routes else choice.missing_tokens, choice.missing_blocks)
        choice.rank.submit(requests, routes)
        return True

    def _resume(self) -> None:
        """Suspects go one at a time, so that the one that kills replicas does not take the others down with it."""
        for flight in sorted(self._stranded, key=lambda flight: -flight.failed_trials):
            if flight not in self._stranded or (flight.on_trial and self._on_trial):
                continue
            if self._place(together := self._stranded_with(flight)):
                for one in together:
                    self._stranded.pop(one).cancel()
                self._on_trial = flight if flight.on_trial else self._on_trial
            elif self._pool.complete:
                why = "the engine stopped, and came back with other weights, other kernels or less memory"
                self._fail(flight, ReplicaUnavailable(why))

    def _stranded_with(self, flight: Flight) -> list[Flight]:
        """Apart, the requests of a beam search would each run all of it."""
        if flight.request.beams is None:
            return [flight]
        return [one for one in self._stranded if one.request.family == flight.request.family]

    def _strand(self, flight: Flight) -> None:
        flight.strand()
        self._pool.wake()
        left, later = flight.seconds_left, asyncio.get_running_loop().call_later
        if left and left < self._resume_timeout:
            self._stranded[flight] = later(left, self._time_out, flight)
        else:
            self._stranded[flight] = later(self._resume_timeout, self._give_up, flight)

    def _give_up(self, flight: Flight) -> None:
        if self._on_trial:  # the engine is back, and this one only waits for its turn
            self._strand(flight)
            return
        why = "the engine stopped during the request, and was not back" if flight.losses else "no replica was ready"
        self._fail(flight, ReplicaUnavailable(f"{why} within {self._resume_timeout:g} s"))

    def _time_out(self, flight: Flight) -> None:
        self._forget(flight)
        message = f"the request passed its timeout of {flight.request.timeout:g} s while it waited for a replica"
        flight.deliver(RequestUpdate(flight.request.id, finish=Finish("timeout", RequestMetrics(), message=message)))

    def _fail(self, flight: Flight, error: Exception) -> None:
        self._forget(flight)
        flight.inbox.fail(error)

    def _abort(self, flights: list[Flight]) -> None:
        by_rank: dict[RankClient, list[str]] = defaultdict(list)
        for flight in flights:
            self._forget(flight)
            if flight.rank:
                by_rank[flight.rank].append(flight.request.id)
        for rank, ids in by_rank.items():
            rank.abort(ids)
        if self._on_trial in flights:
            self._on_trial = None
            self._resume()

    def _forget(self, flight: Flight) -> None:
        del self._flights[flight.request.id]
        if self._prefills:
            self._prefills.abort(flight.request.id)
        if timer := self._stranded.pop(flight, None):
            timer.cancel()
