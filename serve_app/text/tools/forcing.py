"""Grammars for calls whose arguments must follow their schemas.

Hermes models are held to their own format. Any other writes plain JSON, which every schema can be enforced in.
"""

import json
from functools import partial

from ..grammars import JSON_WHITESPACE, json_rule
from .calls import DECODER, Call, ToolParser, Tools, call_from_json, make_call
from .hermes import HERMES

_ANY_TEXT = "TEXT: /(?s:.*)/"


def forced_calls(tools: Tools, model_parser: ToolParser | None, parallel: bool) -> tuple[str, ToolParser]:
    """A Lark grammar for at least one call and nothing else, and the format to read the reply in."""
    if model_parser is HERMES:
        return _hermes("calls", tools, parallel), HERMES
    if len(tools) == 1 and not parallel:
        [name] = tools
        return f"start: {_arguments(tools, name)}", ToolParser(partial(_parse_arguments, name), first_characters="{")
    more_calls = ' ("," WS? call)*' if parallel else ""
    start = f'start: "[" WS? call{more_calls} WS? "]"'
    return f"{start}\n{_call_rules(tools)}", ToolParser(_parse_list, first_characters="[")


def text_and_hermes_calls(tools: Tools) -> str:
    """Free text, in which every call that is begun is a valid one."""
    start = 'start: (opening "\\n" call "\\n</tool_call>")* TEXT\nopening[lazy]: TEXT "<tool_call>"'
    return f"{start}\n{_ANY_TEXT}\n{_call_rules(tools)}"


def answer_or_calls(answer_rule: str, tools: Tools, model_parser: ToolParser, parallel: bool) -> str:
    """A reply that either follows the rule or calls tools, in a format that has an opener."""
    if model_parser is HERMES:
        return f"{_hermes('answer | calls', tools, parallel)}\nanswer: {answer_rule}"
    return f"start: answer | {json.dumps(model_parser.opener)} TEXT\nanswer: {answer_rule}\n{_ANY_TEXT}"


def _hermes(start: str, tools: Tools, parallel: bool) -> str:
    calls = 'calls: tagged ("\\n" tagged)*' if parallel else "calls: tagged"
    return f'start: {start}\n{calls}\ntagged: "<tool_call>" "\\n" call "\\n</tool_call>"\n{_call_rules(tools)}'


def _call_rules(tools: Tools) -> str:
    """Each schema is a rule of its own, so that its references still point where they did."""
    named = (
        f'{json.dumps(json.dumps(name))} "," WS? "\\"arguments\\":" " "? arguments_{index}'
        for index, name in enumerate(tools)
    )
    rules = [f"arguments_{index}: {_arguments(tools, name)}" for index, name in enumerate(tools)]
    call = f'call: "{{" WS? "\\"name\\":" " "? ({" | ".join(named)}) WS? "}}"'
    return "\n".join([call, *rules, f"WS: /{JSON_WHITESPACE}/"])


def _arguments(tools: Tools, name: str) -> str:
    return json_rule({**(tools[name] or {"additionalProperties": False}), "type": "object"}, "tools")


def _parse_arguments(name: str, text: str, tools: Tools) -> list[Call]:
    return [make_call(name, DECODER.decode(text), tools)]


def _parse_list(text: str, tools: Tools) -> list[Call]:
    return [call_from_json(value, tools) for value in DECODER.decode(text)]
