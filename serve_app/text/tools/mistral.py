"""Mistral: [TOOL_CALLS]NAME[ARGS]{...} for each call, up to the end of the reply. Older models write one JSON list."""

import re
from dataclasses import replace

from .calls import DECODER, JSON_CALL, Call, ToolParser, Tools, call_from_json, make_call

_OPENER = "[TOOL_CALLS]"
_HEAD = re.compile(r"\s*([\w.:/-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")


def _parse(text: str, tools: Tools) -> list[Call]:
    if text.lstrip().startswith("["):
        listed = [value if not isinstance(value, dict) else _without_id(value) for value in DECODER.decode(text)]
        return [call_from_json(value, tools) for value in listed]
    calls = []
    while text.strip():
        if not (head := _HEAD.match(text)):
            raise ValueError("not a call")
        arguments, end = DECODER.raw_decode(text, head.end())
        calls.append(make_call(head[1], arguments, tools))
        text = text[end:].lstrip().removeprefix(_OPENER)
    return calls


def _without_id(call: dict[str, object]) -> dict[str, object]:
    return {key: value for key, value in call.items() if key != "id"}


MISTRAL = ToolParser(parse=_parse, opener=_OPENER, call="NAME[ARGS]ARGUMENTS")
OLDER_MISTRAL = replace(MISTRAL, call=JSON_CALL, gap=", ", shares_section=True, brackets=("[", "]"))
