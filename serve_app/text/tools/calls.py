"""Tools, their calls, and what a format of calls must provide."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]
Tools = Mapping[str, Schema]  # the parameters of each, by name

CUT = "\U0010fffd"
"""Put where an unfinished call stops, so that the place can be found in its arguments."""

JSON_CALL = '{"name": "NAME", "arguments": ARGUMENTS}'


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class ToolParser:
    """A format of calls. They stand in sections between `opener` and `closer`.

    With no closer a section runs to the end, and with neither it is the whole reply. `parse` takes what models really
    write. The other fields say what a template writes, for grammars and examples. Words in capitals stand for parts.
    """

    parse: Callable[[str, Tools], list[Call]]  # of a section. Raises ValueError if it is not, or not yet, calls.
    opener: str = ""
    closer: str = ""
    call: str  # with NAME, ARGUMENTS, and perhaps the call's INDEX
    gap: str = ""  # between two calls
    shares_section: bool = False  # else each call has its own
    brackets: tuple[str, str] = ("", "")  # around a section's calls
    argument: str = ""  # with KEY and VALUE. If empty, ARGUMENTS is a JSON object.
    comma: str = ""  # between two arguments
    quote: str | None = None  # around an argument that is a string, which then has no escapes. None is JSON's way.
    sorts_arguments: bool = False
    bare_opener: str = ""  # with which a call begins if the model forgets `opener`
    bare_closer: str = ""

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """From each one's name and arguments."""
        written = [
            fill(self.call, NAME=name, INDEX=str(index), ARGUMENTS=self._write_arguments(arguments))
            for index, (name, arguments) in enumerate(calls)
        ]
        start, end = self.opener + self.brackets[0], self.brackets[1] + self.closer
        return start + (self.gap if self.shares_section else end + self.gap + start).join(written) + end

    def _write_arguments(self, arguments: Any) -> str:
        if not (self.argument and isinstance(arguments, Mapping)):
            return json.dumps(arguments, ensure_ascii=False)
        return self.comma.join(
            fill(self.argument, KEY=key, VALUE=self._write_value(value)) for key, value in arguments.items()
        )

    def _write_value(self, value: Any) -> str:
        if isinstance(value, str) and self.quote is not None:
            return self.quote + value + self.quote
        return json.dumps(value, ensure_ascii=False)


def split_form(form: str) -> list[str]:
    """One of a parser's forms: its fixed text, and at the odd places the names of its parts."""
    return re.split("(NAME|ARGUMENTS|INDEX|KEY|VALUE)", form)


def fill(form: str, **parts: str) -> str:
    return "".join(parts[piece] if index % 2 else piece for index, piece in enumerate(split_form(form)))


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


def calls_from_json(text: str, tools: Tools) -> list[Call]:
    """One call, or a list of them."""
    value = DECODER.decode(text)
    return [call_from_json(one, tools) for one in (value if isinstance(value, list) else [value])]
