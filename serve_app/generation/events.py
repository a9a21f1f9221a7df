"""What happens to the choices of a call, in no protocol's words.

Each update from the engine becomes a list of events for one choice, in the order of the classes below, but that text
and calls may take turns. Their texts are
never empty, and never taken back. The classes are not frozen, since that would cost time for every token.
"""

from dataclasses import dataclass

from ...workers.core.outputs import FinishReason, PromptScores, RequestMetrics, TokenLogprobs


@dataclass(frozen=True)
class Echo:
    """A prompt as it goes before its completion."""

    text: str
    token_ids: list[int]
    offsets: list[int]  # of each token in the text


@dataclass(slots=True, kw_only=True)
class Usage:
    num_prompt_tokens: int  # the cached ones included
    num_cached_tokens: int
    num_output_tokens: int  # those of the reasoning included
    num_reasoning_tokens: int
    num_accepted_prediction_tokens: int
    num_rejected_prediction_tokens: int


@dataclass(slots=True)
class Started:
    """A choice's first event. It comes with the first token."""

    choice: int
    prompt_token_ids: tuple[int, ...]
    num_cached_tokens: int
    prompt_scores: PromptScores | None
    echo: Echo | None


@dataclass(slots=True)
class TokenDelta:
    """The tokens of an update. Their text may come later, since what may be a stop string or a marker is held back."""

    choice: int
    token_ids: list[int]
    logprobs: list[TokenLogprobs]  # if they were asked for
    sources: list[str]  # likewise; a beam's tokens have none


@dataclass(slots=True)
class ReasoningDelta:
    choice: int
    text: str


@dataclass(slots=True)
class TextDelta:
    choice: int
    text: str


@dataclass(slots=True)
class ToolCallStarted:
    choice: int
    index: int  # among the calls of its choice
    name: str


@dataclass(slots=True)
class ToolCallDelta:
    choice: int
    index: int
    arguments: str  # the deltas of one call join to a JSON object, unless the choice ends by its length


@dataclass(slots=True)
class Finished:
    """A choice's last event."""

    choice: int
    reason: FinishReason
    stop: str | int | None  # the string or the token that ended it
    error: str | None  # what went wrong, if the reason is a timeout or an error
    num_tool_calls: int
    cumulative_logprob: float | None  # of a beam
    usage: Usage  # of this choice alone
    metrics: RequestMetrics


Event = Started | TokenDelta | ReasoningDelta | TextDelta | ToolCallStarted | ToolCallDelta | Finished
