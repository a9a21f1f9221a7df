"""Writes a call's events as OpenAI's chunks, or as a whole reply."""

import secrets
import time
from abc import ABC, abstractmethod
from itertools import chain, repeat

from ....workers.core.outputs import RequestMetrics
from ...generation.choice_output import ChoiceOutput, ToolCallOutput
from ...generation.events import Event, TokenDelta
from ...generation.output_processor import OutputProcessor
from ...generation.scores import add_logprobs
from ..errors import ApiError
from ..rendering import Json, server_sent_event
from ..service import GenerationService
from .errors import error_body
from .logprobs import CompletionLogprobs, chat_logprobs
from .prompt_scores import render_prompt_scores
from .schemas import BaseCompletionRequest

_DONE = b"data: [DONE]\n\n"
_TIMES = ("queue_ms", "ttft_ms", "prefill_ms", "decode_ms")
_COUNTS = ("steps", "draft_tokens", "accepted_tokens")


class _OpenAIRenderer(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str
    top_level_fields: tuple[str, ...] = ()  # those of a choice that vLLM puts beside the choices

    def __init__(self, body: BaseCompletionRequest, service: GenerationService, processor: OutputProcessor) -> None:
        self._body = body
        self._model = service.model
        self._processor = processor
        self._requests = processor.call.requests
        self._cumulative_logprobs = [0.0] * len(self._requests)
        self._metrics: list[RequestMetrics] = []  # of the finished choices
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model or service.config.model_names[0],
        }

    def whole(self, choices: list[list[Event]]) -> Json:
        reply = self._wrap([self._render_choice(ChoiceOutput(events)) for events in choices])
        return reply | {"usage": self._render_usage(), "metrics": self._render_metrics()}

    def chunk(self, events: list[Event]) -> bytes:
        chunk = self._wrap([self._render_choice(ChoiceOutput(events))])
        options = self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._render_usage() if options.continuous_usage_stats else None
        return server_sent_event(chunk)

    def end(self) -> bytes:
        if not self._body.stream_options.include_usage:
            return _DONE
        totals = {"usage": self._render_usage(), "metrics": self._render_metrics()}
        return server_sent_event(self._wrap([]) | totals) + _DONE

    def error(self, error: ApiError) -> bytes:
        return server_sent_event(error_body(error).model_dump()) + _DONE

    @abstractmethod
    def _render_content(self, output: ChoiceOutput) -> Json: ...

    @abstractmethod
    def _render_logprobs(self, output: ChoiceOutput) -> Json: ...

    def _wrap(self, choices: list[Json]) -> Json:
        reply = {**self._envelope, "choices": choices}
        for name in self.top_level_fields:
            for choice in choices:
                if name in choice:
                    reply[name] = choice.pop(name)
        return reply

    def _render_choice(self, output: ChoiceOutput) -> Json:
        tokens = output.tokens
        index = tokens.choice
        request = self._requests[index]
        has_logprobs = request.sampling.logprobs is not None
        choice = {
            "index": index,
            **self._render_content(output),
            "logprobs": self._render_logprobs(output) if has_logprobs else None,
            "finish_reason": None,
        }
        if finished := output.finished:
            self._metrics.append(finished.metrics)
            called_tools = finished.reason == "stop" and finished.num_tool_calls
            choice["finish_reason"] = "tool_calls" if called_tools else finished.reason
            choice["stop_reason"] = (
                None if finished.stop in self._model.checkpoint.defaults.eos_token_ids else finished.stop
            )
        if self._body.return_token_ids:
            choice["token_ids"] = tokens.token_ids
            if output.started:
                choice["prompt_token_ids"] = request.prompt
        if request.reports_sources:
            choice["token_sources"] = self._render_sources(tokens)
        if finished and finished.cumulative_logprob is not None:
            choice["cumulative_logprob"] = finished.cumulative_logprob
        elif has_logprobs or request.beams:
            self._cumulative_logprobs[index] = add_logprobs(self._cumulative_logprobs[index], tokens.logprobs)
            choice["cumulative_logprob"] = self._cumulative_logprobs[index]
        if output.started and output.started.prompt_scores:
            choice |= render_prompt_scores(self._body, request.prompt, output.started.prompt_scores, self._model)
        return choice

    def _render_sources(self, tokens: TokenDelta) -> list[Json]:
        sources = chain(tokens.sources, repeat("target"))
        return [
            {"bytes": list(self._model.token_bytes[token]), "source": source}
            for token, source in zip(tokens.token_ids, sources, strict=False)
        ]

    def _render_usage(self) -> Json:
        usage = self._processor.usage()
        rendered: Json = {
            "prompt_tokens": usage.num_prompt_tokens,
            "completion_tokens": usage.num_output_tokens,
            "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.num_cached_tokens},
        }
        details = {}
        if self._body.prediction:
            details["accepted_prediction_tokens"] = usage.num_accepted_prediction_tokens
            details["rejected_prediction_tokens"] = usage.num_rejected_prediction_tokens
        if self._model.reasoning_parser:
            details["reasoning_tokens"] = usage.num_reasoning_tokens
        if details:
            rendered["completion_tokens_details"] = details
        return rendered

    def _render_metrics(self) -> Json:
        """Over several choices, the longest of each time and the sum of each count."""
        times = {name: round(max(getattr(metrics, name) for metrics in self._metrics), 3) for name in _TIMES}
        counts = {name: sum(getattr(metrics, name) for metrics in self._metrics) for name in _COUNTS}
        return times | counts | {"disaggregated": any(metrics.disaggregated for metrics in self._metrics)}


class ChatRenderer(_OpenAIRenderer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    top_level_fields = ("prompt_logprobs", "prompt_token_ids")

    def _render_content(self, output: ChoiceOutput) -> Json:
        is_streamed = self._body.stream
        # The role comes with the first token: load generators take an earlier, empty chunk for that token.
        message: Json = {"role": "assistant"} if output.started else {}
        message["content"] = output.text or (None if output.reasoning or output.tool_calls else "")
        if output.reasoning or (not is_streamed and self._requests[output.tokens.choice].thinking):
            message["reasoning"] = output.reasoning or None
            message["reasoning_content"] = output.reasoning or None
        if output.tool_calls:
            message["tool_calls"] = [self._render_tool_call(call) for call in output.tool_calls]
        return {"delta" if is_streamed else "message": message}

    def _render_tool_call(self, call: ToolCallOutput) -> Json:
        if call.name is None:
            return {"index": call.index, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        rendered = {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        return {"index": call.index, **rendered} if self._body.stream else rendered

    def _render_logprobs(self, output: ChoiceOutput) -> Json:
        return chat_logprobs(output.tokens, self._model)


class CompletionRenderer(_OpenAIRenderer):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: BaseCompletionRequest, service: GenerationService, processor: OutputProcessor) -> None:
        super().__init__(body, service, processor)
        self._logprobs = [
            CompletionLogprobs(self._model, request.spelling, request.sampling.logprobs)
            for request in self._requests
            if request.sampling.logprobs is not None  # for all the choices, or for none
        ]

    def _render_content(self, output: ChoiceOutput) -> Json:
        if output.started and output.started.echo:
            return {"text": output.started.echo.text + output.text}
        return {"text": output.text}

    def _render_logprobs(self, output: ChoiceOutput) -> Json:
        return self._logprobs[output.tokens.choice].render(output.tokens, output.started)
