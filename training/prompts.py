"""The user's prompts, from OpenAI messages, ShareGPT conversations or plain texts."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..workers.core.errors import StartupError

MAX_CHARACTERS = 64 << 20  # kept in memory; of a larger file, a random sample is
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}


@dataclass(frozen=True)
class TrainingPrompt:
    place: str
    content: str | list[dict[str, Any]]  # a text, or a conversation that ends with the user's turn


@dataclass(frozen=True)
class Prompts:
    items: list[TrainingPrompt]  # distinct and shuffled
    digest: str


def read_prompts(records: Iterable[tuple[str, dict[str, Any]]], name: str) -> Prompts:
    """Sorting by hash shuffles them, and keeping the low hashes samples them, whatever the order of the lines."""
    kept: dict[int, tuple[TrainingPrompt, int]] = {}
    ceiling = 1 << 256
    characters = 0
    for place, record in records:
        content = _content(place, record)
        text = json.dumps(content, sort_keys=True)
        key = int.from_bytes(hashlib.sha256(text.encode()).digest())
        if key < ceiling and key not in kept:
            size = len(text) + len(place)
            kept[key] = (TrainingPrompt(place, content), size)
            characters = characters + size
        while characters > MAX_CHARACTERS:
            ceiling = ceiling * 3 // 4
            kept = {key: entry for key, entry in kept.items() if key < ceiling}
            characters = sum(size for _, size in kept.values())
    if len(kept) < 2:
        raise StartupError(f"{name} needs at least two different prompts, since some are held out")
    keys = sorted(kept)
    return Prompts([kept[key][0] for key in keys], hashlib.sha256(repr(keys).encode()).hexdigest())


def _content(place: str, record: dict[str, Any]) -> str | list[dict[str, Any]]:
    given = [key for key in ("messages", "conversations", "prompt") if record.get(key) is not None]
    if len(given) != 1:
        raise StartupError(f"{place} needs one of `messages`, `conversations` and `prompt`")
    key = given[0]
    value = record[given[0]]
    if key == "prompt":
        if not isinstance(value, str) or not value.strip():
            raise StartupError(f"{place}: `prompt` must be a text that is not empty")
        return value
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise StartupError(f"{place}: `{key}` must be a list of objects")
    turns = [_turn(f"{place}, turn {number}", turn) for number, turn in enumerate(value, 1)]
    while turns and turns[-1]["role"] != "user":  # the target writes its own reply
        turns.pop()
    if not turns:
        raise StartupError(f"{place} has no turn by the user")
    return turns


def _turn(place: str, turn: dict[str, Any]) -> dict[str, Any]:
    if "from" in turn:
        turn = {"role": turn["from"], "content": turn.get("value")}
    role = turn.get("role")
    content = turn.get("content")
    is_parts = isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    )
    if not isinstance(role, str) or not (isinstance(content, str) or is_parts or turn.get("tool_calls")):
        raise StartupError(f"{place} needs texts for `role` and `content`, or for `from` and `value`")
    return turn | {"role": _ROLES.get(role, role)}
