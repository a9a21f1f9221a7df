"""Sends the cases as impatient, slow and careless clients would, while parts of the server are killed."""

import asyncio
import contextlib
import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from .cases import BAD_CASES, CHAT, Case, Json, image_part, valid_cases

_HANG_S = 300  # a request may have to wait for a replica to start
_SETTLING_S = 10
_CASES = 120
_SALTS = 6
_MOST_FAULTS_KEPT = 100


@dataclass(frozen=True)
class SoakPlan:
    seconds: float
    requests: int  # it goes on until both have been reached
    clients: int
    kill_every: float
    seed: int


@dataclass
class SoakOutcome:
    sent: Counter[str] = field(default_factory=Counter)  # by the client's behaviour
    kills: int = 0
    accepted_tokens: int = 0
    most_preemptions: int = 0  # that any replica has reported
    fault_count: int = 0
    faults: list[str] = field(default_factory=list)

    def fault(self, what: str) -> None:
        self.fault_count += 1
        self.faults = [*self.faults, what[:500]][:_MOST_FAULTS_KEPT]


class Refused(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(f"HTTP {status}: {text}")
        self.status = status


class Soak:
    """`kill` is given the status of a replica, and is called only while all of them are ready."""

    def __init__(self, url: str, plan: SoakPlan, kill: Callable[[Json], None]) -> None:
        self._url = url
        self._plan = plan
        self._kill = kill
        self.outcome = SoakOutcome()

    async def run(self, on_start: Callable[[], None] = lambda: None) -> SoakOutcome:
        rng = random.Random(self._plan.seed)
        timeout = aiohttp.ClientTimeout(_HANG_S)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        async with aiohttp.ClientSession(self._url, connector=connector, timeout=timeout) as self._http:
            models = [model["id"] for model in (await self._get("/v1/models"))["data"]]
            cases = valid_cases(rng, _CASES, models, await self._reads_images(rng))
            alone = [(case, await self._answer(case, {"speculation": False, "cache_salt": "alone"})) for case in cases]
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
                        await asyncio.wait_for(self._answer(case, salt), 10 ** rng.uniform(-2.5, 0))
                elif await self._answer(case, salt, pause=0.05 * (manner == "slow")) != expected:
                    self.outcome.fault(f"{case.kind}: not the answer that it gets alone: {case.body!r}")
            except Refused as refusal:
                if manner != "bad" or refusal.status not in (400, 404):
                    self.outcome.fault(f"{case.kind}: {refusal}")
            except (aiohttp.ClientError, TimeoutError) as error:
                self.outcome.fault(f"{case.kind}: {error!r}")

    async def _answer(self, case: Case, extra: Json, pause: float = 0) -> Any:
        """All of a reply that must not depend on the batch."""
        body = case.body if isinstance(case.body, bytes) else json.dumps(case.body | extra)
        async with self._http.post(case.route, data=body, headers={"Content-Type": "application/json"}) as response:
            if response.status != 200:
                raise Refused(response.status, await response.text())
            if response.content_type == "application/json":
                reply = await response.json()
                self.outcome.accepted_tokens += reply.get("metrics", {}).get("accepted_tokens", 0)
                return reply.get("data") or reply["choices"]
            choices: dict[int, list[Json]] = defaultdict(list)
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    raise Refused(500, line.decode())
                for choice in json.loads(line[5:])["choices"] if line.startswith(b"data: {") else ():
                    choices[choice["index"]].append(choice)
                    await asyncio.sleep(pause)
            return {index: _joined(chunks) for index, chunks in choices.items()}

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
                self._kill(rng.choice(ready))
                self.outcome.kills = self.outcome.kills + 1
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

    async def _reads_images(self, rng: random.Random) -> bool:
        body = {"messages": [{"role": "user", "content": [image_part(rng)]}], "max_tokens": 1}
        async with self._http.post(CHAT, json=body) as response:
            return response.ok

    async def _replicas(self) -> list[Json]:
        return (await self._get("/worker_status"))["replicas"]

    async def _get(self, route: str) -> Json:
        async with self._http.get(route, raise_for_status=True) as response:
            return await response.json()


def _joined(chunks: list[Json]) -> tuple[Any, ...]:
    text = "".join(chunk.get("text") or chunk.get("delta", {}).get("content") or "" for chunk in chunks)
    logprobs = [value for chunk in chunks for value in (chunk["logprobs"] or {}).get("token_logprobs", ())]
    tokens = [token for chunk in chunks for token in chunk["token_ids"]]
    return text, tokens, logprobs, chunks[0].get("loss"), chunks[0].get("logits"), chunks[-1]["finish_reason"]
