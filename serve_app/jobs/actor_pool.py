"""Works off a backlog on Ray actors. Each starts as soon as it has its devices, and one that is lost is replaced."""

import asyncio
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import ray

from ...workers.core.errors import StartupError
from ..deploy.replica.placement import ResourceRequest
from ..settings.options import ServerConfig
from .backlog import Answer, Backlog
from .input_lines import LineReader
from .records import Record

_MOST_LOSSES = 3  # of one replica in a row, with no line answered in between
_NOTICE_AFTER_S = 30
_IDLE_S = 0.2


class _Replica:
    """The actor. Its TP ranks are its child processes. The late import keeps torch out of the job's own process."""

    def locate(self) -> str:
        return ray.util.get_node_ip_address()

    def identify(self, config: ServerConfig) -> dict[str, Any]:
        from .origin import weights_facts

        return weights_facts(config.engine)

    def start(self, reader: LineReader) -> int:
        from .batch_worker import BatchWorker

        self._batch_worker = BatchWorker(reader)
        return self._batch_worker.room

    def turn(self, new: Mapping[int, Record]) -> dict[int, Answer]:
        return self._batch_worker.turn(new)


class ActorPool:
    def __init__(
        self,
        reader: LineReader,
        backlog: Backlog,
        say: Callable[[str], None],
        require_weights: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        """`require_weights` is told which weights each replica has before it loads them, and raises to end the job."""
        config = reader.config
        self._require_weights = require_weights
        self._resources = ResourceRequest.of(config.engine)
        self._backlog = backlog
        self._say = say
        self._config = replace(config, engine=self._resources.pin_device(config.engine))
        self._share = math.ceil(backlog.size / config.num_replicas)
        self._reader = replace(reader, config=self._config)
        self._num_placed = 0

    async def work_off(self) -> None:
        count = min(self._config.num_replicas, self._backlog.size)
        tasks = [asyncio.create_task(self._keep_replica(number)) for number in range(1, count + 1)]
        tasks.append(asyncio.create_task(self._watch_placement()))
        ended, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)  # by the last answer, or an error
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        ended.pop().result()

    async def _keep_replica(self, number: int) -> None:
        ranks = self._resources.ranks
        losses = 0
        as_actor = ray.remote(num_cpus=ranks * self._resources.cpus, num_gpus=ranks * self._resources.gpus)
        actor_class: Any = as_actor(_Replica)
        while not self._backlog.is_done:
            actor = actor_class.remote()
            answered = asyncio.Event()
            try:
                await self._run_replica(actor, f"Replica {number}", answered)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), StartupError):
                    raise cause from None
                reason = " ".join(str(cause or error).split())
                losses = 1 if answered.is_set() else losses + 1
                if losses == _MOST_LOSSES:
                    raise StartupError(f"replica {number} was lost {losses} times in a row: {reason}") from None
                self._say(f"Replica {number} was lost, and its lines go to the next that is free: {reason}")
            finally:
                ray.kill(actor)

    async def _run_replica(self, actor: Any, name: str, answered: asyncio.Event) -> None:
        host = await actor.locate.remote()
        held = set[int]()
        self._num_placed += 1
        try:
            if self._require_weights:
                self._require_weights(await actor.identify.remote(self._config))
            room = min(await actor.start.remote(self._reader), self._share)
            self._say(f"{name} is ready on {host}")
            while not self._backlog.is_done:
                new = self._backlog.take(room - len(held))
                held.update(new)
                if not held:  # another replica may yet give its lines back
                    await asyncio.sleep(_IDLE_S)
                    continue
                answers = await actor.turn.remote(new)
                held.difference_update(answers)
                if answers:
                    answered.set()
                self._backlog.finish(answers)
        finally:
            self._num_placed -= 1
            self._backlog.give_back(held)

    async def _watch_placement(self) -> None:
        """While one replica works, the others may wait for nodes for ever."""
        needs = " and ".join(
            f"{each * self._resources.ranks:g} {name}(s)" for name, each in self._resources.bundle.items()
        )
        problem = f"a replica needs {needs} on one node, and no node has that free"
        waited = 0
        while waited < self._config.placement_timeout:
            await asyncio.sleep(1)
            waited = 0 if self._num_placed else waited + 1
            if waited == _NOTICE_AFTER_S:
                self._say(f"notice: {problem}; waiting up to {self._config.placement_timeout:g} s for more nodes")
        raise StartupError(f"{problem}; gave up after the placement_timeout of {self._config.placement_timeout:g} s")
