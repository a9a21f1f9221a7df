"""Takes the tool calls out of one reply's text as it comes."""

from .calls import Call, ToolParser, Tools

_MOST_CLOSERS = 16  # tried for one call, whose arguments may hold the closing tag


class CallSplitter:
    """A call comes out whole, once it is known to be well formed. All other text comes out as content.

    Only the white space next to a call is dropped. How the text is cut into pieces changes nothing.
    """

    def __init__(self, parser: ToolParser, tools: Tools, parallel: bool) -> None:
        self._parser = parser
        self._tools = tools
        self._parallel = parallel
        self._held = ""
        self._searched = 0  # how far the held call has been searched for its end
        self._num_closers = 0  # the ends that were tried
        self._after_call = False
        self._is_prose = False
        self.num_calls = 0

    def add(self, text: str, final: bool) -> tuple[str, list[Call]]:
        self._held += text
        content, calls = self._split_tagged(final) if self._parser.opener else self._split_whole(final)
        if not self._parallel:
            calls = calls[: 1 - self.num_calls]
        self.num_calls += len(calls)
        return content, calls

    def _split_whole(self, final: bool) -> tuple[str, list[Call]]:
        self._is_prose |= self._held.lstrip()[:1] not in self._parser.first_characters
        if not (final or self._is_prose):
            return "", []
        text = self._take(len(self._held))
        calls = [] if self._is_prose else self._parse(text)
        return "" if calls else text, calls

    def _split_tagged(self, final: bool) -> tuple[str, list[Call]]:
        opener = self._parser.opener
        content = ""
        calls = list[Call]()
        while True:
            if self._after_call:
                self._held = self._held.lstrip()
                self._after_call = not self._held
            if (start := self._held.find(opener)) < 0:
                return content + self._take(len(self._held) if final else self._certain_length()), calls
            before = len(self._held[:start].rstrip())
            content += self._take(before)
            body = start - before + len(opener)
            found, end = self._find_call(body)
            if found:
                self._take(end)
                calls += found
                self._after_call = True
            elif final or self._num_closers == _MOST_CLOSERS:
                content += self._take(body)  # a later call may still be good
            else:
                return content, calls
            self._searched = 0
            self._num_closers = 0

    def _find_call(self, body: int) -> tuple[list[Call], int]:
        closer = self._parser.closer
        while self._num_closers < _MOST_CLOSERS and (end := self._held.find(closer, body + self._searched)) >= 0:
            if calls := self._parse(self._held[body:end]):
                return calls, end + len(closer)
            self._searched = end + len(closer) - body
            self._num_closers += 1
        return [], 0

    def _certain_length(self) -> int:
        """All but an ending that may be the white space before a call, and the start of its opener."""
        opener = self._parser.opener
        begun = next((length for length in range(len(opener), 0, -1) if self._held.endswith(opener[:length])), 0)
        return len(self._held[: len(self._held) - begun].rstrip())

    def _take(self, length: int) -> str:
        taken = self._held[:length]
        self._held = self._held[length:]
        return taken

    def _parse(self, text: str) -> list[Call]:
        try:
            return self._parser.parse(text, self._tools)
        except (ValueError, RecursionError):
            return []
