"""Turns one reply's tokens into text that can be sent at once and never has to be taken back."""

import codecs
from itertools import compress

from ...workers.core.outputs import RequestUpdate
from ...workers.core.request import Request
from ...workers.structured_output.reasoning_state import start_of_unfinished


class Detokenizer:
    """Holds back an unfinished UTF-8 character, and an ending that may yet turn out to be a stop string."""

    def __init__(self, token_bytes: list[bytes], request: Request) -> None:
        self._token_bytes = token_bytes
        self._spelling = request.spelling
        self._stopping = request.stopping
        self._stops = [stop.encode() for stop in request.stopping.strings]
        self._num_tokens = 0
        self._held = b""
        self._is_shown: list[bool] = []  # for each held byte: a special token may be spelt for the stop strings alone
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, update: RequestUpdate) -> str:
        stop = update.finish.stop if update.finish else None
        includes_stop = self._stopping.include_stop_str_in_output
        tokens = update.tokens[:-1] if isinstance(stop, int) and not includes_stop else update.tokens
        start = self._hold(tokens)
        if isinstance(stop, str):
            text = self._release(self._held.index(stop.encode(), start))
            if includes_stop:
                text += stop.encode()
        elif update.finish or not self._stops:
            text = self._release(len(self._held))
        else:
            searched = self._held[start:]
            certain = min(start_of_unfinished(searched, stop) for stop in self._stops)
            text = self._release(start + certain)
        return self._decoder.decode(text, final=update.finish is not None)

    def _hold(self, tokens: list[int]) -> int:
        """Returns where in the held text a stop string may begin: not within the first `min_tokens`."""
        pieces = []
        start = 0
        for token in tokens:
            piece = self._spelling.spell(token, self._token_bytes, is_first=self._num_tokens == 0)
            pieces.append(piece)
            self._is_shown += [self._spelling.shows(token)] * len(piece)
            self._num_tokens += 1
            if self._num_tokens <= self._stopping.min_tokens:
                start = len(self._is_shown)
        self._held += b"".join(pieces)
        return start

    def _release(self, end: int) -> bytes:
        text = bytes(compress(self._held[:end], self._is_shown))
        self._held = self._held[end:]
        del self._is_shown[:end]
        return text
