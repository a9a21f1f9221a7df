"""Turns the engine's updates for one call into events."""

from collections.abc import Sequence
from dataclasses import replace

from ...workers.core.outputs import Finish, RequestUpdate
from ...workers.core.request import Request
from ..text.detokenizer import Detokenizer
from ..text.reasoning import ReasoningCounter, splitter_for
from .events import (
    Event,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
    TokenDelta,
    ToolCallDelta,
    ToolCallStarted,
    Usage,
)
from .prepare import PreparedCall

FAILURES = ("timeout", "error")


class OutputProcessor:
    """Updates may be merged before they are fed: the texts and the tool calls come out the same."""

    def __init__(self, call: PreparedCall) -> None:
        self.call = call
        self._choices = {request.id: _ChoiceState(index, request, call) for index, request in enumerate(call.requests)}

    def feed(self, update: RequestUpdate) -> list[Event]:
        if self.call.prompt_only:
            update = _without_output(update)
        return self._choices[update.id].feed(update)

    def usage(self) -> Usage:
        """Of the whole call so far. A prompt counts once, however many choices it has."""
        choices = list(self._choices.values())
        return _usage_of(choices, first_of_each_prompt=choices[:: self.call.n])


class _ChoiceState:
    def __init__(self, index: int, request: Request, call: PreparedCall) -> None:
        self.request = request
        self.num_cached_tokens = 0
        self.num_output_tokens = 0
        self.finish: Finish | None = None
        self._index = index
        self._has_started = False
        self._echo = call.echoes[index // call.n] if call.echoes else None
        self._detokenizer = Detokenizer(call.token_bytes, request)
        thinking = request.thinking
        self.reasoning_counter = ReasoningCounter(thinking, call.token_bytes) if thinking else None
        self._reasoning_splitter = splitter_for(thinking) if thinking and call.split_reasoning else None
        self._call_splitter = call.tool_use.new_splitter() if call.tool_use else None

    def feed(self, update: RequestUpdate) -> list[Event]:
        index = self._index
        is_final = update.finish is not None
        self.num_cached_tokens = update.cached_tokens
        self.num_output_tokens += len(update.tokens)
        if self.reasoning_counter:
            self.reasoning_counter.add(update.tokens)

        events: list[Event] = [TokenDelta(index, update.tokens, update.logprobs, update.sources)]
        if not self._has_started:
            self._has_started = True
            events.insert(0, Started(index, self.request.prompt, update.cached_tokens, update.scores, self._echo))

        text = self._detokenizer.add(update)
        if self._reasoning_splitter:
            reasoning, text = self._reasoning_splitter.add(text, is_final)
            if reasoning:
                events.append(ReasoningDelta(index, reasoning))
        for piece in self._call_splitter.add(text, is_final) if self._call_splitter else filter(None, [text]):
            if isinstance(piece, str):
                events.append(TextDelta(index, piece))
                continue
            if piece.name:
                events.append(ToolCallStarted(index, piece.number, piece.name))
            events.append(ToolCallDelta(index, piece.number, piece.arguments))

        if update.finish:
            self.finish = update.finish
            events.append(self._finished_event(update.finish))
        return events

    def _finished_event(self, finish: Finish) -> Finished:
        has_broken_call = self._call_splitter and self._call_splitter.has_broken_call
        return Finished(
            choice=self._index,
            reason="length" if has_broken_call and finish.reason == "stop" else finish.reason,  # no client may run it
            stop=finish.stop,
            error=finish.message or None,
            num_tool_calls=self._call_splitter.num_calls if self._call_splitter else 0,
            cumulative_logprob=finish.cumulative_logprob,
            usage=_usage_of([self], first_of_each_prompt=[self]),
            metrics=finish.metrics,
        )


def _usage_of(choices: Sequence[_ChoiceState], first_of_each_prompt: Sequence[_ChoiceState]) -> Usage:
    num_prompt_tokens = 0
    num_cached_tokens = 0
    for choice in first_of_each_prompt:
        num_prompt_tokens += len(choice.request.prompt)
        num_cached_tokens += choice.num_cached_tokens
    num_output_tokens = 0
    num_reasoning_tokens = 0
    num_accepted = 0
    num_rejected = 0
    for choice in choices:
        num_output_tokens += choice.num_output_tokens
        if choice.reasoning_counter:
            num_reasoning_tokens += choice.reasoning_counter.count
        if choice.finish:
            num_accepted += choice.finish.metrics.accepted_prediction_tokens
            num_rejected += choice.finish.metrics.rejected_prediction_tokens
    return Usage(
        num_prompt_tokens=num_prompt_tokens,
        num_cached_tokens=num_cached_tokens,
        num_output_tokens=num_output_tokens,
        num_reasoning_tokens=num_reasoning_tokens,
        num_accepted_prediction_tokens=num_accepted,
        num_rejected_prediction_tokens=num_rejected,
    )


def _without_output(update: RequestUpdate) -> RequestUpdate:
    if update.finish is None or update.finish.reason in FAILURES:
        return update
    finish = replace(update.finish, reason="length", stop=None, cumulative_logprob=None)
    return replace(update, tokens=[], logprobs=[], sources=[], finish=finish)
