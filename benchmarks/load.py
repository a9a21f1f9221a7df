"""Sends prompts at a given concurrency or arrival rate, and times each reply."""

import asyncio
import contextlib
import random
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from .client import Client, ServerError
from .workloads import Prompt

_WARM_UP = Prompt("", [{"role": "user", "content": "Say hello."}], repeat=-1)


@dataclass(frozen=True)
class Load:
    concurrency: int | None = None
    rate: float | None = None
    seed: int = 0  # of the arrivals

    @property
    def prompts_to_fill(self) -> int:
        """Enough that a stream which ends early is followed by another."""
        return 2 * self.concurrency if self.concurrency and self.concurrency > 1 else 1

    def split(self, prompts: list[Prompt], most: int) -> list[tuple["Load", list[Prompt]]]:
        """Parts that add up to this load. Each part has prompts in proportion to its streams."""
        lanes = min(self.concurrency or most, len(prompts))
        parts = min(most, lanes)
        return [
            (
                Load(self.concurrency and len(range(part, lanes, parts)), self.rate and self.rate / parts, seed=part),
                [prompt for index, prompt in enumerate(prompts) if index % lanes % parts == part],
            )
            for part in range(parts)
        ]

    def __str__(self) -> str:
        return f"{self.rate:g} a second" if self.rate else f"{self.concurrency} at once"


@dataclass(frozen=True)
class Target:
    name: str
    client: Client
    body: dict[str, Any]


@dataclass
class Sample:
    first_token_s: float = 0.0
    decode_s: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    steps: int | None = None
    error: str | None = None
    cached_tokens: int = 0  # of the prompt


@dataclass(frozen=True)
class Turn:
    seconds: float
    samples: list[Sample]


@dataclass(frozen=True)
class Run:
    target: Target
    turns: list[Turn] = field(default_factory=list)
    # A fresh cache_salt, or the server would answer from the prefixes and replies of an earlier run.
    salt: str = field(default_factory=lambda: secrets.token_hex(8))


TakeTurn = Callable[[Run, list[Prompt], Load], Awaitable[Turn]]


async def run_load(
    targets: list[Target], prompts: list[Prompt], load: Load, elsewhere: TakeTurn | None = None
) -> list[Run]:
    """Several targets take turns on the same few prompts, so that a machine whose speed wanders favours none."""
    runs = [Run(target) for target in targets]
    size = len(prompts)
    if len(runs) > 1 and load.concurrency:
        size = load.prompts_to_fill
    async with contextlib.AsyncExitStack() as stack:
        for run in runs:
            await stack.enter_async_context(run.target.client)
            if error := (await _send(run, _WARM_UP, max_tokens=4)).error:
                raise ServerError(error)
        for number, first in enumerate(range(0, len(prompts), size)):
            for run in runs[:: -1 if number % 2 else 1]:
                run.turns.append(await (elsewhere or take_turn)(run, prompts[first : first + size], load))
    return runs


async def take_turn(run: Run, prompts: list[Prompt], load: Load) -> Turn:
    streams = asyncio.Semaphore(load.concurrency or len(prompts))
    arrivals = random.Random(load.seed)

    async def send(prompt: Prompt, delay: float) -> Sample:
        await asyncio.sleep(delay)
        async with streams:
            return await _send(run, prompt)

    # Were every part of a split load to start at once, they would start with a burst.
    calls = []
    delay = arrivals.expovariate(load.rate) if load.rate and load.seed else 0.0
    start = time.perf_counter()
    for prompt in prompts:
        calls.append(send(prompt, delay))
        delay += arrivals.expovariate(load.rate) if load.rate else 0.0
    samples = await asyncio.gather(*calls)
    return Turn(time.perf_counter() - start, samples)


async def _send(run: Run, prompt: Prompt, **overrides: Any) -> Sample:
    body = {"messages": prompt.messages, "cache_salt": f"{run.salt}-{prompt.repeat}"} | run.target.body | overrides
    sample = Sample()
    start = time.perf_counter()
    chunks = 0
    try:
        async for chunk in run.target.client.stream(body):
            if chunk.has_token:
                sample.first_token_s = sample.first_token_s or time.perf_counter() - start
                chunks += 1
            if chunk.usage:
                sample.prompt_tokens = chunk.usage.get("prompt_tokens", 0)
                sample.cached_tokens = (chunk.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
                sample.output_tokens = chunk.usage.get("completion_tokens", 0)
            if chunk.metrics:
                sample.steps = chunk.metrics.get("steps")
    except ServerError as error:
        sample.error = str(error)
    seconds = time.perf_counter() - start
    sample.first_token_s = sample.first_token_s or seconds
    sample.decode_s = seconds - sample.first_token_s
    sample.output_tokens = sample.output_tokens or chunks  # from a server that reports no usage
    return sample
