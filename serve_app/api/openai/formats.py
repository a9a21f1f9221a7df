"""How a choice looks in the chat and in the completions API."""

from typing import Any, Protocol

from ....workers.core.outputs import FinishReason, RequestUpdate, TokenLogprobs
from ....workers.core.request import Spelling
from ...generation.scores import finite_logprob
from ...text.offsets import TextOffsets
from .message import MessageParts
from .served_model import Echo, ServedModel

Json = dict[str, Any]


class ChoiceFormat(Protocol):
    """One instance follows one choice, through all its chunks."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    beside_choices: tuple[str, ...]  # the fields of a choice that vLLM puts at the top level

    def __init__(
        self, model: ServedModel, streamed: bool, parts: MessageParts, echo: Echo | None, spelling: Spelling
    ) -> None: ...

    def content(self, text: str, final: bool) -> Json: ...

    def finish_reason(self, reason: FinishReason) -> str: ...

    def logprobs(self, update: RequestUpdate, top: int) -> Json: ...


class ChatFormat:
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    beside_choices: tuple[str, ...] = ("prompt_logprobs",)

    def __init__(
        self, model: ServedModel, streamed: bool, parts: MessageParts, echo: Echo | None, spelling: Spelling
    ) -> None:
        self._model = model
        self._key = "delta" if streamed else "message"
        self._role = {"role": "assistant"}
        self._parts = parts

    def content(self, text: str, final: bool) -> Json:
        # The role comes with the first token: load generators take an earlier, empty chunk for that token.
        role = self._role
        self._role = {}
        return {self._key: {**role, **self._parts.add(text, final)}}

    def finish_reason(self, reason: FinishReason) -> str:
        return "tool_calls" if reason == "stop" and self._parts.has_calls else reason

    def logprobs(self, update: RequestUpdate, top: int) -> Json:
        return {
            "content": [
                self._entry(token, scores.logprob) | {"top_logprobs": [self._entry(*one) for one in scores.top]}
                for token, scores in zip(update.tokens, update.logprobs, strict=True)
            ]
        }

    def _entry(self, token: int, logprob: float) -> Json:
        label = self._model.label_of(token)
        spelling = self._model.bytes_of(token)
        return {"token": label, "logprob": finite_logprob(logprob), "bytes": list(spelling)}


class CompletionFormat:
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    beside_choices: tuple[str, ...] = ()

    def __init__(
        self, model: ServedModel, streamed: bool, parts: MessageParts, echo: Echo | None, spelling: Spelling
    ) -> None:
        self._model = model
        self._echo = echo
        self._unsent = echo.text if echo else ""
        self._offsets = TextOffsets(len(self._unsent))
        self._spelling = spelling

    def content(self, text: str, final: bool) -> Json:
        text = self._unsent + text
        self._unsent = ""
        return {"text": text}

    def finish_reason(self, reason: FinishReason) -> str:
        return reason

    def logprobs(self, update: RequestUpdate, top: int) -> Json:
        tokens = update.tokens
        scored = list[TokenLogprobs | None](update.logprobs)
        offsets = [self._offsets.add(self._text_of(token)) for token in tokens]
        if self._echo and update.scores:
            tokens = self._echo.tokens + tokens
            offsets = self._echo.offsets + offsets
            scored = [None, *update.scores.logprobs, *scored]  # nothing predicts the first token
        return {
            "tokens": [self._model.label_of(token) for token in tokens],
            "token_logprobs": [scores and finite_logprob(scores.logprob) for scores in scored],
            "top_logprobs": [
                one and self._by_label(token, one, top) for token, one in zip(tokens, scored, strict=True)
            ],
            "text_offset": offsets,
        }

    def _text_of(self, token: int) -> bytes:
        return self._spelling.spell(token, self._model.token_bytes) if self._spelling.shows(token) else b""

    def _by_label(self, token: int, scores: TokenLogprobs, top: int) -> dict[str, float]:
        """Of two tokens that are spelt alike the better one stays: clients take the maximum for the greedy choice."""
        by_label: dict[str, float] = {}
        for one, logprob in [*scores.top[:top], (token, scores.logprob)]:
            by_label.setdefault(self._model.label_of(one), finite_logprob(logprob))
        return by_label
