"""Bodies as agents send them, each damaged in a place or two."""

import base64
import copy
import json
import random

import pytest

from tests.fuzz.damage import SCALE, damaged, places_in, quickly
from tests.images.pictures import file_of, noise
from tests.servers import bare_server
from tests.tiny import TOOL_TEMPLATE, save_model, save_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/A"}},
    "required": ["a"],
    "$defs": {"A": {"enum": [1]}},
}
PNG = base64.b64encode(file_of(noise(4, 4))).decode()
TEXT = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}
RESPONSES = {
    "model": "tiny",
    "instructions": "a",
    "input": [
        {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {
            "type": "reasoning",
            "id": "1",
            "summary": [{"type": "summary_text", "text": "a"}],
            "content": [{"type": "reasoning_text", "text": "b"}],
        },
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a", "annotations": []}]},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": '{"a": 1}'},
        {
            "type": "function_call_output",
            "call_id": "1",
            "output": [{"type": "input_image", "image_url": f"data:;base64,{PNG}"}],
        },
        {"type": "custom_tool_call", "call_id": "2", "name": "g", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "a"},
    ],
    "tools": [
        {"type": "function", "name": "f", "description": "a", "parameters": SCHEMA, "strict": True},
        {"type": "custom", "name": "g", "format": {"type": "text"}},
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "h", "parameters": {}}]},
    ],
    "tool_choice": {"type": "function", "name": "f"},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
    "reasoning": {"effort": "low"},
    "metadata": {"a": "b"},
    "chat_template_kwargs": {"enable_thinking": True},
    "max_output_tokens": 3,
    "temperature": 0.5,
    "top_p": 0.9,
    "seed": 1,
    "include": [],
    "prompt_cache_key": "a",
}
MESSAGES = {
    "model": "tiny",
    "system": [TEXT],
    "messages": [
        {"role": "user", "content": [TEXT]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "a", "signature": "b"},
                {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "1",
                    "is_error": False,
                    "content": [
                        TEXT,
                        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}},
                    ],
                },
            ],
        },
    ],
    "tools": [{"name": "f", "description": "a", "input_schema": SCHEMA, "strict": True}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 2},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
    "max_tokens": 3,
    "stop_sequences": ["a"],
    "temperature": 0.5,
    "top_k": 3,
    "metadata": {"user_id": "a"},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_model(folder, max_position_embeddings=1024)
    save_tokenizer(folder, TOOL_TEMPLATE)
    with bare_server(
        folder, reasoning_parser="qwen3", served_model_name="*", cpu_threads=1, kv_cache_tokens=1024
    ) as server:
        yield server


@pytest.mark.parametrize(
    ("route", "whole"),
    [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES), ("/v1/messages/count_tokens", MESSAGES)],
    ids=["responses", "messages", "count"],
)
def test_a_damaged_body_is_answered_or_refused_in_words(server, route, whole):
    status, reply, _ = server.call(route, whole)
    assert status == 200, reply
    faults, statuses = [], set()
    for seed in range(120 * SCALE):
        body, done = damaged(whole | {"stream": bool(seed % 2)}, random.Random(seed))
        with quickly(done):
            status, reply, _ = server.call(route, json.dumps(body).encode())
        statuses.add(status)
        if status not in (200, 400, 404) or "an internal error" in str(reply):
            faults.append(f"{seed} {done}: {status}")
        assert status == 200 or reply["error"]["message"]
    assert not faults, "\n".join(faults)
    assert statuses >= {200, 400}
    server.wait_until_clean()


@pytest.mark.parametrize(
    ("route", "whole"), [("/v1/responses", RESPONSES), ("/v1/messages", MESSAGES)], ids=["responses", "messages"]
)
def test_half_a_character_in_any_place_is_no_internal_error(server, route, whole):
    body = copy.deepcopy(whole)
    for holder, key in list(places_in(body)):
        if isinstance(text := holder[key], str):
            holder[key] = "\ud800"
            assert server.call(route, body)[0] in (200, 400, 404), key
            holder[key] = text
