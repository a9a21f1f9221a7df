"""Rewrites the JSON schemas that pydantic and its like make into ones that llguidance can enforce."""

from collections.abc import Callable, Mapping
from typing import Any

_ONE = ("items", "additionalProperties", "propertyNames", "not", "contains", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_ROOT = "#/$defs/root"

_Node = dict[str, Any]


def enforceable(schema: Mapping[str, Any]) -> _Node:
    """What it then takes is valid under the original, but for formats that only annotate."""
    return _rewritten(schema, lambda node: _with_tags_required(_with_listed_keys(_with_known_format(node), schema)))


def standing_alone(schema: Any, root: Mapping[str, Any]) -> _Node:
    """A part of `root`, with all that it refers to."""
    refers = False

    def repointed(node: _Node) -> _Node:
        nonlocal refers
        if not (isinstance(node.get("$ref"), str) and node["$ref"].startswith("#")):
            return node
        refers = True
        return node | {"$ref": _ROOT + node["$ref"][1:]}

    own = _rewritten(schema, repointed) if isinstance(schema, Mapping) else {}
    return own | {"$defs": {"root": _rewritten(root, repointed)}} if refers else own


def _rewritten(schema: Any, change: Callable[[_Node], _Node]) -> Any:
    if not isinstance(schema, Mapping):
        return schema
    node = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            node[key] = _rewritten(value, change)
        elif key in _LISTS and isinstance(value, list):
            node[key] = [_rewritten(option, change) for option in value]
        elif key in _MAPS and isinstance(value, Mapping):
            node[key] = {name: _rewritten(part, change) for name, part in value.items()}
    return change(node)


def _with_known_format(node: _Node) -> _Node:
    name = node.get("format")
    if not isinstance(name, str) or name in _KNOWN_FORMATS:
        return node
    rest = {key: value for key, value in node.items() if key != "format"}
    return rest | {"format": "uuid"} if name.startswith("uuid") else rest


def _with_listed_keys(node: _Node, root: Mapping[str, Any]) -> _Node:
    """A dict whose keys are from an enum has those as its properties."""
    names = node.get("propertyNames")
    if isinstance(names, dict) and isinstance(names.get("$ref"), str):
        names = (root.get("$defs") or {}).get(names["$ref"].removeprefix("#/$defs/"))
    keys = names.get("enum", [names["const"]] if "const" in names else None) if isinstance(names, dict) else None
    if not isinstance(keys, list) or "properties" in node:
        return node
    rest = {key: value for key, value in node.items() if key != "propertyNames"}
    properties = dict.fromkeys(keys, node.get("additionalProperties", {}))
    return rest | {"properties": properties, "additionalProperties": False}


def _with_tags_required(node: _Node) -> _Node:
    """Where a union's tags have defaults, its options overlap until each must state its own."""
    tag = node.get("discriminator")
    if not (isinstance(tag, dict) and "propertyName" in tag and isinstance(node.get("oneOf"), list)):
        return node
    rest = {key: value for key, value in node.items() if key not in ("oneOf", "discriminator")}
    return rest | {"anyOf": [{"allOf": [option, {"required": [tag["propertyName"]]}]} for option in node["oneOf"]]}
