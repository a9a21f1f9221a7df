"""Runs the routes' requests on an engine in the same process."""

from collections.abc import Iterator
from contextlib import contextmanager

from ...workers.core.request import Request
from ...workers.engine.engine import Engine
from ..routing.output_queue import OutputQueue


class LocalDispatcher:
    def __init__(self, engine: Engine) -> None:
        self.input_processor = engine.input_processor
        self._engine = engine
        self._queues: dict[str, OutputQueue] = {}

    @contextmanager
    def submit(self, requests: list[Request]) -> Iterator[OutputQueue]:
        output_queue = OutputQueue()
        try:
            for request in requests:
                self._queues[request.id] = output_queue
                self._engine.add(request)
            yield output_queue
        finally:
            for request in requests:
                if self._queues.pop(request.id, None):
                    self._engine.abort(request.id)

    def runs_adapter(self, name: str) -> bool:
        return name in self._engine.stats().adapters

    def step(self) -> None:
        for update in self._engine.step():
            output_queue = self._queues.pop(update.id, None) if update.finish else self._queues.get(update.id)
            if output_queue:
                output_queue.put(update)

    def abandon(self) -> None:
        """After an exception in a step, when the engine can no longer abort requests one by one."""
        self._queues.clear()
        self._engine.abandon()
