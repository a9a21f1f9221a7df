"""The events of one update as one record, for those who write a whole reply, or a chunk for each update."""

from collections.abc import Iterable
from dataclasses import dataclass

from ...workers.core.outputs import PromptScores
from .events import Event, Finished, ReasoningDelta, Started, TextDelta, TokenDelta, ToolCallDelta, ToolCallStarted
from .scores import add_logprobs


@dataclass
class ToolCallOutput:
    index: int
    name: str | None  # None if an earlier update began it
    arguments: str = ""


class ChoiceOutput:
    tokens: TokenDelta  # every update has one
    started: Started | None = None
    reasoning = ""
    text = ""
    tool_calls: tuple[ToolCallOutput, ...] = ()
    finished: Finished | None = None

    def __init__(self, events: Iterable[Event]) -> None:
        for event in events:  # the commonest first
            if isinstance(event, TokenDelta):
                self.tokens = event
            elif isinstance(event, TextDelta):
                self.text += event.text
            elif isinstance(event, ReasoningDelta):
                self.reasoning += event.text
            elif isinstance(event, ToolCallStarted):
                self.tool_calls += (ToolCallOutput(event.index, event.name),)
            elif isinstance(event, ToolCallDelta):
                self.tool_calls = self.tool_calls or (ToolCallOutput(event.index, None),)
                self.tool_calls[-1].arguments += event.arguments
            elif isinstance(event, Started):
                self.started = event
            else:
                self.finished = event

    @property
    def cumulative_logprob(self) -> float | None:
        """Of a whole reply, if it has logprobs or is a beam."""
        if self.tokens.logprobs:
            return add_logprobs(0.0, self.tokens.logprobs)
        return self.finished.cumulative_logprob if self.finished else None


def prompt_scores_of(choices: Iterable[ChoiceOutput]) -> PromptScores | None:
    starts = (choice.started for choice in choices if choice.started)
    return next((start.prompt_scores for start in starts if start.prompt_scores), None)
