"""Sends a benchmark's load from every node of the cluster, so that no one client is the limit."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ...benchmarks.client import ServerError
from ...benchmarks.cluster_report import Node
from ...benchmarks.load import Load, Run, Turn, take_turn
from ...benchmarks.workloads import Prompt


class _Generator:
    async def wake(self) -> None:
        """Its start must not count as part of a turn."""

    async def take_turn(self, run: Run, prompts: list[Prompt], load: Load) -> Turn:
        async with run.target.client:
            return await take_turn(run, prompts, load)


class LoadGenerators:
    def __init__(self, actors: list[tuple[Node, Any]]) -> None:
        self._actors = actors

    async def take_turn(self, run: Run, prompts: list[Prompt], load: Load) -> Turn:
        start = time.perf_counter()
        fresh = replace(run, turns=[])
        shares = list(zip(self._actors, load.split(prompts, len(self._actors)), strict=False))
        with _as_server_error():
            turns = await asyncio.gather(
                *(actor.take_turn.remote(fresh, sent, part) for (_, actor), (part, sent) in shares)
            )
        for (node, _), (_, sent) in shares:
            node.requests_sent += len(sent)
        return Turn(time.perf_counter() - start, [sample for turn in turns for sample in turn.samples])


@contextlib.contextmanager
def load_generators(nodes: list[Node]) -> Iterator[LoadGenerators]:
    """One on each node that is alive. `nodes` gains those that it lacks: an autoscaler may have added some."""
    alive = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    known = {node.id for node in nodes}
    nodes += [
        Node(name, node["NodeManagerAddress"], node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for name, node in sorted(alive.items(), key=lambda pair: pair[1]["NodeManagerAddress"])
        if name not in known
    ]
    actor_class: Any = ray.remote(num_cpus=0)(_Generator)
    actors = [
        (node, actor_class.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False)).remote())
        for node in nodes
        if node.id in alive
    ]
    try:
        with _as_server_error():
            ray.get([actor.wake.remote() for _, actor in actors])
        yield LoadGenerators(actors)
    finally:
        for _, actor in actors:
            ray.kill(actor)


@contextlib.contextmanager
def _as_server_error() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayError as error:
        raise ServerError(f"a load generator failed: {getattr(error, 'cause', error)}") from None
