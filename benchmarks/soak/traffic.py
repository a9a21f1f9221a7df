"""Sends the cases as impatient, slow and careless clients would, while parts of the server are killed."""

import asyncio
import contextlib
import json
import math
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp

from .cases import BAD_CASES, CHAT, Case, Json, probe_for, valid_cases
from .replies import Refused, of_stream, of_whole

_HANG_S = 300  # a request may have to wait for a replica to start
_SETTLING_S = 10
_NOTICING_S = 2  # until the proxy sends no more to an ingress that was killed
_INGRESS_LOST = "HTTP 500: Internal Server Error"
_JSON = {"Content-Type": "application/json"}
_SALTS = 6
_MOST_FAULTS_KEPT = 100


@dataclass(frozen=True)
class SoakPlan:
    seconds: float
    requests: int  # it goes on until both have been reached
    clients: int
    kill_every: float
    seed: int
    cases: int = 120


@dataclass
class SoakOutcome:
    sent: Counter[str] = field(default_factory=Counter)  # by the client's behaviour
    kills: int = 0
    ingress_kills: int = 0  # among those
    resent: int = 0  # after them
    accepted_tokens: int = 0
    most_preemptions: int = 0  # that any replica has reported
    fault_count: int = 0
    faults: list[str] = field(default_factory=list)

    def fault(self, what: str) -> None:
        self.fault_count += 1
        self.faults = [*self.faults, what[:500]][:_MOST_FAULTS_KEPT]


class Soak:
    """`kill` is given the status of a replica, and is called only while all of them are ready.

    `kill_ingress` says whether it had one to spare. `reference_url` is the server whose answers are right; by default,
    this one when it runs a request alone.
    """

    def __init__(
        self,
        url: str,
        plan: SoakPlan,
        kill: Callable[[Json], None],
        kill_ingress: Callable[[], bool] = lambda: False,
        reference_url: str | None = None,
    ) -> None:
        self._url = url
        self._reference_url = reference_url or url
        self._plan = plan
        self._kill = kill
        self._kill_ingress = kill_ingress
        self._ingress_killed_at = -math.inf
        self.outcome = SoakOutcome()

    async def run(self, on_start: Callable[[], None] = lambda: None) -> SoakOutcome:
        rng = random.Random(self._plan.seed)
        timeout = aiohttp.ClientTimeout(_HANG_S)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._http:
            models = [model["id"] for model in (await self._get("/v1/models"))["data"]]
            features = {name: await self._takes(probe_for(rng, name)) for name in ("images", "tools")}
            cases = valid_cases(rng, self._plan.cases, models, **features)
            plain = {"speculation": False, "cache_salt": "alone"}
            alone = [(case, await self._answer(case, plain, url=self._reference_url)) for case in cases]
            self._deadline = time.monotonic() + self._plan.seconds
            on_start()
            clients = [self._client(random.Random(rng.random()), alone) for _ in range(self._plan.clients)]
            await asyncio.gather(self._killer(rng), *clients)
            await self._check_clean()
        return self.outcome

    @property
    def _goes_on(self) -> bool:
        return time.monotonic() < self._deadline or self.outcome.sent.total() < self._plan.requests

    async def _client(self, rng: random.Random, alone: list[tuple[Case, Any]]) -> None:
        while self._goes_on:
            [manner] = rng.choices(("plain", "slow", "leaves", "bad"), (65, 10, 15, 10))
            case, expected = (rng.choice(BAD_CASES), None) if manner == "bad" else rng.choice(alone)
            # Under a salt that comes again, prefixes and remembered replies are used. New ones make the caches evict.
            salt = {"cache_salt": str(rng.randrange(_SALTS) if rng.random() < 0.7 else rng.random())}
            self.outcome.sent[manner] += 1
            try:
                if manner == "leaves":
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(
                            self._insist(partial(self._answer, case, salt)), 10 ** rng.uniform(-2.5, 0)
                        )
                elif await self._insist(partial(self._answer, case, salt, 0.05 * (manner == "slow"))) != expected:
                    self.outcome.fault(f"{case.kind}: not the answer that it gets alone: {case.body!r}")
            except Refused as refusal:
                if manner != "bad" or refusal.status not in (400, 404):
                    self.outcome.fault(f"{case.kind}: {refusal}")
            except (aiohttp.ClientError, TimeoutError) as error:
                self.outcome.fault(f"{case.kind}: {error!r}")

    async def _insist(self, ask: Callable[[], Awaitable[Any]]) -> Any:
        """As the SDKs do, but only for what a killed ingress explains."""
        while True:
            asked_at = time.monotonic()
            try:
                return await ask()
            except (Refused, aiohttp.ClientError) as error:
                is_from_the_proxy = not isinstance(error, Refused) or str(error) == _INGRESS_LOST
                if not is_from_the_proxy or self._ingress_killed_at < asked_at - _NOTICING_S:
                    raise
                self.outcome.resent += 1

    async def _answer(self, case: Case, extra: Json, pause: float = 0, url: str | None = None) -> Any:
        body = case.body if isinstance(case.body, bytes) else json.dumps(case.body | extra)
        async with self._http.post((url or self._url) + case.route, data=body, headers=_JSON) as response:
            if response.status != 200:
                raise Refused(response.status, await response.text())
            if response.content_type == "application/json":
                reply = await response.json()
                self.outcome.accepted_tokens += reply.get("metrics", {}).get("accepted_tokens", 0)
                return of_whole(case.route, reply)
            events = []
            async for line in response.content:
                if line.startswith(b"data: {"):
                    events.append(json.loads(line[5:]))
                    await asyncio.sleep(pause)
            return of_stream(case.route, events)

    async def _killer(self, rng: random.Random) -> None:
        count = len(await self._replicas())
        killed_at = time.monotonic()
        while self._goes_on:
            await asyncio.sleep(min(1, self._plan.kill_every / 4))
            ready = [replica for replica in await self._replicas() if replica["state"] == "ready"]
            self.outcome.most_preemptions = max(
                [self.outcome.most_preemptions, *(replica["preemptions"] for replica in ready)]
            )
            if len(ready) >= max(2, count) and time.monotonic() - killed_at > self._plan.kill_every:
                if self.outcome.kills % 3 == 2 and self._kill_ingress():
                    self._ingress_killed_at = time.monotonic()
                    self.outcome.ingress_kills += 1
                else:
                    self._kill(rng.choice(ready))
                self.outcome.kills += 1
                killed_at = time.monotonic()

    async def _check_clean(self) -> None:
        for _ in range(10 * _SETTLING_S):
            ready = [replica for replica in await self._replicas() if replica["state"] == "ready"]
            if not (
                busy := [
                    replica for replica in ready if replica["running"] + replica["waiting"] + replica["kv_blocks_used"]
                ]
            ):
                return
            await asyncio.sleep(0.1)
        self.outcome.fault(f"requests or KV blocks are still held at the end: {busy}")

    async def _takes(self, chat: Json) -> bool:
        async with self._http.post(self._url + CHAT, json=chat) as response:
            return response.ok

    async def _replicas(self) -> list[Json]:
        return (await self._insist(partial(self._get, "/worker_status")))["replicas"]

    async def _get(self, route: str) -> Json:
        async with self._http.get(self._url + route) as response:
            if not response.ok:
                raise Refused(response.status, await response.text())
            return await response.json()
