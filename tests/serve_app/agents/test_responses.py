"""/v1/responses, through OpenAI's own client."""

import asyncio
import json

import openai
import pytest

from outrider.serve_app.generation.response_store import LocalResponseStore
from tests.scripted import call
from tests.serve_app.agents.conftest import KEYS

WRITE = {"type": "function", "name": "write", "parameters": {"type": "object"}, "strict": False}
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: A"}}
GROUP = {"type": "namespace", "name": "mcp", "description": "", "tools": [WRITE]}


def ask(server, **fields):
    """The response, whose output must be the same whole and streamed, and the stream's events."""
    request = {"model": "tiny", "input": "hello"} | fields
    whole = server.openai.responses.create(**request)
    events = list(server.openai.responses.create(**request, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output and events[-1].type == f"response.{whole.status}"
    assert [without_ids(item) for item in done] == [without_ids(item) for item in whole.output]
    return whole, events


def without_ids(item):
    return item.model_dump(exclude={"id", "call_id"}, exclude_none=True)


def test_every_kind_of_item_comes_and_goes_back(server, script):
    calls = call("mcp__write", text="a" * 300), call("patch", input="*** Begin")
    script.text = "<think>hm</think>Both.\n" + "\n".join(calls)
    tools = [PATCH, GROUP, {"type": "web_search"}]
    response, events = ask(server, tools=tools, include=["reasoning.encrypted_content"], instructions="Rules.")
    reasoning, _, function, custom = response.output
    assert (reasoning.content[0].text, response.output_text, custom.input) == ("hm", "Both.", "*** Begin")
    assert (function.namespace, function.name) == (
        "mcp",
        "write",
    ) and response.usage.output_tokens_details.reasoning_tokens == 2
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert len(deltas) > 10 and "".join(deltas) == function.arguments

    items = [item.model_dump(exclude={"content"} if item is reasoning else None) for item in response.output]
    items += [
        {"type": "function_call_output", "call_id": function.call_id, "output": [{"type": "input_text", "text": "1"}]}
    ]
    items += [{"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "2"}]
    opening = [{"role": "developer", "content": "More."}, {"role": "user", "content": "hello"}]
    ask(server, input=opening + items, tools=tools, instructions="Rules.", reasoning={"effort": "high"})
    written = "".join(calls).replace("\n", "")
    assert script.prompt == (
        "[tool patch][tool mcp__write][system]Rules.\n\nMore.[user]hello"
        f"[assistant]<think>hm</think>Both.{written}[tool]1[tool]2[assistant]high"
    )


def test_a_call_that_is_cut_short_is_incomplete(server, script):
    script.text = call("write", text="a" * 300)
    *_, last = server.openai.responses.create(
        model="tiny", input="a", tools=[WRITE], max_output_tokens=200, stream=True
    )
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.output[0].type, last.response.output[0].status) == ("function_call", "incomplete")


def test_a_stored_response_is_only_for_its_key(server, script):
    script.text, responses = "Hi.", server.openai.responses
    first = responses.create(model="tiny", input="hello", instructions="Once.")
    second = responses.create(model="tiny", input="again", previous_response_id=first.id)
    assert script.prompt == "[user]hello[assistant]Hi.[user]again[assistant]"
    assert responses.retrieve(second.id).output == second.output
    listed = server.client.responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.content[0].text for item in listed] == ["hello", "Hi.", "again"]

    other = server.openai.with_options(api_key=KEYS[1]).responses
    unstored = responses.create(model="tiny", input="hello", store=False)
    responses.delete(first.id)
    for client, response in (other, second), (responses, unstored), (responses, first):
        with pytest.raises(openai.NotFoundError):
            client.retrieve(response.id)
        with pytest.raises(openai.BadRequestError, match="not stored") as raised:
            client.create(model="tiny", input="a", previous_response_id=response.id)
        assert raised.value.code == "previous_response_not_found"
    assert responses.create(model="tiny", input="a", previous_response_id=second.id).status == "completed"


def test_a_full_store_drops_the_least_recently_used_of_the_key_that_holds_most():
    async def fill():
        store = LocalResponseStore(max_bytes=10_000)
        await store.put("small", "kept", bytes(1000))
        for index in range(50):
            await store.put("large", str(index), bytes(1000))
            await store.get("large", "0")
        return [
            await store.get(*key) is not None for key in [("small", "kept"), *(("large", n) for n in ("0", "1", "49"))]
        ]

    assert asyncio.run(fill()) == [True, True, False, True]


def test_the_real_engine_finds_the_last_turn_cached(server):
    first = server.openai.responses.create(model="tiny", input="a long question " * 9, max_output_tokens=5)
    second = server.openai.responses.create(
        model="tiny", input="and", previous_response_id=first.id, max_output_tokens=1
    )
    assert second.usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 16


def test_an_overflow_is_a_400_or_in_a_stream_a_failed_response(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048") as raised:
        ask(server, input="a" * 3000)
    assert (raised.value.param, raised.value.code) == ("input", "context_length_exceeded")
    status, text, _ = server.call("/v1/responses", {"input": "a" * 3000, "stream": True})
    first, *_, last = (json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: "))
    assert (status, first["type"], last["type"]) == (200, "response.created", "response.failed")
    assert last["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": [{"type": "item_reference", "id": "a"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input_file"),
        ({"input": []}, "input: is empty"),
        ({"background": True}, "background: is not supported"),
        ({"tools": [WRITE, WRITE]}, "a name of its own"),
        ({"tool_choice": {"type": "function", "name": "other"}, "tools": [WRITE]}, "not one of the tools"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "needs a schema"),
    ],
)
def test_refusals(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        ask(server, **fields)
