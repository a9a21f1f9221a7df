"""Lark rules for arguments in the formats that write them one by one, and not as a JSON object."""

import json
from collections.abc import Mapping
from typing import Any

from ....workers.core.errors import InvalidRequest
from ..grammars import json_rule
from ..schemas import standing_alone
from .calls import Schema, ToolParser, split_form
from .typed import is_free_text, listed_strings, object_schema


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def spelled(form: str, texts: Mapping[str, str], **rules: str) -> str:
    """A parser's form, with each of its parts as a fixed text or as a rule."""
    words = []
    text = ""
    for index, piece in enumerate(split_form(form)):
        if index % 2 and piece in rules:
            words += [literal(text), rules[piece]]
            text = ""
        else:
            text += texts[piece] if index % 2 else piece
    return " ".join([*words, literal(text)])


def arguments_rules(parser: ToolParser, rule: str, root: Schema) -> list[str]:
    """The properties come in order. A string that may be anything is written the format's way, and all else as JSON."""
    schema = object_schema(root)
    properties = schema.get("properties") or {}
    required = schema.get("required") or []
    if schema.keys() & {"anyOf", "oneOf", "allOf"} or not (isinstance(properties, dict) and isinstance(required, list)):
        raise InvalidRequest(
            "tools", "in this model's format, the parameters of a tool must be one object's properties"
        )
    if not properties:
        return [f"{rule}:"] if schema.get("additionalProperties") is False else _free_rules(parser, rule)
    keys = sorted(properties) if parser.sorts_arguments else list(properties)
    rules = [f"{rule}: {rule}_from_0", f"{rule}_from_{len(keys)}:", f"{rule}_after_{len(keys)}:"]
    for index, key in enumerate(keys):
        own = f"{rule}_{index}"
        value, value_rules = _value(parser, own, properties[key], root)
        rules += [f"{own}: {spelled(parser.argument.partition('VALUE')[0], {'KEY': key})} {value}", *value_rules]
        for state, comma in ("from", ""), ("after", parser.comma):  # whether an argument has been written yet
            skipping = "" if key in required else f" | {rule}_{state}_{index + 1}"
            rules.append(f"{rule}_{state}_{index}: {literal(comma)} {own} {rule}_after_{index + 1}{skipping}")
    return rules


def _value(parser: ToolParser, rule: str, schema: Any, root: Schema) -> tuple[str, list[str]]:
    """With the rest of its argument, and the rules that it needs."""
    ending = parser.argument.partition("VALUE")[2]
    quote = parser.quote
    if quote is not None and (strings := listed_strings(schema, root)):
        return f"({' | '.join(literal(quote + text + quote + ending) for text in strings)})", []
    if quote is not None and is_free_text(schema):
        text = f"{literal(quote)} {rule}_text"
        may_be_null = quote and schema.get("type") not in ("string", ["string"])
        return f'({text} | "null")' if may_be_null else text, [_text_rule(parser, f"{rule}_text")]
    as_json = json_rule(standing_alone(schema, root), "tools", lenient=True)
    return f"{rule}_json {literal(ending)}", [f"{rule}_json: {as_json}"]


def _free_rules(parser: ToolParser, rule: str) -> list[str]:
    """Of a tool that takes any arguments."""
    head = spelled(parser.argument.partition("VALUE")[0], {}, KEY="/[A-Za-z0-9_.-]{1,128}/")
    rules = [f"{rule}: ({rule}_any ({literal(parser.comma)} {rule}_any)*)?"]
    if parser.quote == "":
        return [*rules, f"{rule}_any: {head} {rule}_text", _text_rule(parser, f"{rule}_text")]
    rules.append(f"{rule}_json: {json_rule({}, 'tools')}")
    if parser.quote is None:
        return [*rules, f"{rule}_any: {head} {rule}_json"]
    value = f"({literal(parser.quote)} {rule}_text | {rule}_json)"
    return [*rules, f"{rule}_any: {head} {value}", _text_rule(parser, f"{rule}_text")]


def _text_rule(parser: ToolParser, rule: str) -> str:
    return f"{rule}[lazy]: /(?s:.*)/ {literal((parser.quote or '') + parser.argument.partition('VALUE')[2])}"
