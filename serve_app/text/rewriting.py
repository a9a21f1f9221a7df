"""Rewrites a conversation for a template that lacks something.

None of this changes how the earlier turns are written when more are added, so the cached prefix holds.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from .tools.calls import ToolParser

Turn = dict[str, Any]

_MISTRAL_ID_LENGTH = 9
_INSTRUCTING = ("system", "developer")
_TOOLS_PROMPT = """You can call these tools:
{tools}

To call one, write exactly this, with the tool's name and its arguments:
{example}
You will then be given its result. When you need no tool, answer as usual."""
# Told only in words, or shown one example, SmolLM2-360M calls no tool.
_EXAMPLES = (
    ("Who wrote Emma? This is only an example, with a tool find_book.", "find_book", {"title": "Emma"}),
    ("When does the shop open? Another example, with a tool opening_hours.", "opening_hours", {"place": "shop"}),
)
_EXAMPLE_ENDINGS = (("Jane Austen", "Jane Austen wrote Emma."), ("9:30", "The shop opens at 9:30."))


def with_instructions_first(turns: list[Turn]) -> list[Turn]:
    """One system message leads. A later one joins the user's or tool's turn before it, or else is the user's."""
    leading = list(takewhile(lambda turn: turn["role"] in _INSTRUCTING, turns))
    rewritten = leading[:1]
    for turn in turns[len(rewritten) :]:
        if turn["role"] not in _INSTRUCTING:
            rewritten.append(turn)
        elif rewritten[-1]["role"] == "assistant":
            rewritten.append(turn | {"role": "user"})
        else:
            rewritten[-1] = _extended(rewritten[-1], turn["content"])
    return rewritten


def with_tools_in_text(turns: list[Turn], tools: Sequence[Mapping[str, Any]], parser: ToolParser) -> list[Turn]:
    """At the end of the system message, which some examples follow."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    prompt = _TOOLS_PROMPT.format(tools=listed, example=parser.write([("tool_name", {"argument_name": "value"})]))
    first, *rest = turns

    def turn(role: str, text: str) -> Turn:
        return {"role": role, "content": _like(first["content"], text)}

    examples = []
    for (question, name, arguments), (result, answer) in zip(_EXAMPLES, _EXAMPLE_ENDINGS, strict=True):
        examples += [turn("user", question), turn("assistant", parser.write([(name, arguments)]))]
        examples += [*with_results_from_user([turn("tool", result)]), turn("assistant", answer)]
    if first["role"] in _INSTRUCTING:
        return [_extended(first, prompt), *examples, *rest]
    return [turn("system", prompt), *examples, *turns]


def with_system_in_user(turns: list[Turn]) -> list[Turn]:
    system, first, *rest = turns
    return [_extended(first | {"content": system["content"]}, first["content"]), *rest]


def with_calls_in_text(turn: Turn, parser: ToolParser) -> Turn:
    functions = [call.get("function", call) for call in turn.get("tool_calls", ())]
    if not functions:
        return turn
    written = parser.write([(str(function.get("name")), function.get("arguments", {})) for function in functions])
    return _extended({key: value for key, value in turn.items() if key != "tool_calls"}, written, "\n")


def with_results_from_user(turns: list[Turn]) -> list[Turn]:
    """They join the turns around them, since many templates insist that the user and the assistant take turns."""
    rewritten: list[Turn] = []
    follows_result = False
    for turn in turns:
        is_result = turn["role"] in ("tool", "function")
        if is_result:
            opening = {"role": "user", "content": _like(turn["content"], "<tool_response>")}
            turn = _extended(_extended(opening, turn["content"], "\n"), "</tool_response>", "\n")
        if follows_result and turn["role"] == "user":
            rewritten[-1] = _extended(rewritten[-1], turn["content"], "\n")
        else:
            rewritten.append(turn)
        follows_result = is_result
    return rewritten


def with_one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """Each call is followed by its result."""
    rewritten: list[Turn] = []
    waiting: list[Turn] = []
    for turn in turns:
        if waiting and turn["role"] == "tool" and rewritten[-1]["role"] == "tool":
            rewritten.append(waiting.pop(0))
        elif turn["role"] != "tool":
            rewritten += waiting
            first, *others = turn.get("tool_calls") or [None]
            waiting = [{"role": turn["role"], "content": "", "tool_calls": [call]} for call in others]
            turn = turn | {"tool_calls": [first]} if others else turn
        rewritten.append(turn)
    return rewritten + waiting


def with_short_ids(turn: Turn) -> Turn:
    """Mistral's templates refuse the id of a call unless it has nine characters."""

    def shortened(holder: dict[str, Any], key: str) -> dict[str, Any]:
        if key not in holder or len(str(holder[key])) == _MISTRAL_ID_LENGTH:
            return holder
        return holder | {key: hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:_MISTRAL_ID_LENGTH]}

    calls = {"tool_calls": [shortened(call, "id") for call in turn["tool_calls"]]} if "tool_calls" in turn else {}
    return shortened(turn, "tool_call_id") | calls


def with_numbered_ids(turns: list[Turn]) -> list[Turn]:
    """Kimi's template writes a call's id in place of its name."""
    ids: dict[str, str] = {}
    count = 0
    rewritten = []
    for turn in turns:
        calls = []
        for call in turn.get("tool_calls", ()):
            own_id = ids[str(call.get("id"))] = f"functions.{call.get('function', call).get('name')}:{count}"
            calls.append(call | {"id": own_id})
            count += 1
        if "tool_call_id" in turn:
            turn = turn | {"tool_call_id": ids.get(str(turn["tool_call_id"]), turn["tool_call_id"])}
        rewritten.append(turn | {"tool_calls": calls} if calls else turn)
    return rewritten


def _extended(turn: Turn, more: str | list[Any], gap: str = "\n\n") -> Turn:
    content = turn["content"]
    if isinstance(content, str) and isinstance(more, str):
        return turn | {"content": gap.join(filter(None, (content, more)))}
    return turn | {"content": _like([], content) + _like([], gap) + _like([], more)}


def _like(content: str | list[Any], text: Any) -> Any:
    """The text as parts, if that content has parts."""
    return [{"type": "text", "text": text}] if isinstance(content, list) and isinstance(text, str) else text
