"""/v1/messages, through Anthropic's own client."""

import anthropic
import pytest

from outrider.serve_app.api import responses
from tests.scripted import call
from tests.serve_app.agents.conftest import KEYS

HELLO = [{"role": "user", "content": "hello"}]
WRITE = {"name": "write", "input_schema": {"type": "object", "properties": {"text": {"type": "string"}}}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def ask(server, **fields):
    """The message, which must be the same whole and streamed, and the stream's events."""
    request = {"model": "tiny", "max_tokens": 1000, "messages": HELLO} | fields
    whole = server.anthropic.messages.create(**request)
    with server.anthropic.messages.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_message()
    blocks = [
        [block.model_dump(exclude={"id"}, exclude_none=True) for block in one.content] for one in (whole, streamed)
    ]
    assert blocks[0] == blocks[1] and whole.stop_reason == streamed.stop_reason
    return whole, events


def test_thinking_text_and_a_long_call_that_streams(server, script):
    text = "line\n" * 60
    script.text = f"<think>hm</think>Writing.\n{call('write', text=text)}"
    message, events = ask(server, tools=[WRITE], thinking={"type": "enabled", "budget_tokens": 50})
    thinking, said, use = message.content
    assert (thinking.thinking, said.text, use.name, use.input) == ("hm", "Writing.", "write", {"text": text})
    assert thinking.signature and message.stop_reason == "tool_use" and script.request.thinking.budget == 50
    assert sum(event.type == "input_json" for event in events) > 10


def test_a_conversation_as_claude_code_sends_it(server, script):
    script.text = "ok"
    turns = [
        *HELLO,
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "hm", "signature": "a"},
                {"type": "redacted_thinking", "data": "b"},
                {"type": "tool_use", "id": "1", "name": "write", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "Go on.", "cache_control": {"type": "ephemeral"}},
                {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [IMAGE]},
            ],
        },
        {"role": "system", "content": "x-anthropic-billing-header: cc_version=2.1; cch=1a;\nBe kind."},
    ]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=9f;", "One.", "Two.")]
    fields = {"messages": turns, "system": system, "thinking": {"type": "disabled"}, "output_config": {"effort": "low"}}
    message, _ = ask(server, **fields)
    assert script.prompt == (
        '[system]One.\n\nTwo.[user]hello[assistant]<think>hm</think><tool_call>{"name": "write", "arguments": {}}'
        "</tool_call>[tool]Error:\n[an image, which this model cannot see][user]Go on.[system]Be kind."
        "[assistant]low<think></think>"
    )
    counted = server.anthropic.messages.count_tokens(model="tiny", **fields)
    assert counted.input_tokens == message.usage.input_tokens == len(script.prompt)


def test_a_last_turn_of_the_assistant_is_continued(server, script):
    script.text = " two"
    assert ask(server, messages=[*HELLO, {"role": "assistant", "content": "One,"}])[0].content[0].text == " two"
    assert script.prompt.endswith("[assistant]One,")


def test_how_a_reply_ends(server, script):
    script.text = call("write", text="a" * 3000)
    create = server.anthropic.messages.create
    assert create(model="tiny", messages=HELLO, max_tokens=200, tools=[WRITE]).stop_reason == "max_tokens"
    assert create(model="tiny", messages=HELLO, max_tokens=5000).stop_reason == "model_context_window_exceeded"


def test_the_real_engine_stops_at_a_string_and_finds_the_last_turn_cached(server):
    turns, seeded = [{"role": "user", "content": "a long question " * 9}], {"seed": 1, "temperature": 0}
    first = server.anthropic.messages.create(model="tiny", max_tokens=30, messages=turns, extra_body=seeded)
    stop = next(letter for letter in first.content[0].text[5:] if letter.isascii())
    stopped, _ = ask(server, messages=turns, max_tokens=30, stop_sequences=[stop], extra_body=seeded)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    second, _ = ask(
        server, messages=[*turns, {"role": "assistant", "content": "Yes."}, *HELLO], max_tokens=1, extra_body=seeded
    )
    assert 0 <= first.usage.input_tokens - second.usage.cache_read_input_tokens < 16
    assert second.usage.input_tokens < 50


def test_a_silent_stream_is_kept_alive(server, script, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.02)
    script.text, script.delay = "ok", 0.2
    _, text, _ = server.call("/v1/messages?beta=true", {"max_tokens": 9, "messages": HELLO, "stream": True})
    names = [line.removeprefix("event: ") for line in text.splitlines() if line.startswith("event: ")]
    assert names[:2] == ["message_start", "ping"] and names.count("message_start") == 1 and names[-1] == "message_stop"


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"model": "other"}, 404, "not_found_error", "does not exist"),
        (
            {"messages": [{"role": "user", "content": "a" * 3000}]},
            400,
            "invalid_request_error",
            "too long: 3017 tokens > 2047 max",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            400,
            "invalid_request_error",
            "'document'",
        ),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "invalid_request_error", "reads only text"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, 400, "invalid_request_error", r"tools\[0\].type"),
        ({"stop_sequences": ["a"] * 999}, 400, "invalid_request_error", "stop_sequences"),
        ({"extra_body": {"thread": {"type": "create"}}}, 400, "invalid_request_error", "thread: is not supported"),
    ],
)
def test_errors(server, fields, status, kind, words):
    with pytest.raises(anthropic.APIStatusError, match=words) as raised:
        ask(server, **fields)
    assert (raised.value.status_code, raised.value.body["error"]["type"]) == (status, kind)


def test_the_key_may_come_in_either_header(server, script):
    body = {"max_tokens": 1, "messages": HELLO}
    assert server.call("/v1/messages", body, key="wrong", headers={"x-api-key": KEYS[1]})[0] == 200
    assert server.call("/v1/messages", body, headers={"x-api-key": "wrong"})[0] == 200
    status, refusal, _ = server.call("/v1/messages", body, key="wrong")
    assert (status, refusal["type"], refusal["error"]["type"]) == (401, "error", "authentication_error")


def test_a_failure_in_a_stream_is_an_event(server, script, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE_S", 0.01)
    script.text, script.delay = "No.", 0.1
    request = {"model": "tiny", "max_tokens": 9, "messages": HELLO, "tools": [WRITE], "tool_choice": {"type": "any"}}
    events = server.anthropic.messages.create(**request, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="forbidden"):
        list(events)
