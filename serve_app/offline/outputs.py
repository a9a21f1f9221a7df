"""What `LLM` returns, under vLLM's names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ...workers.core.outputs import FinishReason, RequestMetrics, RequestUpdate, TokenLogprobs
from ..generation.choice_output import ChoiceOutput, prompt_scores_of
from ..generation.output_processor import OutputProcessor
from ..generation.prepare import PreparedCall

Spell = Callable[[int], str]


@dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int | None  # from 1; None for a token outside the top that was asked for
    decoded_token: str


class PositionLogprobs(dict[int, Logprob]):
    """By token id. The token that stands at this position comes first."""

    @property
    def logprob(self) -> float:
        return next(iter(self.values())).logprob

    @property
    def top(self) -> list[tuple[int, float]]:
        ranked = sorted((entry.rank, token) for token, entry in self.items() if entry.rank)
        return [(token, self[token].logprob) for _, token in ranked]


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    finish_reason: FinishReason
    stop_reason: str | int | None
    error: str | None
    metrics: RequestMetrics
    reasoning: str | None = None  # with a reasoning parser; `text` is then the answer alone
    cumulative_logprob: float | None = None  # with logprobs or beams


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    prompt_logprobs: list[PositionLogprobs | None] | None = None  # for each token; nothing predicts the first
    hidden_state: list[float] | None = None  # both at the prompt's last token
    logits: list[float] | None = None
    finished: bool = True


@dataclass(frozen=True)
class EmbeddingOutput:
    embedding: list[float]


class EmbeddingRequestOutput(list[float]):
    """The vector itself, which also answers to vLLM's `output.outputs.embedding`."""

    prompt_token_ids: list[int]

    @property
    def outputs(self) -> EmbeddingOutput:
        return EmbeddingOutput(list(self))


def request_output(
    call: PreparedCall, prompt: str | None, updates: Sequence[RequestUpdate], spell: Spell
) -> RequestOutput:
    """The result for one prompt, from the merged updates of each of its choices."""
    processor = OutputProcessor(call)
    choices = [ChoiceOutput(processor.feed(update)) for update in updates]
    request = call.requests[0]
    starts = [choice.started for choice in choices if choice.started]
    scores = prompt_scores_of(choices)
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    if scores and request.scoring and request.scoring.logprobs is not None:
        prompt_logprobs = [None, *_positions(request.prompt[1:], scores.logprobs, spell)]
    has_logprobs = request.sampling.logprobs is not None
    return RequestOutput(
        request_id=request.id,
        prompt=prompt,
        prompt_token_ids=list(request.prompt),
        num_cached_tokens=starts[0].num_cached_tokens,
        outputs=[_completion_output(choice, has_logprobs, spell) for choice in choices],
        prompt_logprobs=prompt_logprobs,
        hidden_state=scores.hidden_state if scores else None,
        logits=scores.logits if scores else None,
    )


def _completion_output(choice: ChoiceOutput, has_logprobs: bool, spell: Spell) -> CompletionOutput:
    finished = choice.finished
    assert finished is not None
    tokens = choice.tokens
    return CompletionOutput(
        index=finished.choice,
        text=choice.text,
        token_ids=tokens.token_ids,
        logprobs=_positions(tokens.token_ids, tokens.logprobs, spell) if has_logprobs else None,
        finish_reason=finished.reason,
        stop_reason=finished.stop,
        error=finished.error,
        metrics=finished.metrics,
        reasoning=choice.reasoning or None,
        cumulative_logprob=choice.cumulative_logprob,
    )


def _positions(tokens: Sequence[int], logprobs: Sequence[TokenLogprobs], spell: Spell) -> list[PositionLogprobs]:
    positions = []
    for token, entry in zip(tokens, logprobs, strict=False):
        position = PositionLogprobs({token: Logprob(entry.logprob, None, spell(token))})
        for rank, (other, logprob) in enumerate(entry.top, 1):
            position[other] = Logprob(logprob, rank, spell(other))
        positions.append(position)
    return positions
