"""Gives a type to the arguments of formats that write strings without quotes."""

from typing import Any

from .calls import CUT, DECODER, Call, Schema, Tools, make_call

ENFORCED = "x-outrider-enforced"
"""A key of a tool's schema: a grammar wrote its arguments."""

_ANNOTATIONS = ("description", "title", "default", "examples", "deprecated")
_TEXT_TYPES = (["string"], ["string", "null"], ["null", "string"])
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as Qwen3-Coder's template writes them
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
_MAX_SCHEMAS = 256  # visited for one argument, since references may loop


def typed_call(name: str, arguments: list[tuple[str, str]], tools: Tools) -> Call:
    root = tools.get(name, {})
    properties = object_schema(root).get("properties")
    schemas = properties if isinstance(properties, dict) else {}
    return make_call(name, {key: _value(text, schemas.get(key), root) for key, text in arguments}, tools)


def object_schema(root: Schema) -> Schema:
    """pydantic writes a recursive model as a reference."""
    return _at(root, root["$ref"]) if isinstance(root.get("$ref"), str) else root


def is_free_text(schema: Any) -> bool:
    """Whether it takes any string, and nothing else but perhaps a null."""
    if not isinstance(schema, dict):
        return False
    if "anyOf" in schema and schema.keys() <= {"anyOf", *_ANNOTATIONS}:
        others = [option for option in _listed(schema["anyOf"]) if option != {"type": "null"}]
        return len(others) == 1 and is_free_text(others[0])
    return schema.keys() <= {"type", *_ANNOTATIONS} and _listed(schema.get("type")) in _TEXT_TYPES


def listed_strings(schema: Any, root: Schema) -> list[str]:
    """All that it takes, if those are a few strings."""
    if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
        schema = _at(root, schema["$ref"])
    values = _listed(schema.get("enum", schema.get("const"))) if isinstance(schema, dict) else []
    return values if all(isinstance(value, str) for value in values) else []


def _value(text: str, schema: Any, root: Schema) -> Any:
    """What fits no type stays a string, for the client to refuse."""
    types = _types(schema, root)
    if ENFORCED in root and schema is not None and not (is_free_text(schema) or listed_strings(schema, root)):
        return DECODER.decode(text)  # as the grammar has it
    if text.endswith(CUT) and not (types and types <= {"string", "null"}):
        raise ValueError("its type is not known yet")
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
