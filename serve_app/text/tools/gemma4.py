"""Gemma 4: <|tool_call>call:NAME{key:<|"|>text<|"|>,n:42}<tool_call|>, which is JSON but for its quotes."""

import json
import re

from .calls import DECODER, Call, ToolParser, Tools, make_call

_CALL = re.compile(r"call:([^{]+)(\{.*)", re.DOTALL)
_NOT_JSON = re.compile(
    r'<\|"\|>(?P<text>.*?)<\|"\|>'
    r'|"(?:[^"\\]++|\\.)*+"'  # a grammar lets it write JSON too, which stays as it is
    r'|(?<=[{,])(?P<key>[^{}\[\],:"]++):'
    r"|(?<=[:,\[])(?P<none>None)(?=[,}\]])",  # as the template writes a null
    re.DOTALL,
)


def _parse(text: str, tools: Tools) -> list[Call]:
    if not (call := _CALL.fullmatch(text.strip())):
        raise ValueError("not a call")
    return [make_call(call[1].strip(), DECODER.decode(_NOT_JSON.sub(_as_json, call[2])), tools)]


def _as_json(piece: re.Match[str]) -> str:
    if piece["text"] is not None:
        return json.dumps(piece["text"])
    if piece["key"]:
        return f"{json.dumps(piece['key'].strip())}:"
    return "null" if piece["none"] else piece[0]


GEMMA4 = ToolParser(
    parse=_parse,
    opener="<|tool_call>",
    closer="<tool_call|>",
    call="call:NAME{ARGUMENTS}",
    argument="KEY:VALUE",
    comma=",",
    quote='<|"|>',
    sorts_arguments=True,
)
