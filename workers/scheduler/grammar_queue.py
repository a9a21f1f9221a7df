"""The way into the scheduler. A request waits here while its grammar compiles, so that the others need not."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from ..core.outputs import Finish, RequestMetrics, RequestUpdate
from ..core.request import Request
from ..structured_output.grammar_state import GrammarError
from ..structured_output.manager import StructuredOutputManager
from ..structured_output.matcher import GrammarMatcher
from .scheduler import Scheduler

_IDLE_WAIT_S = 0.005  # short, since new requests are read only between steps


@dataclass
class _Arrival:
    request: Request
    arrived_at: float
    grammar_matcher: Future[GrammarMatcher]
    awaits_from: int | None


class GrammarQueue:
    def __init__(self, guides: StructuredOutputManager, scheduler: Scheduler) -> None:
        self._guides = guides
        self._scheduler = scheduler
        self._waiting: dict[str, _Arrival] = {}
        guides.warm_up()

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._waiting

    def add(self, request: Request, waited: float = 0.0, awaits_from: int | None = None) -> None:
        if grammar_matcher := self._guides.start(request):
            self._waiting[request.id] = _Arrival(request, time.monotonic() - waited, grammar_matcher, awaits_from)
        else:
            self._scheduler.add(request, waited, awaits_from=awaits_from)

    def stop_awaiting(self, request_id: str) -> None:
        """No more of its KV will come from elsewhere."""
        if arrival := self._waiting.get(request_id):
            arrival.awaits_from = None
        elif sequence := self._scheduler.find(request_id):
            self._scheduler.queues.unpark(sequence)

    def abort(self, request_id: str) -> None:
        if arrival := self._waiting.pop(request_id, None):
            arrival.grammar_matcher.cancel()
        self._scheduler.abort(request_id)

    def abandon(self) -> None:
        self._waiting.clear()
        self._scheduler.abandon()

    def release(self, idle: bool) -> list[RequestUpdate]:
        """Passes on those that are ready, and returns the ends of those that never will be."""
        if idle and self._waiting:
            wait([arrival.grammar_matcher for arrival in self._waiting.values()], _IDLE_WAIT_S, FIRST_COMPLETED)
        ends = {}
        now = time.monotonic()
        for request_id, arrival in list(self._waiting.items()):
            request = arrival.request
            waited = now - arrival.arrived_at
            if arrival.grammar_matcher.done():
                del self._waiting[request_id]
                try:
                    self._scheduler.add(request, waited, arrival.grammar_matcher.result(), arrival.awaits_from)
                except GrammarError as error:
                    ends[request_id] = Finish("error", RequestMetrics(), message=str(error))
            elif request.timeout and waited >= request.timeout:
                self.abort(request_id)
                ends[request_id] = Finish.of_timeout(request.timeout, RequestMetrics())
        return [RequestUpdate(request_id, finish=finish) for request_id, finish in ends.items()]
