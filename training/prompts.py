"""The user's prompts: distinct, shuffled, and no more than memory holds."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..serve_app.images.sources import image_urls
from ..serve_app.jobs.prompt_formats import FilePrompt
from ..workers.core.errors import StartupError

MAX_CHARACTERS = 64 << 20  # kept in memory; of a larger file, a random sample is


@dataclass(frozen=True)
class TrainingPrompt:
    place: str
    content: str | list[dict[str, Any]]  # a text, or a conversation that ends with the user's turn


@dataclass(frozen=True)
class Prompts:
    items: list[TrainingPrompt]  # distinct and shuffled
    digest: str


def read_prompts(prompts: Iterable[FilePrompt], name: str) -> Prompts:
    """Sorting by hash shuffles them, and keeping the low hashes samples them, whatever the order of the lines."""
    kept: dict[int, tuple[TrainingPrompt, int]] = {}
    ceiling = 1 << 256
    characters = 0
    for place, content, _ in prompts:
        if not isinstance(content, str) and image_urls(content):
            raise StartupError(f"{place} has an image, and a drafter is trained on text alone")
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
