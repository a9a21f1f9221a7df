"""Gathers the engine's updates for one call into chunks or into a whole reply."""

import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, repeat

from ....workers.core.outputs import RequestUpdate
from ....workers.core.request import Request
from ...generation.scores import add_logprobs
from ...text.detokenizer import Detokenizer
from ...text.reasoning import ReasoningCounter
from ..errors import ApiError
from .formats import ChoiceFormat, Json
from .message import MessageParts
from .prompt_scores import describe_scores
from .schemas import BaseCompletionRequest
from .served_model import PreparedCall, ServedModel


class _Choice:
    def __init__(self, index: int, request: Request, model: ServedModel, shape: ChoiceFormat) -> None:
        self.index = index
        self.request = request
        self.format = shape
        self.detokenizer = Detokenizer(model.token_bytes, request)
        self.logprob = 0.0  # of the tokens that have been described
        self.so_far = RequestUpdate(request.id)
        self.reasoning = ReasoningCounter(request.thinking, model.token_bytes) if request.thinking else None


class Reply:
    def __init__(
        self, body: BaseCompletionRequest, order: PreparedCall, model: ServedModel, shape: type[ChoiceFormat]
    ) -> None:
        self.requests = order.requests
        self.streamed = body.stream
        self._body = body
        self._model = model
        self._shape = shape
        self._unfinished = len(order.requests)
        self._counts_reasoning = model.reasoning is not None
        self._choices: dict[str, _Choice] = {}
        for index, request in enumerate(order.requests):
            parts = MessageParts(request.thinking, order.tool_use, body.stream)
            echo = order.echoes[index // body.n] if order.echoes else None
            choice_format = shape(model, body.stream, parts, echo, request.spelling)
            self._choices[request.id] = _Choice(index, request, model, choice_format)
        self._envelope = {
            "id": f"{shape.id_prefix}-{secrets.token_hex(12)}",
            "object": shape.chunk_object if body.stream else shape.whole_object,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def updates(self) -> list[RequestUpdate]:
        """All that each choice has had, as one."""
        return [choice.so_far for choice in self._choices.values()]

    def add(self, update: RequestUpdate) -> RequestUpdate:
        """Returns as much of it as the client is to see."""
        if self._body.prompt_only and update.finish and not failure_of(update):
            finish = replace(update.finish, reason="length", stop=None, cumulative_logprob=None)
            update = replace(update, tokens=[], logprobs=[], finish=finish)
        choice = self._choices[update.id]
        choice.so_far.merge(update)
        if choice.reasoning:
            choice.reasoning.add(update.tokens)
        self._unfinished -= update.finish is not None
        return update

    def whole(self) -> Json:
        choices = [self._describe(choice, choice.so_far) for choice in self._choices.values()]
        return self._around(choices) | {"usage": self.usage(), "metrics": self._metrics()}

    def chunk(self, update: RequestUpdate) -> Json:
        chunk = self._around([self._describe(self._choices[update.id], update)])
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self.usage() if options.continuous_usage_stats else None
        return chunk

    def closing_chunks(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._envelope | {"choices": [], "usage": self.usage(), "metrics": self._metrics()}

    def usage(self) -> Json:
        choices = list(self._choices.values())
        one_per_prompt = choices[:: self._body.n]
        prompt_tokens = sum(len(choice.request.prompt) for choice in one_per_prompt)
        completion_tokens = sum(len(choice.so_far.tokens) for choice in choices)
        usage: Json = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.so_far.cached_tokens for choice in one_per_prompt)},
        }
        if self._body.prediction:
            names = ("accepted_prediction_tokens", "rejected_prediction_tokens")
            usage["completion_tokens_details"] = {name: sum(self._each(name)) for name in names}
        if self._counts_reasoning:
            count = sum(choice.reasoning.count for choice in choices if choice.reasoning)
            usage.setdefault("completion_tokens_details", {})["reasoning_tokens"] = count
        return usage

    def _metrics(self) -> Json:
        """Over several choices, the longest of each time and the sum of each count."""
        times = {name: round(max(self._each(name)), 3) for name in ("queue_ms", "ttft_ms", "prefill_ms", "decode_ms")}
        counts = {name: sum(self._each(name)) for name in ("steps", "draft_tokens", "accepted_tokens")}
        return times | counts | {"disaggregated": any(self._each("disaggregated"))}

    def _each(self, metric: str) -> list[float]:
        return [getattr(one.so_far.finish.metrics, metric) for one in self._choices.values() if one.so_far.finish]

    def _around(self, choices: list[Json]) -> Json:
        lifted = {name: one.pop(name) for name in self._shape.beside_choices for one in choices if name in one}
        return self._envelope | {"choices": choices} | lifted

    def _describe(self, choice: _Choice, update: RequestUpdate) -> Json:
        finish = update.finish if update.finish and not failure_of(update) else None
        request = choice.request
        top = choice.request.sampling.logprobs
        described = {
            "index": choice.index,
            **choice.format.content(choice.detokenizer.add(update), final=update.finish is not None),
            "logprobs": None if top is None else choice.format.logprobs(update, top),
            "finish_reason": choice.format.finish_reason(finish.reason) if finish else None,
        }
        if self._body.return_token_ids:
            described["token_ids"] = update.tokens
        if request.reports_sources:  # a beam's tokens have none
            described["token_sources"] = [
                {"bytes": list(self._model.token_bytes[token]), "source": source}
                for token, source in zip(update.tokens, chain(update.sources, repeat("target")), strict=False)
            ]
        if finish and finish.cumulative_logprob is not None:
            described["cumulative_logprob"] = finish.cumulative_logprob
        elif top is not None or request.beams:
            described["cumulative_logprob"] = choice.logprob = add_logprobs(choice.logprob, update.logprobs)
        if update.scores:
            described |= describe_scores(self._body, request.prompt, update.scores, self._model)
        return described


def failure_of(update: RequestUpdate) -> ApiError | None:
    if update.finish and update.finish.reason == "timeout":
        return ApiError(504, update.finish.message, "timeout", "timeout")
    if update.finish and update.finish.reason == "error":
        return ApiError(500, update.finish.message)
    return None
