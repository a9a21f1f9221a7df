"""Tools, their calls, and what a format of calls must provide."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # the parameters of each, by name


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class ToolParser:
    """Calls stand between `opener` and `closer`. With neither, they are the whole reply."""

    parse: Callable[[str, Tools], list[Call]]  # raises ValueError if the text is not, or not yet, a call
    opener: str = ""
    closer: str = ""
    first_characters: str = ""  # with no opener: how a reply of calls begins


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


DECODER = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)  # models leave newlines in strings


def make_call(name: Any, arguments: Any, tools: Tools) -> Call:
    if not (isinstance(name, str) and name in tools and isinstance(arguments, dict)):
        raise ValueError("not a call of one of the tools")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    return Call(name, text.encode(errors="backslashreplace").decode())  # half a surrogate pair stays an escape


def call_from_json(value: Any, tools: Tools) -> Call:
    """Models mix up the two names for the arguments, and sometimes write them as a string."""
    if not isinstance(value, dict) or value.keys() - {"name", "type", "arguments", "parameters"}:
        raise ValueError("not a call")
    arguments = value.get("arguments", value.get("parameters", {}))
    return make_call(value.get("name"), DECODER.decode(arguments) if isinstance(arguments, str) else arguments, tools)
