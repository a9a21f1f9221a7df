"""Lark grammars for replies whose calls must follow their schemas, in the model's own format."""

from .. import harmony
from ..grammars import json_rule
from ..schemas import standing_alone
from .arguments import arguments_rules, literal, spelled
from .calls import Schema, ToolParser, Tools
from .json_calls import HARMONY

_ANY_TEXT = "TEXT: /(?s:.*)/"


def forced_calls(parser: ToolParser, tools: Tools, parallel: bool) -> str:
    """At least one call, and nothing else."""
    return f"start: calls\n{_calls_rules(parser, tools, parallel)}"


def answer_or_calls(parser: ToolParser, tools: Tools, parallel: bool, answer_rule: str) -> str:
    if not parser.opener:  # both are JSON objects, and the lexer could not leave a call's fixed text for the answer
        calls = [_as_schema(name, schema) for name, schema in tools.items()]
        rules = [f"call_{index}: {json_rule(call, 'tools', lenient=True)}" for index, call in enumerate(calls)]
        options = "".join(f" | call_{index}" for index in range(len(calls)))
        return "\n".join([f"start: answer{options}", f"answer: {answer_rule}", *rules])
    answer = harmony.final_rule("answer") if parser is HARMONY else "answer"
    return f"start: {answer} | calls\nanswer: {answer_rule}\n{_calls_rules(parser, tools, parallel)}"


def text_and_calls(parser: ToolParser, tools: Tools) -> str:
    """Free text, in which every call that is begun is a valid one."""
    opening = f"opening[lazy]: TEXT {literal(parser.opener)}"
    if parser is HARMONY:
        rules = [f"start: preamble* ({harmony.final_rule('TEXT')} | calls)", harmony.PREAMBLE_RULE]
    elif not parser.opener:
        rules = ["start: PROSE | SPACE? calls?", r"PROSE: /\s*[^\s{](?s:.*)/", r"SPACE: /\s+/"]
    elif not parser.closer:
        more = "" if parser.shares_section else f" ({literal(parser.opener)} section)*"
        rules = [f"start: TEXT | opening section{more}", opening]
    elif parser.bare_opener:
        rules = ["start: (opening section | bare_opening bare_call)* TEXT", opening]
        rules.append(f"bare_opening[lazy]: TEXT {literal(parser.bare_opener)}")
    else:
        rules = ["start: (opening section)* TEXT", opening]
    return "\n".join([*rules, _ANY_TEXT, _calls_rules(parser, tools, parallel=True)])


def _calls_rules(parser: ToolParser, tools: Tools, parallel: bool) -> str:
    """`calls`, and a `section` from after its opener. Each schema has rules of its own, so that its references hold."""
    rules = [
        rule for index, schema in enumerate(tools.values()) for rule in _arguments(parser, f"arguments_{index}", schema)
    ]
    if parser is HARMONY:
        return "\n".join([f"calls: {_each_call(harmony.CALL_FORMS, tools)}", *rules])
    if parser.bare_opener:
        rules.append(f"bare_call: {_each_call([parser.call.partition(parser.bare_opener)[2].rstrip()], tools)}")
    listed = f"call ({literal(parser.gap)} call)*" if parallel and parser.shares_section else "call"
    section = f"{literal(parser.brackets[0])} {listed} {literal(parser.brackets[1] + parser.closer)}"
    more = f" ({literal(parser.gap + parser.opener)} section)*" if parallel and not parser.shares_section else ""
    calls = f"calls: {literal(parser.opener)} section{more}"
    return "\n".join([calls, f"section: {section}", f"call: {_each_call([parser.call], tools)}", *rules])


def _each_call(forms: list[str], tools: Tools) -> str:
    options = [
        spelled(form, {"NAME": name}, ARGUMENTS=f"arguments_{index}", INDEX="/[0-9]{1,4}/")
        for form in forms
        for index, name in enumerate(tools)
    ]
    return " | ".join(options)


def _as_schema(name: str, parameters: Schema) -> Schema:
    """Of a whole call in Llama's format."""
    arguments = standing_alone(_object(parameters), parameters)
    definitions = arguments.pop("$defs", {})
    properties = {"name": {"const": name}, "parameters": arguments}
    return _object(
        {"properties": properties, "required": [*properties], "additionalProperties": False, "$defs": definitions}
    )


def _object(schema: Schema) -> Schema:
    return {**(schema or {"additionalProperties": False}), "type": "object"}


def _arguments(parser: ToolParser, rule: str, schema: Schema) -> list[str]:
    whole = _object(schema)
    if parser.argument:
        return arguments_rules(parser, rule, whole)
    return [f"{rule}: {json_rule(whole, 'tools', lenient=True)}"]
