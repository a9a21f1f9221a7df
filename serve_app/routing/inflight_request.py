"""A request as the ingress holds it: with all that another replica needs to take it up."""

import time
from dataclasses import replace

from ...workers.core.outputs import RequestUpdate
from ...workers.core.request import Request
from .output_queue import OutputQueue
from .rank_client import RankClient, num_seqs_of

_SUSPECT_AFTER = 2  # lost replicas
_TRIAL_STEPS = 4  # a prefill, and then some steps with drafts
_FAILED_TRIALS = 2  # one may be another request's doing
_MOST_LOSSES = 8


class InflightRequest:
    def __init__(self, request: Request, output_queue: OutputQueue) -> None:
        self.request = request
        self.output_queue = output_queue
        self.num_seqs = num_seqs_of(request)
        self.rank: RankClient | None = None
        self.losses = 0
        self.failed_trials = 0
        self._delayed = False  # it has been without a rank
        self._output_token_ids: list[int] = []
        self._steps_on_rank = 0
        self._fingerprint = ""
        self._cached_tokens = 0
        self._arrived_at = time.monotonic()
        self._first_token_at = self._arrived_at

    @property
    def on_trial(self) -> bool:
        """It may be what kills replicas, and has not yet run long enough on this one to be cleared."""
        return self.losses >= _SUSPECT_AFTER and self._steps_on_rank < _TRIAL_STEPS

    @property
    def seconds_left(self) -> float | None:
        return self.request.timeout and max(1e-3, self.request.timeout - (time.monotonic() - self._arrived_at))

    def fits(self, rank: RankClient) -> bool:
        """A reply goes on only under the weights that began it."""
        same_weights = not self._output_token_ids or rank.endpoint.fingerprint == self._fingerprint
        return (
            same_weights
            and len(self.request.prompt) + len(self._output_token_ids) < rank.endpoint.input_processor.max_length
        )

    def assign(self, rank: RankClient) -> Request:
        """Returns the request as that rank is to run it."""
        self.rank = rank
        self._fingerprint = rank.endpoint.fingerprint
        request = self.request
        max_tokens = min(request.stopping.max_tokens, rank.endpoint.input_processor.max_length - len(request.prompt))
        request = replace(
            request, reply=tuple(self._output_token_ids), stopping=replace(request.stopping, max_tokens=max_tokens)
        )
        if self._delayed:  # a suspect jumps the queue, since the others wait for its trial
            priority = min(request.priority, -1) if self.on_trial else request.priority
            request = replace(request, timeout=self.seconds_left, priority=priority)
        return request

    def unassign(self) -> None:
        self.rank = None
        self._steps_on_rank = 0
        self._delayed = True

    def record_loss(self) -> bool:
        """Its replica has failed. Returns whether it may try again."""
        if self.on_trial:
            self.failed_trials += 1
        self.losses += 1
        return self.failed_trials < _FAILED_TRIALS and self.losses < _MOST_LOSSES

    def deliver(self, update: RequestUpdate) -> None:
        if not self._output_token_ids:
            self._first_token_at = time.monotonic()
            self._cached_tokens = update.cached_tokens
        self._output_token_ids += update.tokens
        self._steps_on_rank += 1
        update.cached_tokens = self._cached_tokens
        if self._delayed and update.finish:  # the last replica saw only its own part of the time
            metrics = update.finish.metrics
            metrics.ttft_ms = 1000 * (self._first_token_at - self._arrived_at)
            metrics.prefill_ms = min(metrics.prefill_ms, metrics.ttft_ms)
            metrics.queue_ms = metrics.ttft_ms - metrics.prefill_ms
            metrics.decode_ms = 1000 * (time.monotonic() - self._first_token_at)
        self.output_queue.put(update)
