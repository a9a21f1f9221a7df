"""DeepSeek's and Kimi's formats, in which special tokens stand around each call's name and its JSON arguments."""

import re
from functools import partial

from .calls import DECODER, Call, ToolParser, Tools, make_call, split_form

_PATTERNS = {"NAME": r"(?P<name>[\w./-]+)", "INDEX": r"\d+"}


def _parse(head: re.Pattern[str], tail: re.Pattern[str], text: str, tools: Tools) -> list[Call]:
    calls = []
    position = 0
    while position < len(text):
        if not (begun := head.match(text, position)):
            raise ValueError("not a call")
        arguments, position = DECODER.raw_decode(text, begun.end())
        if not (ended := tail.match(text, position)):
            raise ValueError("not the end of a call")
        calls.append(make_call(begun["name"], arguments, tools))
        position = ended.end()
    return calls


def _pattern(form: str) -> re.Pattern[str]:
    """With any white space between its words."""
    pieces = [_PATTERNS.get(piece) or r"\s*".join(map(re.escape, piece.split())) for piece in split_form(form)]
    return re.compile(r"\s*".join(["", *filter(None, pieces), ""]))


def _parser(opener: str, call: str, closer: str, gap: str = "") -> ToolParser:
    head, tail = map(_pattern, call.split("ARGUMENTS"))
    parse = partial(_parse, head, tail)
    return ToolParser(parse=parse, opener=opener, closer=closer, call=call, gap=gap, shares_section=True)


_OPENER, _BEGIN, _SEPARATOR, _END, _CLOSER = (
    f"<\uff5ctool▁{name}\uff5c>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)

DEEPSEEK_V3 = _parser(_OPENER, f"{_BEGIN}function{_SEPARATOR}NAME\n```json\nARGUMENTS\n```{_END}", _CLOSER, gap="\n")
DEEPSEEK_V31 = _parser(_OPENER, f"{_BEGIN}NAME{_SEPARATOR}ARGUMENTS{_END}", _CLOSER)
KIMI_K2 = _parser(
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    "<|tool_calls_section_end|>",
)
