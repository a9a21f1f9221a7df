"""Checks a chat's messages, and puts them as templates expect them. The server and `LLM` both come through here."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, Literal, get_args

from ...workers.core.errors import InvalidRequest

Role = Literal["system", "developer", "user", "assistant", "tool", "function"]

_ROLES_WITH_CONTENT = ("system", "developer", "user")
_INSTEAD_OF_CONTENT = ("tool_calls", "reasoning", "reasoning_content")
_LABELS = ("role", "name", "tool_call_id", "refusal")


def check_message(message: Any) -> None:
    if not isinstance(message, Mapping) or "role" not in message:
        raise InvalidRequest("messages", "must be a list of objects with a role and a content")
    if (role := message["role"]) not in get_args(Role):
        raise InvalidRequest("messages", f"the role {role!r:.40} is not one of {', '.join(get_args(Role))}")
    if message.get("content") is None and not _may_lack_content(message):
        raise InvalidRequest("messages", f"a message with the role {role} needs its text in content")


def for_template(message: Any, knows_developer: bool, needs_parts: bool) -> dict[str, Any]:
    check_message(message)
    turn = dict(message)
    if turn["role"] == "developer" and not knows_developer:  # OpenAI's newer name for that role
        turn["role"] = "system"
    parts = _parts(turn.get("content"))
    has_images = any(part["type"] == "image" for part in parts)
    turn["content"] = parts if needs_parts or has_images else "\n".join(part["text"] for part in parts)
    if reasoning := turn.get("reasoning") or turn.get("reasoning_content"):  # templates know it by either name
        turn |= {"reasoning": reasoning, "reasoning_content": reasoning}
    if calls := turn.pop("tool_calls", None):  # some templates test only whether the key is there
        turn["tool_calls"] = _calls(calls)
        if reasoning and not turn["content"]:  # gpt-oss's name for it, which its template refuses beside a content
            turn["thinking"] = reasoning
    return turn


def last_text(message: Mapping[str, Any]) -> str:
    """What a reply goes on from, if it continues this message."""
    content = message.get("content")
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)


def _may_lack_content(message: Mapping[str, Any]) -> bool:
    """Not if its text may be under another key, where no template would look."""
    if message["role"] in _ROLES_WITH_CONTENT or message.get("text"):
        return False
    if any(message.get(key) for key in _INSTEAD_OF_CONTENT):
        return True
    return not any(value for key, value in message.items() if key not in _LABELS)


def _parts(content: Any) -> list[dict[str, str]]:
    if content is None or isinstance(content, str):
        return [{"type": "text", "text": content or ""}]
    try:
        return [_part(part) for part in content]
    except (TypeError, KeyError, AttributeError):
        raise InvalidRequest("messages", "a content must be a text or a list of text and image_url parts") from None


def _part(part: Mapping[str, Any]) -> dict[str, str]:
    if part.get("type") == "image_url":
        return {"type": "image"}
    return {"type": "text", "text": "" + part["refusal" if part.get("type") == "refusal" else "text"]}


def _calls(calls: Any) -> list[dict[str, Any]]:
    try:
        return [{**call, "function": _function(call["function"])} if "function" in call else {**call} for call in calls]
    except (TypeError, AttributeError):
        raise InvalidRequest("messages", "tool_calls must be a list of objects, each with a function") from None


def _function(function: Mapping[str, Any]) -> dict[str, Any]:
    """Templates want the arguments as an object. Clients write none at all as "", or as null."""
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments.strip() or "null")
    return {**function, "arguments": {} if arguments is None else arguments}
