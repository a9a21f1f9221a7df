"""Takes the tool calls out of one reply's text as it comes."""

import contextlib
from typing import NamedTuple

from .calls import Call, ToolParser, Tools
from .preview import preview

_MOST_CLOSERS = 16  # tried for one section, whose arguments may hold the closing tag
_SHORT_ARGUMENTS = 48  # characters. A call that short waits until it is known to be well formed.
_PREVIEW_STEP = 32  # a section is read again when it has grown by 1 part in so many, which keeps the work linear


class CallDelta(NamedTuple):
    number: int  # among the reply's calls
    name: str | None  # in a call's first
    arguments: str


class CallSplitter:
    """All text that is not a well-formed call comes out as content. Only the white space next to a call is dropped.

    A long call comes out in pieces as it is written, and cannot be taken back if it then goes wrong. Apart from that,
    how the text is cut into pieces changes nothing.
    """

    def __init__(self, parser: ToolParser, tools: Tools, parallel: bool) -> None:
        self._parser = parser
        self._tools = tools
        self._parallel = parallel
        self._held = ""
        self._searched = 0  # how far the held section has been searched for its end
        self._num_closers = 0  # the ends that were tried
        self._num_tries = 0  # of a format with no closer, in which each one reads the rest of the reply
        self._previewed = 0  # the section's length then
        self._sent: list[str] = []  # of the arguments of each of its calls
        self._after_call = False
        self._stray_closer = ""  # that may follow a call with no opener
        self._is_prose = False
        self._pieces: list[str | CallDelta] = []
        self.num_calls = 0
        self.has_broken_call = False  # one that was begun and never finished

    def add(self, text: str, final: bool) -> list[str | CallDelta]:
        self._held += text
        self._pieces = []
        if self._parser.opener:
            self._split_tagged(final)
        else:
            self._split_whole(final)
        return self._pieces

    def _split_whole(self, final: bool) -> None:
        self._is_prose |= self._held.lstrip()[:1] not in self._parser.call[0]
        if not (final or self._is_prose):
            self._preview(0)
            return
        calls = [] if self._is_prose else self._parse(self._held)
        self._end_section(calls, len(self._held))

    def _split_tagged(self, final: bool) -> None:
        while self._skip_what_follows_a_call(final):
            start, opener = self._find_opener()
            if start < 0:
                self._give_content(len(self._held) if final else self._certain_length())
                return
            before = len(self._held[:start].rstrip())
            self._give_content(before)
            is_bare = opener != self._parser.opener
            after_opener = start - before + len(opener)
            body = start - before if is_bare else after_opener
            calls, end = self._find_calls(body, is_bare, final)
            if not (calls or final or self._num_closers == _MOST_CLOSERS):
                self._preview(body)
                return
            self._end_section(calls, end if calls else after_opener)  # a later call may still be good
            self._stray_closer = self._parser.closer if calls and is_bare else ""

    def _skip_what_follows_a_call(self, final: bool) -> bool:
        """Returns whether it is sure that no more of that comes."""
        if self._after_call:
            self._held = self._held.lstrip()
            if self._stray_closer and self._held.startswith(self._stray_closer):
                self._held = self._held.removeprefix(self._stray_closer).lstrip()
                self._stray_closer = ""
            self._after_call = not final and self._stray_closer.startswith(self._held)
        return not self._after_call

    def _find_opener(self) -> tuple[int, str]:
        found = [(start, opener) for opener in self._openers if (start := self._held.find(opener)) >= 0]
        return min(found, default=(-1, ""))

    @property
    def _openers(self) -> list[str]:
        return [*filter(None, (self._parser.opener, self._parser.bare_opener))]

    def _find_calls(self, body: int, is_bare: bool, final: bool) -> tuple[list[Call], int]:
        closer = self._parser.bare_closer if is_bare else self._parser.closer
        if not closer:
            self._num_tries += final
            return self._parse(self._held[body:]) if final and self._num_tries <= _MOST_CLOSERS else [], len(self._held)
        while self._num_closers < _MOST_CLOSERS and (end := self._held.find(closer, body + self._searched)) >= 0:
            if calls := self._parse(self._held[body : end + is_bare * len(closer)]):
                return calls, end + len(closer)
            self._searched = end + len(closer) - body
            self._num_closers += 1
        return [], 0

    def _preview(self, body: int) -> None:
        if len(self._held) < self._previewed + self._previewed // _PREVIEW_STEP:
            return
        self._previewed = len(self._held)
        with contextlib.suppress(ValueError, RecursionError):
            calls = preview(self._parser, self._held[body:], self._tools)
            if self._sent or len(calls[-1].arguments) > _SHORT_ARGUMENTS:
                self._give_calls(calls)

    def _end_section(self, calls: list[Call], end: int) -> None:
        self._give_calls(calls)
        self.has_broken_call |= self._sent != [call.arguments for call in calls[: len(self._sent)]]
        if calls:
            self._held = self._held[end:]
            self._after_call = True
        else:
            self._give_content(end)
        self._searched = self._num_closers = self._previewed = 0
        self._sent = []

    def _give_calls(self, calls: list[Call]) -> None:
        """What is new of the section's calls."""
        for place, call in enumerate(calls):
            if place == len(self._sent) and (self._parallel or not self.num_calls):
                self._pieces.append(CallDelta(self.num_calls, call.name, call.arguments))
                self._sent.append(call.arguments)
                self.num_calls += 1
            elif place == len(self._sent) - 1 and call.arguments.startswith(self._sent[-1]):
                if more := call.arguments.removeprefix(self._sent[-1]):
                    self._pieces.append(CallDelta(self.num_calls - 1, None, more))
                self._sent[-1] = call.arguments

    def _certain_length(self) -> int:
        """All but an ending that may be the white space before a call, and the start of its opener."""
        starts = (opener[:length] for opener in self._openers for length in range(len(opener)))
        begun = max(len(start) for start in starts if self._held.endswith(start))
        return len(self._held[: len(self._held) - begun].rstrip())

    def _give_content(self, length: int) -> None:
        if length:
            self._pieces.append(self._held[:length])
            self._held = self._held[length:]

    def _parse(self, text: str) -> list[Call]:
        try:
            return self._parser.parse(text, self._tools)
        except (ValueError, RecursionError):
            return []
