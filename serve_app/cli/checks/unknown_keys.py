"""Finds the keys that a JSON schema does not know, and the known one that is nearest to each."""

import difflib
from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]
_NEAR_MISS = 0.82


def unknown_keys(value: Any, schema: Schema, place: str = "", root: Schema | None = None) -> Iterator[str]:
    """Where the schema says that other keys are allowed, only one that is very like a known key counts."""
    root = root or schema
    schema = _resolve(schema, root)
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from unknown_keys(item, schema.get("items", {}), f"{place}[{index}]", root)
    elif isinstance(value, dict):
        known = schema.get("properties", {})
        is_open = schema.get("additionalProperties") is True
        any_other = schema.get("patternProperties", {}).get(".*")
        for key, item in value.items():
            inner = f"{place}.{key}".removeprefix(".")
            if key in known or any_other:
                yield from unknown_keys(item, known.get(key, any_other), inner, root)
            elif nearest := difflib.get_close_matches(str(key), known, 1, _NEAR_MISS if is_open else 0.6):
                yield f"{inner} is unknown (did you mean {nearest[0]}?)"
            elif known and not is_open:
                yield f"{inner} is unknown"


def open_schema(*keys: str, **nested: Schema) -> Schema:
    """Of an object, or a list of them, that may have more keys than these."""
    schema = {"properties": {key: {} for key in keys} | nested, "additionalProperties": True}
    return schema | {"items": schema}


def _resolve(schema: Schema, root: Schema) -> Schema:
    """Follows a reference, and picks from alternatives the one that has parts."""
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/")
        return root[section][name]
    alternatives = (_resolve(alternative, root) for alternative in schema.get("anyOf", ()))
    return next((alternative for alternative in alternatives if alternative.keys() & {"properties", "items"}), schema)
