"""The requests of a soak: valid ones of every kind, and bad ones."""

import base64
import io
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
EMBEDDINGS = "/v1/embeddings"
_WORDS = "red green blue river stone né 日本 seven 42 , . the a of 🙂".split()  # noqa: SIM905
_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "tag": {"type": "string", "maxLength": 6}},
    "required": ["ok", "tag"],
    "additionalProperties": False,
}
_CONTROLS: dict[str, Json] = {
    "greedy": {"temperature": 0},
    "filters": {"top_k": 20, "top_p": 0.9, "min_p": 0.01},
    "penalties": {"repetition_penalty": 0.8, "frequency_penalty": 0.3, "no_repeat_ngram_size": 6},
    "bias": {"logit_bias": {"65": 3, "70": -100}, "min_tokens": 3},
    "stops": {"stop": ["e s", "42"]},
    "samples": {"n": 3},
    "schema": {"structured_outputs": {"json": _SCHEMA}},
    "regex": {"structured_outputs": {"regex": "([a-c]{2} and so on ){3}"}},
    "prediction": {"prediction": {"type": "content", "content": " ".join(_WORDS * 2)}},
    "scores": {"return_loss": True, "return_logits": [1, 2]},
    "late": {"priority": 1},
}
_BEAMS = {"num_beams": 3, "n": 2, "temperature": 0}


@dataclass(frozen=True)
class Case:
    kind: str
    route: str
    body: Json | bytes


BAD_CASES = [
    Case("not JSON", COMPLETIONS, b'{"prompt": '),
    Case("deep nesting", COMPLETIONS, b'{"prompt": ' + b"[" * 100_000),
    Case("a bad token", COMPLETIONS, {"prompt": [-1]}),
    Case("half a character", COMPLETIONS, {"prompt": "\ud800"}),
    Case("too long a reply", COMPLETIONS, {"prompt": "a", "max_tokens": 2**30, "stream": True}),
    Case("too many samples", COMPLETIONS, {"prompt": "a", "n": 10**6}),
    Case("too many stops", COMPLETIONS, {"prompt": "a", "stop": list(map(str, range(100)))}),
    Case("a bad regex", COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "("}}),
    Case("an unknown model", COMPLETIONS, {"prompt": "a", "model": "no such model"}),
    Case("no messages", CHAT, {"messages": []}),
    Case(
        "a broken image",
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "data:;base64,AA"}]}]},
    ),
    Case("nothing to embed", EMBEDDINGS, {"input": []}),
]


def valid_cases(rng: random.Random, count: int, models: Sequence[str], images: bool) -> list[Case]:
    """`models` has the served model and its adapters. Prompts share openings, so that prefixes are reused."""
    openings = [_text(rng, 12) for _ in range(4)]
    return [_case(rng, rng.choice(openings) + _text(rng, 8), rng.choice(models), images) for _ in range(count)]


def image_part(rng: random.Random) -> Json:
    from PIL import Image

    Image.frombytes("RGB", (112, 28), rng.randbytes(3 * 112 * 28)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _text(rng: random.Random, most_words: int) -> str:
    """It repeats itself, which gives lookup something to draft."""
    words = rng.choices(_WORDS, k=rng.randint(1, most_words // 2))
    return " ".join(words * 2) + " "


def _case(rng: random.Random, text: str, model: str, images: bool) -> Case:
    if (draw := rng.random()) < 0.1:
        return Case("embeddings", EMBEDDINGS, {"model": model, "input": [text, text[:3]]})
    controls = rng.sample(list(_CONTROLS), 2) if draw > 0.2 else ["beams"]
    body: Json = {"model": model, "seed": rng.getrandbits(32), "temperature": 0.7, "max_tokens": rng.randint(3, 48)}
    body |= {name: value for control in controls for name, value in _CONTROLS.get(control, _BEAMS).items()}
    body |= {"return_token_ids": True, "stream": rng.random() < 0.6}
    if rng.random() < 0.5:
        return Case(" + ".join(["completion", *controls]), COMPLETIONS, body | {"prompt": text, "logprobs": 1})
    pictures = [image_part(rng)] if images and rng.random() < 0.5 else []
    messages = [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}]
    return Case(" + ".join(["image" if pictures else "chat", *controls]), CHAT, body | {"messages": messages})
