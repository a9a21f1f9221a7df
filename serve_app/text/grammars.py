"""Turns `structured_outputs` into a grammar that is known to compile."""

import hashlib
import importlib.util
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...workers.core.errors import InvalidRequest, refusing_surrogates
from ...workers.structured_output.sandbox import GrammarSandbox
from .schemas import enforceable

MAX_GRAMMAR_LENGTH = 1 << 18  # characters of a schema, a grammar, or all the choices
MAX_REGEX_LENGTH = 1 << 14
MAX_CHOICES = 4096
MAX_GBNF_LENGTH = 1 << 16  # it is converted in Python, which holds the GIL
JSON_WHITESPACE = r" |\n[ \t]{0,40}"  # bounded, or a model that is unsure may write blanks for ever
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_REMEMBERED = 1024


@dataclass(frozen=True)
class Grammar:
    field: str  # of the request, to blame for it
    lark: str
    rule: str = ""  # if it is a JSON schema, the body of its one rule, which can be part of a larger grammar


class GrammarChecker:
    def __init__(self, folder: Path, token_bytes: list[bytes], eos_token_ids: frozenset[int]) -> None:
        self._sandbox = GrammarSandbox(folder, token_bytes, eos_token_ids)
        self._has_eos = bool(eos_token_ids)
        self._passed: set[bytes] = set()

    def checked(self, grammar: Grammar | None, scope: object = None) -> str | None:
        """May block for seconds. A verdict is remembered within `scope`, so that timing tells others nothing."""
        if grammar is None:
            return None
        if not self._has_eos:
            raise InvalidRequest(grammar.field, "needs a model with an EOS token, to end the reply with")
        _require_llguidance(grammar.field)
        with refusing_surrogates(grammar.field):
            key = hashlib.sha256(ascii(scope).encode() + grammar.lark.encode()).digest()
        if key not in self._passed:
            if problem := self._sandbox.problem(grammar.lark):
                raise InvalidRequest(grammar.field, problem)
            if len(self._passed) >= _REMEMBERED:
                self._passed.clear()
            self._passed.add(key)
        return grammar.lark


def grammar_for(structured: Mapping[str, Any] | None, field: str = "structured_outputs") -> Grammar | None:
    if not structured:
        return None
    given = {name: value for name, value in structured.items() if value is not None and value is not False}
    whitespace = given.pop("whitespace_pattern", JSON_WHITESPACE)
    if not isinstance(whitespace, str) or len(whitespace) > MAX_REGEX_LENGTH:
        raise InvalidRequest(field, f"whitespace_pattern must be a regex of up to {MAX_REGEX_LENGTH} characters")
    if given.pop("disable_any_whitespace", False):
        whitespace = None
    if unknown := [str(name)[:50] for name in given if name not in _KINDS]:
        raise InvalidRequest(field, f"{unknown[0]} is not supported")
    if len(given) != 1:
        raise InvalidRequest(field, f"must have exactly one of {', '.join(_KINDS)}")
    match given:
        case {"json": schema}:
            return _from_rule(json_rule(schema, field, whitespace), field)
        case {"json_object": True}:
            return _from_rule(json_rule({"type": "object"}, field, whitespace), field)
        case {"regex": str(regex)} if len(regex) <= MAX_REGEX_LENGTH:
            return Grammar(field, _from_regex(regex, field))
        case {"choice": [*choices]} if 0 < len(choices) <= MAX_CHOICES and all(isinstance(c, str) for c in choices):
            options = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in choices)
            return Grammar(field, _within_limit(f"start: CHOICE\nCHOICE: {options}", field))
        case {"grammar": str(text)}:
            return Grammar(field, _from_lark_or_gbnf(_within_limit(text, field), field))
    [kind] = given
    wanted = {
        "json_object": "true",
        "regex": f"a string of up to {MAX_REGEX_LENGTH} characters",
        "choice": f"a list of 1 to {MAX_CHOICES} strings",
        "grammar": "a string",
    }
    raise InvalidRequest(field, f"{kind} must be {wanted[kind]}")


def json_rule(schema: Any, field: str, whitespace: str | None = JSON_WHITESPACE, lenient: bool = False) -> str:
    """The body of a Lark rule, on one line. References resolve within this one schema.

    With `lenient`, a keyword that cannot be enforced is passed over.
    """
    try:
        schema = json.loads(_within_limit(schema, field)) if isinstance(schema, str) else schema
        if not isinstance(schema, Mapping):
            raise InvalidRequest(field, "a JSON schema must be an object")
        # Without it, llguidance lets \u escape only control characters.
        options: dict[str, Any] = {"json_allow_general_unicode_escapes": True}
        options |= {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
        options |= {"lenient": True} if lenient else {}
        text = json.dumps(
            {**enforceable(schema), "x-guidance": options}, ensure_ascii=False, allow_nan=False, separators=(",", ":")
        )
    except InvalidRequest:
        raise
    except (TypeError, ValueError, AttributeError, RecursionError) as error:
        raise InvalidRequest(field, f"the schema is not valid JSON: {error}") from None
    return f"%json {_within_limit(text, field)}"


def _within_limit(text: str, field: str) -> str:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise InvalidRequest(field, f"is too large: it has {len(text)} characters, and may have {MAX_GRAMMAR_LENGTH}")
    return text


def _require_llguidance(field: str) -> None:
    if importlib.util.find_spec("llguidance") is None:
        raise InvalidRequest(field, "needs the llguidance package, which is not installed")


def _from_rule(rule: str, field: str) -> Grammar:
    return Grammar(field, f"start: {rule}", rule)


def _from_regex(regex: str, field: str) -> str:
    _require_llguidance(field)
    from llguidance import regex_to_lark

    with refusing_surrogates(field):
        # Left alone, \d takes any script's digits, and a model that wanted to say something else picks those.
        return f"start: /{regex_to_lark(regex, use_ascii='d')}/" if regex else 'start: ""'


def _from_lark_or_gbnf(text: str, field: str) -> str:
    _require_llguidance(field)
    from llguidance.gbnf_to_lark import gbnf_to_lark

    rules = (line.lstrip() for line in text.splitlines())
    if not any(rule.startswith("root") and rule[4:].lstrip().startswith("::=") for rule in rules):
        return text
    if len(text) > MAX_GBNF_LENGTH:
        raise InvalidRequest(field, f"is too large: a GBNF grammar may have {MAX_GBNF_LENGTH} characters")
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # its parser raises all kinds
        raise InvalidRequest(field, f"is not valid GBNF: {str(error)[:300]}") from None
