"""The HTTP API on a tiny model, with no Ray."""

import json
import socket

import openai
import pytest

from outrider.serve_app.api.auth import MAX_BODY_BYTES
from outrider.serve_app.api.openai.schemas import ChatCompletionRequest, CompletionRequest
from tests.servers import bare_server, wait_until
from tests.tiny import BOS, VOCAB

CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello"}]
LONG = {"prompt": "abc", "max_tokens": 150, "ignore_eos": True, "speculation": False}
BAD_MESSAGES = [
    ({"role": "human", "content": "hi"}, "the role 'human'"),
    ({"role": "user", "text": "hi"}, "in content"),
    ({"role": "user", "content": None}, "in content"),
    ({"role": "assistant", "value": "hi"}, "in content"),
    ({"role": "tool", "tool_call_id": "1", "output": "hi"}, "in content"),
]


@pytest.fixture(scope="module")
def shared_server(tiny_model):
    limits = {"kv_cache_tokens": 208, "max_num_seqs": 3, "max_num_queued_reqs": 3, "max_num_batched_tokens": 8}
    with bare_server(tiny_model, **limits) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.step_delay = 0
    shared_server.wait_until_clean()


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (COMPLETE, {"prompt": [-1]}, "prompt"),
        (COMPLETE, {"prompt": [[1], [VOCAB]]}, "prompt"),
        (COMPLETE, {"prompt": []}, "prompt"),
        (COMPLETE, {"prompt": None}, "prompt"),
        (COMPLETE, {"prompt": [1.5]}, "prompt"),
        (COMPLETE, {"prompt": "\ud800"}, "prompt"),
        (COMPLETE, {"prompt": "x" * 300, "stream": True}, "prompt"),
        (COMPLETE, {"prompt": "x" * 230}, "prompt"),  # within the context, but larger than the KV pool
        (COMPLETE, {"prompt": "x" * 100_000}, "prompt"),
        (COMPLETE, {"prompt": ["x"] * 100, "n": 100}, "prompt"),
        (COMPLETE, {"max_tokens": 250}, "max_tokens"),
        (COMPLETE, {"max_tokens": 0}, "max_tokens"),
        (COMPLETE, {"stop_token_ids": [-1]}, "stop_token_ids"),
        (COMPLETE, {"stop_token_ids": [VOCAB]}, "stop_token_ids"),
        (COMPLETE, {"stop": ["x"] * 65}, "stop"),
        (COMPLETE, {"stop": "\ud800"}, "stop"),
        (COMPLETE, {"logit_bias": {"cat": 1}}, "logit_bias"),
        (COMPLETE, {"logprobs": 21}, "logprobs"),
        (CHAT, {"logit_bias": {"-1": 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
        (CHAT, {"logit_bias": {"1": "much"}}, "logit_bias"),
        (CHAT, {"return_logits": [VOCAB]}, "return_logits"),
        (CHAT, {"prompt_logprobs": 21}, "prompt_logprobs"),
        (COMPLETE, {"prompt": ["x" * 200] * 2, "n": 100, "echo": True, "logprobs": 20}, "echo"),
        (COMPLETE, {"return_logits": [1] * 16_000, "n": 40}, "return_logits"),
        (COMPLETE, {"echo": True, "max_tokens": 0, "min_tokens": 1}, "min_tokens"),
        (COMPLETE, {"best_of": 2}, "best_of"),
        (COMPLETE, {"num_beams": 2, "n": 3}, "n"),
        (COMPLETE, {"num_beams": 0}, "num_beams"),
        (COMPLETE, {"num_beams": 3, "prompt": ["a", "b", "c"]}, "num_beams"),  # more than the queue could ever hold
        (COMPLETE, {"num_beams": 2, "use_beam_search": True}, "use_beam_search"),
        (COMPLETE, {"use_beam_search": True, "temperature": 1}, "temperature"),
        (COMPLETE, {"task_id": 1}, "task_id"),  # there are no system prompts
        (CHAT, {"echo": True}, "echo"),
        (CHAT, {"add_special_tokens": True}, "add_special_tokens"),
        (CHAT, {"web_search_options": {}}, "web_search_options"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"logprobs": True, "top_logprobs": 50000}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"seed": 2**70}, "seed"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"temperature": "hot"}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"speculation": -1}, "speculation"),
        (CHAT, {"timeout": 0}, "timeout"),
        (CHAT, {"max_completion_tokens": 250}, "max_completion_tokens"),
        (CHAT, {"prediction": {"type": "content", "content": "x" * 600}}, "prediction"),
        (CHAT, {"frequency_penalty": 2.5}, "frequency_penalty"),
        (CHAT, {"thinking_token_budget": 5}, "thinking_token_budget"),  # there is no reasoning parser
        (COMPLETE, {"max_thinking_tokens": 0}, "max_thinking_tokens"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "pirate", "content": "x"}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "x" * 300}], "stream": True}, "messages"),
        ("/detokenize", {"tokens": [VOCAB]}, "tokens"),
        ("/detokenize", {"tokens": [1] * 70_000}, "tokens"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "text", "text": ""}] * 20_000}] * 2}, "messages"),
        (COMPLETE, {"n": 7}, "n"),  # more than the queue could ever hold
        (COMPLETE, {"prompt": ["x"] * 40, "stop": ["x" * 1000] * 60}, "prompt"),
        ("/tokenize", {}, "prompt"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(server, path, fields, param):
    status, body, _ = server.call(path, {"prompt": "x", "messages": HELLO} | fields)
    error = body["error"]
    assert (status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert error["message"].startswith(param)


@pytest.mark.parametrize(("message", "words"), BAD_MESSAGES)
def test_a_message_whose_text_would_be_lost_is_a_400(server, message, words):
    status, body, _ = server.call(CHAT, {"messages": [message]})
    assert (status, body["error"]["param"]) == (400, "messages") and words in body["error"]["message"]


@pytest.mark.parametrize("body", [b"{", b"[]", b"", b"\xff", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_a_400(server, body):
    status, reply, _ = server.call(CHAT, body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")


def test_unknown_routes_models_and_large_bodies(server):
    assert server.call("/v1/nothing")[1]["error"]["message"] == "Not Found"
    status, body, _ = server.call(CHAT, {"model": "other", "messages": HELLO})
    assert (status, body["error"]["code"]) == (404, "model_not_found")
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {MAX_BODY_BYTES + 1}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert server.call(CHAT, iter([b" " * (MAX_BODY_BYTES + 1)]))[0] == 413


def test_a_stream_is_unharmed_by_bad_requests_beside_it(server):
    ask = {"model": "tiny", "prompt": "abc", "seed": 1, "max_tokens": 60, "extra_body": {"speculation": False}}
    expected = server.client.completions.create(**ask).choices[0].text
    server.step_delay, text = 0.002, ""
    for chunk in server.client.completions.create(**ask, stream=True):
        text += chunk.choices[0].text
        assert server.call(COMPLETE, {"prompt": [VOCAB]})[0] == 400
    assert text == expected


@pytest.mark.parametrize(("path", "schema"), [(CHAT, ChatCompletionRequest), (COMPLETE, CompletionRequest)])
def test_every_optional_field_may_be_null(server, path, schema):
    nulls = dict.fromkeys([*schema.model_fields, *schema.unsupported, "user"])
    status, body, _ = server.call(path, nulls | {"messages": HELLO, "prompt": "x", "ignore_eos": True})
    assert (status, body["model"]) == (200, "tiny")
    assert body["usage"]["completion_tokens"] == (16 if path == COMPLETE else 208 - body["usage"]["prompt_tokens"])


def test_text_parts_in_every_role_and_an_assistant_turn_with_only_tool_calls(server):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    roles = ("developer", "system", "user", "assistant", "tool")
    messages = [{"role": role, "content": [{"type": "text", "text": "a"}] * 2} for role in roles]
    messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
    tokens = server.call("/tokenize", {"messages": messages})[1]["tokens"]
    assert server.call("/detokenize", {"tokens": tokens})[1]["prompt"] == (
        "<s>system: a\na\nsystem: a\na\nuser: a\na\nassistant: a\na\ntool: a\na\n"
        'assistant: <tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>\nassistant:'
    )
    usage = server.client.chat.completions.create(model="tiny", messages=messages, max_completion_tokens=1).usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(tokens), 1)


def test_usage_is_streamed_only_when_asked_for_in_a_last_chunk_with_no_choices(server):
    def chunks(**options):
        ask = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "seed": 1, "stream": True}
        return list(server.client.chat.completions.create(**ask, stream_options=options or None))

    assert all(chunk.choices and chunk.usage is None for chunk in chunks())
    *content, last = chunks(include_usage=True)
    assert all(chunk.choices and chunk.usage is None for chunk in content)
    assert (last.choices, last.usage.completion_tokens) == ([], 5)
    assert set(last.metrics) == {
        *("queue_ms", "ttft_ms", "prefill_ms", "decode_ms", "steps", "draft_tokens", "accepted_tokens", "disaggregated")
    }
    assert [chunk.choices[0].delta.role for chunk in content] == ["assistant"] + [None] * (len(content) - 1)
    counts = [chunk.usage.completion_tokens for chunk in chunks(include_usage=True, continuous_usage_stats=True)]
    assert counts == sorted(counts) and counts[0] > 0


def test_several_prompts_and_samples_streamed_or_not(server):
    ask = {"model": "tiny", "prompt": [[BOS, 1], [BOS, 2, 3]], "n": 2, "seed": 5, "max_tokens": 9, "logprobs": 2}
    ask["extra_body"] = {"return_token_ids": True, "ignore_eos": True}
    whole = server.client.completions.create(**ask)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 36)
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 4
    parts = [chunk.choices[0] for chunk in server.client.completions.create(**ask, stream=True)]
    for choice in whole.choices:
        own = [part for part in parts if part.index == choice.index]
        assert "".join(part.text for part in own) == choice.text
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert [value for part in own for value in part.logprobs.token_logprobs] == choice.logprobs.token_logprobs
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]


def test_a_full_queue_is_a_429(server):
    server.step_delay = 0.05
    with server.open_request(LONG | {"n": 6}):
        wait_until(lambda: server.load() == (3, 3))
        status, body, headers = server.call(COMPLETE, LONG | {"stream": True})
    assert (status, body["error"]["type"], headers["Retry-After"]) == (429, "rate_limit_error", "1")


def test_a_beam_search_takes_a_seat_for_each_beam(server):
    server.step_delay = 0.05
    with server.open_request(LONG | {"num_beams": 3, "max_tokens": 40}):
        wait_until(lambda: server.load() == (3, 0))
        assert server.call(COMPLETE, LONG | {"num_beams": 2, "prompt": ["a", "b"]})[0] == 429


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_while_queued_in_prefill_or_in_decode(server, stream):
    server.step_delay, steps = 0.2, server.status()["steps_per_minute"]
    with server.open_request(LONG | {"n": 3, "stream": stream}):
        wait_until(lambda: server.load() == (3, 0))
        with server.open_request(LONG | {"n": 3, "stream": stream}):
            wait_until(lambda: server.load() == (3, 3))
        wait_until(lambda: server.load() == (3, 0))
    server.wait_until_clean()
    with server.open_request({"prompt": "y" * 190, "stream": stream, "cache_salt": str(stream)}):
        wait_until(lambda: server.load() == (1, 0))
    server.wait_until_clean()
    assert server.status()["steps_per_minute"] - steps < 24  # fewer than even that last prefill would take


def test_a_deadline_is_a_504_or_ends_a_stream_that_has_begun(server):
    server.step_delay = 0.05
    status, body, _ = server.call(COMPLETE, LONG | {"timeout": 0.2})
    assert (status, body["error"]["code"]) == (504, "timeout")
    stream = server.client.completions.create(model="tiny", prompt="", stream=True, extra_body=LONG | {"timeout": 2})
    assert next(stream).choices[0].finish_reason is None
    with pytest.raises(openai.APIError, match="timeout of 2 s"):
        list(stream)


def test_the_rank_talks_only_to_those_with_its_secret(server):
    with socket.create_connection(("127.0.0.1", server.replicas[0].endpoint.port), timeout=30) as stranger:
        stranger.sendall(json.dumps(LONG).encode())
        assert stranger.recv(1) == b""
    assert server.call(COMPLETE, {"prompt": "x"})[0] == 200
