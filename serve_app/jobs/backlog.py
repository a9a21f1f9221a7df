"""The lines of a batch: handed out in any order, and their answers written in the order of the input."""

import heapq
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...workers.core.params import SamplingParams

_MOST_UNWRITTEN = 1 << 16  # answers wait in memory for a slow line before them


@dataclass(frozen=True, kw_only=True)
class Line:
    place: str  # for error messages
    record: dict[str, Any]  # as the user wrote it
    params: SamplingParams
    prompt: str | list[int] = ""  # unless there are messages
    add_special_tokens: bool = True
    messages: list[dict[str, Any]] | None = None
    template_arguments: dict[str, Any] | None = None
    structure_field: str = "structured_outputs"  # the name that the line gave it
    return_token_ids: bool = False
    return_prompt_logprobs: bool = False
    return_loss: bool = False


@dataclass(frozen=True)
class Answer:
    fields: dict[str, Any]  # to add to the line's record
    error: str | None


class Backlog:
    def __init__(
        self, lines: Sequence[Line], write: Callable[[Line, Answer], None], advance: Callable[[int], None]
    ) -> None:
        """`advance` is told how many lines have just been answered."""
        self.lines = lines
        self._write = write
        self._advance = advance
        self._waiting = list(range(len(lines)))  # a heap
        self._unwritten: dict[int, Answer] = {}
        self._num_written = 0

    @property
    def is_done(self) -> bool:
        return self._num_written == len(self.lines)

    def take(self, most: int) -> dict[int, Line]:
        taken: dict[int, Line] = {}
        while self._waiting and len(taken) < most and self._waiting[0] < self._num_written + _MOST_UNWRITTEN:
            number = heapq.heappop(self._waiting)
            taken[number] = self.lines[number]
        return taken

    def give_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heapq.heappush(self._waiting, number)

    def finish(self, answers: Mapping[int, Answer]) -> None:
        self._unwritten |= answers
        while self._num_written in self._unwritten:
            self._write(self.lines[self._num_written], self._unwritten.pop(self._num_written))
            self._num_written += 1
        self._advance(len(answers))
