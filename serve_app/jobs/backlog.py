"""The lines of a batch: read as they are needed, handed out in any order, and written in the order of the input."""

import heapq
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .records import Record

_MOST_UNWRITTEN = 1 << 15  # answers wait in memory for a slow line before them


@dataclass(frozen=True, kw_only=True)
class Answer:
    result: str  # its line of the output
    error: str | None = None
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0


class Backlog:
    def __init__(
        self, records: Iterable[Record], size: int, write: Callable[[Answer], None], advance: Callable[[int], None]
    ) -> None:
        """`size` is how many records are expected. `advance` is told how many have just been answered."""
        self.size = size
        self._records = iter(records)
        self._write = write
        self._advance = advance
        self._next = next(self._records, None)
        self._unanswered: dict[int, Record] = {}
        self._given_back: list[int] = []  # a heap
        self._unwritten: dict[int, Answer] = {}
        self._num_read = 0
        self._num_written = 0

    @property
    def is_done(self) -> bool:
        return self._next is None and self._num_written == self._num_read

    def take(self, most: int) -> dict[int, Record]:
        numbers: list[int] = []
        while self._given_back and len(numbers) < most:
            numbers.append(heapq.heappop(self._given_back))
        while self._next and len(numbers) < most and self._num_read < self._num_written + _MOST_UNWRITTEN:
            numbers.append(self._num_read)
            self._unanswered[self._num_read] = self._next
            self._num_read += 1
            self._next = next(self._records, None)
        return {number: self._unanswered[number] for number in numbers}

    def give_back(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            heapq.heappush(self._given_back, number)

    def finish(self, answers: Mapping[int, Answer]) -> None:
        for number in answers:
            del self._unanswered[number]
        self._unwritten |= answers
        while self._num_written in self._unwritten:
            self._write(self._unwritten.pop(self._num_written))
            self._num_written += 1
        self._advance(len(answers))
