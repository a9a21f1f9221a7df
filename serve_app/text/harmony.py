"""gpt-oss's replies: messages of a header, <|message|> and a body, each on the channel that its header names."""

import json
import re

MESSAGE = "<|message|>"
END = "<|end|>"
ANALYSIS = f"<|channel|>analysis{MESSAGE}"

_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")
_MAX_HEADER_LENGTH = 512
_TURN = "<|start|>assistant"  # which the prompt has, and a message after the reasoning has not
_CALL_HEADERS = (
    "<|channel|>commentary to=functions.NAME <|constrain|>json",
    "<|channel|>commentary to=functions.NAME json",
    " to=functions.NAME<|channel|>commentary json",
)
CALL_FORMS = [f"{turn}{header}{MESSAGE}ARGUMENTS" for turn in ("", _TURN) for header in _CALL_HEADERS]
PREAMBLE_RULE = f'preamble: "{_TURN}"? "<|channel|>commentary{MESSAGE}" remark\nremark[lazy]: /(?s:.*)/ "{END}"'


def final_rule(body: str) -> str:
    return f'"{_TURN}"? "<|channel|>final{MESSAGE}" {body}'


def in_final_channel(grammar: str) -> str:
    """A Lark grammar for what follows the reasoning, or is the whole reply, whose answer follows `grammar`."""
    return f"start: {final_rule('answer')}\nanswer: %lark {{\n{grammar}\n}}"


class HarmonySplitter:
    """As `ReasoningSplitter`. A message to a tool joins the answer as a Hermes call, for a `CallSplitter` to find."""

    def __init__(self) -> None:
        self._held = ""
        self._header: str | None = None  # of the message that is being read
        self._has_arguments = False  # if that is a call

    def add(self, text: str, final: bool) -> tuple[str, str]:
        """The new reasoning and the new answer."""
        self._held += text
        reasoning = ""
        answer = ""
        while self._header is not None or self._read_header(final):
            assert self._header is not None
            body, end, rest = self._held.partition(END)
            if not (end or final):
                body, rest = _before_unfinished_end(body)
            if recipient := _RECIPIENT.search(self._header):
                answer += self._as_call(recipient[1], body, is_whole=bool(end) or final)
            elif "<|channel|>analysis" in self._header:
                reasoning += body
            else:
                answer += body
            self._held = rest
            if not end:
                break
            self._header = None
        return reasoning, answer

    def _as_call(self, name: str, body: str, is_whole: bool) -> str:
        if not (body or is_whole):
            return ""
        if not self._has_arguments:
            body = f'<tool_call>{{"name": {json.dumps(name)}, "arguments": {body or "{}"}'
        self._has_arguments = not is_whole
        return body + "}</tool_call>" if is_whole else body

    def _read_header(self, final: bool) -> bool:
        """Text that cannot be one is taken for an answer. One that the reply's end cuts short is dropped."""
        header, found, body = self._held.partition(MESSAGE)
        is_short = len(header) <= _MAX_HEADER_LENGTH
        if found and is_short:
            self._header = header
            self._held = body
        elif len(header) > _MAX_HEADER_LENGTH + (not found) * len(MESSAGE) or (final and "<|" not in header):
            self._header = ""
        return self._header is not None


def _before_unfinished_end(text: str) -> tuple[str, str]:
    begun = next((length for length in range(len(END), 0, -1) if text.endswith(END[:length])), 0)
    return text[: len(text) - begun], text[len(text) - begun :]
