"""Every request that has arrived and not finished, by its id: how one enters, and every way that it leaves."""

import itertools
from collections import Counter
from collections.abc import Callable

from ..core.metrics import EngineMetrics
from ..core.outputs import Finish, RequestUpdate
from ..core.request import Request
from ..structured_output.matcher import GrammarMatcher
from .beam_search import BeamSearch
from .commit import commit_token
from .request_queues import RequestQueues
from .sequence import Sequence, SequenceStatus, Timings

PINNED_PRIORITY = -(2**32)  # before any that a client may ask for


class RequestTable:
    """`on_finish` is called for every request that leaves, however it does."""

    def __init__(
        self,
        queues: RequestQueues,
        engine_metrics: EngineMetrics,
        token_bytes: list[bytes],
        on_finish: Callable[[Request, list[int]], None],
        clock: Callable[[], float],
        prefill_only: bool,
    ) -> None:
        self.sequences: dict[str, Sequence] = {}
        self.beam_searches: dict[str, BeamSearch] = {}  # by parent id
        self.adapter_counts: Counter[str] = Counter()  # how many requests name each
        self._with_timeouts: dict[str, Sequence] = {}
        self._arrival_counter = itertools.count()
        self._queues = queues
        self._engine_metrics = engine_metrics
        self._token_bytes = token_bytes
        self._on_finish = on_finish
        self._clock = clock
        self._prefill_only = prefill_only

    def add(
        self,
        request: Request,
        waited: float = 0.0,
        grammar_matcher: GrammarMatcher | None = None,
        min_remote_tokens: int | None = None,
    ) -> None:
        """`grammar_matcher` has already followed the request's output so far."""
        sort_key = (request.priority, next(self._arrival_counter))
        sequence = Sequence(request, sort_key, Timings(arrived_at=self._clock() - waited), list(request.prompt))
        for token in request.reply:  # so that a stop string which began in them is still found
            commit_token(sequence, token, self._token_bytes)
        sequence.grammar_matcher = grammar_matcher
        sequence.remote_kv.min_tokens = min_remote_tokens
        sequence.is_internal = request.priority == PINNED_PRIORITY
        # Others draft from a pinned prompt's blocks, and from those that a prefill replica sends.
        sequence.need_hidden_states = request.max_drafts != 0 or sequence.is_internal or self._prefill_only

        self.sequences[request.id] = sequence
        if request.adapter:
            self.adapter_counts[request.adapter.name] += 1
        if request.timeout:
            self._with_timeouts[request.id] = sequence
        if request.beams is None:
            self._queues.enqueue(sequence)
        elif search := self.beam_searches.get(request.parent_id):
            search.receivers.append(sequence)
        else:
            search = BeamSearch(sequence, self._token_bytes)
            self.beam_searches[request.parent_id] = search
            self._queues.enqueue(search.beams[0])

    def finish(self, sequence: Sequence, reason: str) -> None:
        request = sequence.request
        for leaving in self._leave_beam_search(sequence) if request.beams else [sequence]:
            self._queues.remove(leaving)
            leaving.status = SequenceStatus.FINISHED
        del self.sequences[request.id]
        self._with_timeouts.pop(request.id, None)
        if request.adapter:
            self.adapter_counts -= {request.adapter.name: 1}
        sequence.timings.write_to(sequence.metrics, self._clock())
        if not sequence.is_internal:
            num_generated = len(sequence.tokens) - len(request.prompt) - len(request.reply)
            self._engine_metrics.count_end(reason, sequence.metrics, num_generated)
        self._on_finish(request, sequence.tokens)

    def finish_overdue(self) -> list[RequestUpdate]:
        now = self._clock()
        outputs = []
        for sequence in list(self._with_timeouts.values()):
            timeout = sequence.request.timeout
            if timeout and now - sequence.timings.arrived_at >= timeout:
                finish = Finish.of_timeout(timeout, sequence.metrics)
                cached_tokens = sequence.num_cached_tokens or 0
                outputs.append(RequestUpdate(sequence.request.id, cached_tokens=cached_tokens, finish=finish))
                self.finish(sequence, "timeout")
        return outputs

    def fail(self, sequences: list[Sequence], message: str) -> list[RequestUpdate]:
        outputs = []
        for sequence in sequences:
            self.finish(sequence, "error")
            finish = Finish("error", sequence.metrics, message=message)
            outputs.append(RequestUpdate(sequence.request.id, finish=finish))
        return outputs

    def clear(self) -> None:
        """Forgets them all, and leaves the queues to the caller."""
        for sequence in self.sequences.values():
            self._on_finish(sequence.request, sequence.tokens)
        self.sequences.clear()
        self.beam_searches.clear()
        self.adapter_counts.clear()
        self._with_timeouts.clear()

    def _leave_beam_search(self, receiver: Sequence) -> list[Sequence]:
        """Returns the beams, if no request is left to run them for."""
        parent_id = receiver.request.parent_id
        search = self.beam_searches[parent_id]
        search.receivers.remove(receiver)
        if search.receivers:
            return []
        del self.beam_searches[parent_id]
        return search.beams
