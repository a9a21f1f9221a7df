"""Gives a type to the arguments of formats that write strings without quotes."""

from typing import Any

from .calls import DECODER, Call, Schema, Tools, make_call

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3-Coder's template writes them
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_SCHEMAS = 256  # visited for one argument, since references may loop


def typed_call(name: str, arguments: list[tuple[str, str]], tools: Tools) -> Call:
    root = tools.get(name, {})
    properties = _at(root, "#/properties")
    return make_call(name, {key: _value(text, _types(properties.get(key), root)) for key, text in arguments}, tools)


def _value(text: str, types: set[str]) -> Any:
    """What fits no type stays a string, for the client to refuse."""
    try:
        value = DECODER.decode(_PYTHON_WORDS.get(text.strip(), text) if types else text)
    except ValueError:
        return text
    kind = _TYPE_NAMES.get(type(value), "null")
    if kind == "number" and "integer" in types and kind not in types and value.is_integer():
        return int(value)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    return value if fits and kind != "string" else text


def _types(schema: Any, root: Schema) -> set[str]:
    """Empty if the schema does not say."""
    types = set[str]()
    schemas = [schema]
    for visited, node in enumerate(schemas):
        if visited == _MAX_SCHEMAS:
            break
        if isinstance(node, dict):
            types.update(name for name in _listed(node.get("type")) if isinstance(name, str))
            values = _listed(node.get("enum")) + ([node["const"]] if "const" in node else [])
            types.update(_TYPE_NAMES.get(type(value), "null") for value in values)
            schemas += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(node.get(key))]
            if isinstance(reference := node.get("$ref"), str):
                schemas.append(_at(root, reference))
    return types


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _at(root: Any, pointer: str) -> Schema:
    for step in pointer.split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root if isinstance(root, dict) else {}
