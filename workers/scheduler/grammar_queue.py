"""A request waits here while its grammar compiles, so that the others need not."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from ..core.outputs import Finish, RequestMetrics, RequestUpdate
from ..core.request import Request
from ..structured_output.grammar_state import GrammarError
from ..structured_output.manager import StructuredOutputManager
from ..structured_output.matcher import GrammarMatcher
from .request_table import RequestTable

_IDLE_WAIT_S = 0.005  # short, since new requests are read only between steps


@dataclass
class _CompilingRequest:
    request: Request
    arrived_at: float
    grammar_matcher: Future[GrammarMatcher]
    min_remote_tokens: int | None


class GrammarQueue:
    """The way into the request table. A request with no grammar passes straight through."""

    def __init__(self, manager: StructuredOutputManager, requests: RequestTable) -> None:
        self._manager = manager
        self._requests = requests
        self._compiling: dict[str, _CompilingRequest] = {}
        manager.warm_up()

    def __len__(self) -> int:
        return len(self._compiling)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._compiling

    def add(self, request: Request, waited: float, min_remote_tokens: int | None) -> None:
        if grammar_matcher := self._manager.start(request):
            arrived_at = time.monotonic() - waited
            self._compiling[request.id] = _CompilingRequest(request, arrived_at, grammar_matcher, min_remote_tokens)
        else:
            self._requests.add(request, waited, min_remote_tokens=min_remote_tokens)

    def expect_no_remote_kv(self, request_id: str) -> None:
        if entry := self._compiling.get(request_id):
            entry.min_remote_tokens = None

    def remove(self, request_id: str) -> None:
        if entry := self._compiling.pop(request_id, None):
            entry.grammar_matcher.cancel()

    def clear(self) -> None:
        self._compiling.clear()

    def release_ready(self, is_idle: bool) -> list[RequestUpdate]:
        """Passes on those that have compiled, and returns the ends of those that never will."""
        if not self._compiling:
            return []
        if is_idle:
            wait([entry.grammar_matcher for entry in self._compiling.values()], _IDLE_WAIT_S, FIRST_COMPLETED)
        outputs = []
        now = time.monotonic()
        for request_id, entry in list(self._compiling.items()):
            request = entry.request
            waited = now - entry.arrived_at
            if entry.grammar_matcher.done():
                del self._compiling[request_id]
                try:
                    self._requests.add(request, waited, entry.grammar_matcher.result(), entry.min_remote_tokens)
                except GrammarError as error:
                    finish = Finish("error", RequestMetrics(), message=str(error))
                    outputs.append(RequestUpdate(request_id, finish=finish))
            elif request.timeout and waited >= request.timeout:
                self.remove(request_id)
                finish = Finish.of_timeout(request.timeout, RequestMetrics())
                outputs.append(RequestUpdate(request_id, finish=finish))
        return outputs
