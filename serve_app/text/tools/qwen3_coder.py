"""Qwen3-Coder: <tool_call><function=NAME><parameter=KEY>VALUE</parameter>...</function></tool_call>, in lines."""

import re

from .calls import Call, ToolParser, Tools
from .typed import typed_call

_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
# A value may hold its own closing tag, unless another parameter or the end follows that.
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>(.*?)</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)


def _parse(text: str, tools: Tools) -> list[Call]:
    if not (function := _FUNCTION.fullmatch(text.strip())):
        raise ValueError("not a function")
    body = function[2].rstrip()
    position = 0
    arguments = []
    while position < len(body):
        if not (parameter := _PARAMETER.match(body, position)):
            raise ValueError("not a parameter")
        arguments.append((parameter[1], parameter[2].removeprefix("\n").removesuffix("\n")))
        position = parameter.end()
    return [typed_call(function[1], arguments, tools)]


QWEN3_CODER = ToolParser(
    parse=_parse,
    opener="<tool_call>",
    closer="</tool_call>",
    call="\n<function=NAME>\nARGUMENTS</function>\n",
    gap="\n",
    argument="<parameter=KEY>\nVALUE\n</parameter>\n",
    quote="",
    bare_opener="<function=",
    bare_closer="</function>",
)
