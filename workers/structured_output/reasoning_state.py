"""Where a reply stands with its reasoning section. Masks and the API's splitter both read it here, so they agree."""

from enum import Enum
from typing import NamedTuple

from ..core.request import Thinking

MAX_GAP = 2  # newlines after the end marker that belong to neither the reasoning nor the answer
_MAX_LEAD = 4  # white space before the start marker


class Phase(Enum):
    UNDECIDED = 0  # the text so far may yet become the start marker
    REASONING = 1
    GAP = 2
    ANSWER = 3


class ReasoningState(NamedTuple):
    phase: Phase
    held: bytes = b""  # the part of a marker, or of the gap, that has been read

    @classmethod
    def first(cls, thinking: Thinking | None) -> "ReasoningState":
        return cls(Phase.ANSWER if thinking is None else Phase.REASONING if thinking.opened else Phase.UNDECIDED)

    def read(self, thinking: Thinking, text: bytes) -> tuple["ReasoningState", bytes, bytes]:
        """The section after `text`, and what has become certain of the reasoning and of the answer."""
        phase = self.phase
        text = self.held + text
        reasoning = b""
        if phase is Phase.UNDECIDED:
            body = text.lstrip()
            if len(text) - len(body) > _MAX_LEAD or not thinking.start.startswith(body[: len(thinking.start)]):
                return ReasoningState(Phase.ANSWER), b"", text
            if len(body) < len(thinking.start):
                return ReasoningState(phase, text), b"", b""
            phase = Phase.REASONING
            text = body[len(thinking.start) :]
        if phase is Phase.REASONING:
            reasoning, end, after = text.partition(thinking.end)
            if not end:
                cut = start_of_unfinished(text, thinking.end)
                return ReasoningState(phase, text[cut:]), text[:cut], b""
            phase = Phase.GAP
            text = after
        if phase is Phase.GAP:
            gap = min(MAX_GAP, len(text) - len(text.lstrip(b"\n")))
            if gap == len(text) < MAX_GAP:
                return ReasoningState(phase, text), reasoning, b""
            text = text[gap:]
        return ReasoningState(Phase.ANSWER), reasoning, text


def start_of_unfinished(text: bytes, marker: bytes) -> int:
    """Where the longest ending of `text` begins that `marker` starts with."""
    start = text.find(marker[0], max(0, len(text) - len(marker)))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return start if start >= 0 else len(text)
