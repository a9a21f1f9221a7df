"""Follows the text that a request predicted for its reply, and finds the place again after an edit."""

import bisect
from typing import NamedTuple

_ANCHORS = (3, 2, 1)  # lengths of context by which a lost place is looked for
_NEARBY = 16  # tokens; a single token is too common to anchor a longer jump
_INDEX_PER_CALL = 1024


class Cursor(NamedTuple):
    position: int  # of the token expected next
    run: int  # how many tokens in a row have matched up to it


class PredictedOutput:
    START = Cursor(0, 2)  # a reply's start is as good an anchor as a short match

    def __init__(self, tokens: tuple[int, ...]) -> None:
        self._tokens = tokens
        self._ends: dict[tuple[int, ...], list[int]] = {}
        self._indexed = 0

    def catch_up(self) -> None:
        end = min(len(self._tokens), self._indexed + _INDEX_PER_CALL)
        for position in range(self._indexed + 1, end + 1):
            for length in _ANCHORS:
                if length <= position:
                    self._ends.setdefault(self._tokens[position - length : position], []).append(position)
        self._indexed = end

    def expected(self, cursor: Cursor) -> int | None:
        return self._tokens[cursor.position] if cursor.position < len(self._tokens) else None

    def advance(self, cursor: Cursor, context: tuple[int, ...]) -> Cursor:
        """Where the cursor stands after the last token of `context`."""
        if context[-1] == self.expected(cursor):
            return Cursor(cursor.position + 1, cursor.run + 1)
        for length in _ANCHORS:
            if ends := self._ends.get(context[-length:]):
                # Edits mostly skip forward, so the next occurrence is preferred to the one before.
                position = ends[min(bisect.bisect_left(ends, cursor.position), len(ends) - 1)]
                if length > 1 or 0 <= position - cursor.position <= _NEARBY:
                    return Cursor(position, length)
        return Cursor(cursor.position, 0)  # perhaps an insertion, after which the text goes on from here
