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
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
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
_SHARED_CONTROLS: dict[str, Json] = {"greedy": _CONTROLS["greedy"], "filters": {"top_k": 20, "top_p": 0.9}, "plain": {}}
_AGENT_CONTROLS: dict[str, dict[str, Json]] = {
    RESPONSES: {
        **_SHARED_CONTROLS,
        "penalties": {"frequency_penalty": 0.3, "presence_penalty": -1},
        "schema": {"text": {"format": {"type": "json_schema", "name": "answer", "schema": _SCHEMA}}},
    },
    MESSAGES: {
        **_SHARED_CONTROLS,
        "stops": {"stop_sequences": ["e s", "42"]},
        "schema": {"output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
    },
}
_CALLS: dict[str, Json] = {
    CHAT: {"tools": [{"function": {"name": "f", "parameters": _SCHEMA}}], "tool_choice": "required"},
    RESPONSES: {"tools": [{"type": "function", "name": "f", "parameters": _SCHEMA}], "tool_choice": "required"},
    MESSAGES: {"tools": [{"name": "f", "input_schema": _SCHEMA}], "tool_choice": {"type": "any"}},
}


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
    Case("an unknown response", RESPONSES, {"input": "a", "previous_response_id": "resp_0", "stream": True}),
    Case("an unknown item", RESPONSES, {"input": [{"type": "dream"}]}),
    Case("no max_tokens", MESSAGES, {"messages": [{"role": "user", "content": "a"}]}),
    Case("nothing to embed", EMBEDDINGS, {"input": []}),
]


def valid_cases(rng: random.Random, count: int, models: Sequence[str], images: bool, tools: bool) -> list[Case]:
    """`models` has the served model and its adapters. Prompts share openings, so that prefixes are reused."""
    openings = [_text(rng, 12) for _ in range(4)]
    cases = []
    for _ in range(count):
        text = rng.choice(openings) + _text(rng, 8)
        model = rng.choice(models)
        [route] = rng.choices((CHAT, RESPONSES, MESSAGES), (3, 1, 1))
        if tools and rng.random() < 0.1:
            cases.append(_agent_case(rng, route, text, model, {"a call": _CALLS[route]}))
        elif route == CHAT:
            cases.append(_openai_case(rng, text, model, images))
        else:
            cases.append(
                _agent_case(rng, route, text, model, dict(rng.sample(list(_AGENT_CONTROLS[route].items()), 2)))
            )
    return cases


def probe_for(rng: random.Random, feature: str) -> Json:
    """A chat that is refused unless the server takes `images`, or has the room for `tools`."""
    if feature == "images":
        return {"messages": [{"role": "user", "content": [_image_part(rng)]}], "max_tokens": 1}
    return {"messages": [{"role": "user", "content": " ".join(_WORDS * 3)}], "max_tokens": 48} | _CALLS[CHAT]


def _image_part(rng: random.Random) -> Json:
    from PIL import Image

    Image.frombytes("RGB", (112, 28), rng.randbytes(3 * 112 * 28)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "image_url", "image_url": {"url": url}}


def _text(rng: random.Random, most_words: int) -> str:
    """It repeats itself, which gives lookup something to draft."""
    words = rng.choices(_WORDS, k=rng.randint(1, most_words // 2))
    return " ".join(words * 2) + " "


def _agent_case(rng: random.Random, route: str, text: str, model: str, controls: dict[str, Json]) -> Case:
    body: Json = {"model": model, "seed": rng.getrandbits(32), "temperature": 0.7, "stream": rng.random() < 0.6}
    length = rng.randint(3, 48)
    if route == RESPONSES:  # a store that fills would hide a leak
        body |= {"input": text, "max_output_tokens": length, "store": False}
    else:
        body |= {"messages": [{"role": "user", "content": text}], "max_tokens": length, "return_token_ids": True}
    for fields in controls.values():
        body |= fields
    return Case(" + ".join([route, *controls]), route, body)


def _openai_case(rng: random.Random, text: str, model: str, images: bool) -> Case:
    if (draw := rng.random()) < 0.1:
        return Case("embeddings", EMBEDDINGS, {"model": model, "input": [text, text[:3]]})
    controls = rng.sample(list(_CONTROLS), 2) if draw > 0.2 else ["beams"]
    body: Json = {"model": model, "seed": rng.getrandbits(32), "temperature": 0.7, "max_tokens": rng.randint(3, 48)}
    body |= {name: value for control in controls for name, value in _CONTROLS.get(control, _BEAMS).items()}
    body |= {"return_token_ids": True, "stream": rng.random() < 0.6}
    if rng.random() < 0.5:
        return Case(" + ".join(["completion", *controls]), COMPLETIONS, body | {"prompt": text, "logprobs": 1})
    pictures = [_image_part(rng)] if images and rng.random() < 0.5 else []
    messages = [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}]
    return Case(" + ".join(["image" if pictures else "chat", *controls]), CHAT, body | {"messages": messages})
