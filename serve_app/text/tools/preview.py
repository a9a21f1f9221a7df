"""What is certain of calls that are still being written.

The text is given an ending and parsed as usual, so no format needs a second parser. That works within a string, where
all long arguments are.
"""

import re

from .calls import CUT, Call, ToolParser, Tools

_PIECE = re.compile(
    r'(?P<raw><\|"\|>)(?:.*?(?P<raw_end><\|"\|>)|.*)'
    r"""|(?P<quote>["'])(?:(?!(?P=quote))[^\\]|\\.)*+(?P<quote_end>(?P=quote))?"""
    r"|[\[\]{}()]",
    re.DOTALL,
)
_CLOSING = {"[": "]", "{": "}", "(": ")"}
_UNSURE = 12  # characters that may turn out to be part of an escape or a quote
_UNSURE_BEFORE_TAGS = 64


def preview(parser: ToolParser, text: str, tools: Tools) -> list[Call]:
    """The last call has only the start of its arguments. Raises ValueError if nothing is certain."""
    tail = parser.call.partition("ARGUMENTS")[2]
    is_tagged = parser.quote == ""
    ending = parser.argument.partition("VALUE")[2] + tail if is_tagged else _closing(text) + tail.lstrip("})")
    *whole, last = parser.parse(text + CUT + ending, tools)
    start, is_cut, _ = last.arguments.partition(CUT)
    if not is_cut:
        raise ValueError("the cut is not in an argument")
    return [*whole, Call(last.name, start[: -(_UNSURE_BEFORE_TAGS if is_tagged else _UNSURE)])]


def _closing(text: str) -> str:
    """Of the string that the text ends in, and of the brackets around that."""
    brackets: list[str] = []
    for piece in _PIECE.finditer(text):
        if quote := piece["raw"] or piece["quote"]:
            if not (piece["raw_end"] or piece["quote_end"]):
                return quote + "".join(reversed(brackets))
        elif piece[0] in _CLOSING:
            brackets.append(_CLOSING[piece[0]])
        elif brackets:
            brackets.pop()
    raise ValueError("not in a string")
