"""Benchmark prompts: Spec-Bench's format, or lines with `prompt` or `messages`."""

from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
_CATEGORIES = {
    "chat": ("writing", "roleplay", "coding", "stem", "humanities"),
    "maths": ("math_reasoning",),
    "summary": ("summarization",),
}


class DatasetError(Exception):
    pass


@dataclass(frozen=True)
class Prompt:
    category: str
    messages: list[dict[str, Any]]
    repeat: int = 0  # how many times the run has already sent it


def read_prompt(place: str, record: dict[str, Any]) -> Prompt:
    turns = record.get("turns")
    text = turns[0] if isinstance(turns, list) and turns else record.get("prompt")
    messages = [{"role": "user", "content": text}] if isinstance(text, str) else record.get("messages")
    if not messages or not isinstance(messages, list):
        raise DatasetError(f"{place} needs `turns`, `prompt` or `messages`")
    return Prompt(str(record.get("category", "")), messages)


def select(prompts: list[Prompt], names: str | None) -> dict[str, list[Prompt]]:
    """Each workload's prompts. Its categories take turns, so that a small count still covers them."""
    by_category: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_category.setdefault(prompt.category, []).append(prompt)
    chosen = {}
    for name in map(str.strip, (names or "all").split(",")):
        categories = by_category if name == "all" else (name, *_CATEGORIES.get(name, ()))
        mixed = list(filter(None, chain(*zip_longest(*(by_category.get(category, ()) for category in categories)))))
        if not mixed:
            raise DatasetError(f"no prompt belongs to the workload {name!r}; the categories are {sorted(by_category)}")
        chosen[name] = mixed
    return chosen


def take(prompts: list[Prompt], count: int) -> list[Prompt]:
    return [replace(prompts[index % len(prompts)], repeat=index // len(prompts)) for index in range(count)]
