"""How logprobs look in the chat and in the completions API."""

from ....workers.core.outputs import TokenLogprobs
from ....workers.core.request import Spelling
from ...generation.events import Started, TokenDelta
from ...generation.scores import finite_logprob
from ...generation.served_model import ServedModel
from ...text.offsets import TextOffsets
from ..rendering import Json


def token_label(token: int, model: ServedModel) -> str:
    piece = model.bytes_of(token)
    try:
        return piece.decode()
    except UnicodeDecodeError:  # part of a character
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def chat_logprobs(tokens: TokenDelta, model: ServedModel) -> Json:
    content = []
    for token, scores in zip(tokens.token_ids, tokens.logprobs, strict=True):
        entry = _chat_entry(token, scores.logprob, model)
        entry["top_logprobs"] = [_chat_entry(other, logprob, model) for other, logprob in scores.top]
        content.append(entry)
    return {"content": content}


def _chat_entry(token: int, logprob: float, model: ServedModel) -> Json:
    label = token_label(token, model)
    return {"token": label, "logprob": finite_logprob(logprob), "bytes": list(model.bytes_of(token))}


class CompletionLogprobs:
    """Follows one choice through its chunks, since each offset counts from the start of its text."""

    def __init__(self, model: ServedModel, spelling: Spelling, num_top: int) -> None:
        self._model = model
        self._spelling = spelling
        self._num_top = num_top
        self._offsets = TextOffsets()

    def render(self, tokens: TokenDelta, started: Started | None) -> Json:
        if started and started.echo:
            self._offsets = TextOffsets(len(started.echo.text))
        token_ids = tokens.token_ids
        logprobs = list[TokenLogprobs | None](tokens.logprobs)
        offsets = [self._offsets.add(self._text_of(token)) for token in token_ids]
        if started and started.echo and started.prompt_scores:
            token_ids = started.echo.token_ids + token_ids
            offsets = started.echo.offsets + offsets
            logprobs = [None, *started.prompt_scores.logprobs, *logprobs]  # nothing predicts the first token
        scored = zip(token_ids, logprobs, strict=True)
        return {
            "tokens": [token_label(token, self._model) for token in token_ids],
            "token_logprobs": [scores and finite_logprob(scores.logprob) for scores in logprobs],
            "top_logprobs": [scores and self._by_label(token, scores) for token, scores in scored],
            "text_offset": offsets,
        }

    def _text_of(self, token: int) -> bytes:
        return self._spelling.spell(token, self._model.token_bytes) if self._spelling.shows(token) else b""

    def _by_label(self, token: int, scores: TokenLogprobs) -> dict[str, float]:
        """Of two tokens that are spelt alike the better one stays: clients take the maximum for the greedy choice."""
        by_label: dict[str, float] = {}
        for candidate, logprob in [*scores.top[: self._num_top], (token, scores.logprob)]:
            by_label.setdefault(token_label(candidate, self._model), finite_logprob(logprob))
        return by_label
