"""Benchmark prompts, and the workloads that are picked from them."""

from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("prompts.jsonl")
AGENT = "agent"  # a workload that is made, not read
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


def prompt_of(content: str | list[dict[str, Any]], category: str) -> Prompt:
    return Prompt(category, [{"role": "user", "content": content}] if isinstance(content, str) else content)


def select(prompts: list[Prompt], name: str) -> list[Prompt]:
    """A workload's prompts. Its categories take turns, so that a small count still covers them."""
    by_category: dict[str, list[Prompt]] = {}
    for prompt in prompts:
        by_category.setdefault(prompt.category, []).append(prompt)
    categories = by_category if name == "all" else (name, *_CATEGORIES.get(name, ()))
    mixed = list(filter(None, chain(*zip_longest(*(by_category.get(category, ()) for category in categories)))))
    if not mixed:
        raise DatasetError(f"no prompt belongs to the workload {name!r}; the categories are {sorted(by_category)}")
    return mixed


def take(prompts: list[Prompt], count: int) -> list[Prompt]:
    return [replace(prompts[index % len(prompts)], repeat=index // len(prompts)) for index in range(count)]
