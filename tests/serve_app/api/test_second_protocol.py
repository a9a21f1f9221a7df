"""A protocol that is one new file gives what OpenAI's does, in its own shapes."""

import contextlib
import json
from functools import partial
from types import SimpleNamespace

import pytest

from outrider.serve_app.api.app import PROTOCOLS, create_app
from outrider.serve_app.routing.output_queue import OutputQueue
from outrider.serve_app.routing.router import Router
from outrider.workers.core.outputs import Finish, RequestMetrics, RequestUpdate
from tests.serve_app.api.test_structured import TIME_CALL, WEATHER_CALL, Script, tagged
from tests.serve_app.api.toy_protocol import TOY
from tests.servers import bare_server
from tests.tiny import TOOL_TEMPLATE

SKILLS = {"weather": {"type": "object"}, "time": {}}
QUESTION = {"question": "hello", "budget": 200, "skills": SKILLS}
CHAT = {
    "messages": [{"role": "user", "content": "hello"}],
    "max_tokens": 200,
    "tools": [{"function": {"name": name, "parameters": schema}} for name, schema in SKILLS.items()],
}


@pytest.fixture(scope="module")
def server(tiny_model):
    options = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes", "chat_template": TOOL_TEMPLATE}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tests.servers.create_app", partial(create_app, protocols=(*PROTOCOLS, TOY)))
        with bare_server(tiny_model, api_key=["secret"], **options) as server:
            yield server


@pytest.fixture
def script(tiny_model, monkeypatch):
    script = Script(tiny_model)
    monkeypatch.setattr(Router, "submit", script.submit)
    return script


def ask(server, live, **fields):
    status, reply, _ = server.call("/toy/ask", QUESTION | {"live": live} | fields)
    assert status == 200, reply
    if not live:
        return reply["notes"]
    events = [event.split("\n") for event in reply.strip().split("\n\n")]
    return [(name.removeprefix("event: "), json.loads(data.removeprefix("data: "))) for name, data in events]


def gather(notes):
    answer = SimpleNamespace(think="", say="", calls=[], over=None)
    for name, data in notes:
        if name in ("think", "say"):
            setattr(answer, name, getattr(answer, name) + data["text"])
        elif name == "use":
            answer.calls.append({"name": data["skill"], "arguments": ""})
        elif name == "with":
            answer.calls[-1]["arguments"] += data["text"]
        elif name == "over":
            answer.over = data
    return answer


@pytest.mark.parametrize("live", [False, True])
def test_its_reasoning_text_and_calls_are_those_of_the_openai_route(server, script, live):
    script.text = "<think>Où?</think>Let me see." + tagged(WEATHER_CALL, TIME_CALL)
    notes = ask(server, live)
    toy_prompt = script.prompt
    reply = server.call("/v1/chat/completions", CHAT)[1]
    message = reply["choices"][0]["message"]

    answer = gather(notes)
    assert toy_prompt == script.prompt
    assert (answer.think, answer.say) == (message["reasoning"], message["content"]) == ("Où?", "Let me see.")
    assert answer.calls == [call["function"] for call in message["tool_calls"]]
    assert [call["name"] for call in answer.calls] == ["weather", "time"]
    assert answer.over["num_prompt_tokens"] == reply["usage"]["prompt_tokens"]
    assert answer.over["num_output_tokens"] == reply["usage"]["completion_tokens"]
    assert answer.over["num_reasoning_tokens"] == reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert notes[-1][0] == ("bye" if live else "over")


@pytest.mark.parametrize(
    ("fields", "about"),
    [({"budget": 10**6}, "budget"), ({"question": "x" * 5000}, "question"), ({"budget": "many"}, "budget")],
)
def test_a_refusal_has_its_shape_and_its_names(server, fields, about):
    status, reply, _ = server.call("/toy/ask", QUESTION | fields)
    assert (status, reply["about"]) == (400, about)
    assert reply["complaint"].startswith(f"{about}: ")


def test_errors_from_before_the_route_take_the_shape_of_the_path(server):
    for path, key, status in (("/toy/ask", "wrong", 401), ("/toy/other", "secret", 404)):
        answered, reply, _ = server.call(path, QUESTION, key=key)
        assert (answered, set(reply)) == (status, {"complaint", "about"})
    assert server.call("/v1/chat/completions", CHAT, key="wrong")[1]["error"]["code"] == "invalid_api_key"


def test_a_failure_ends_its_stream_with_its_own_event(server, monkeypatch):
    @contextlib.contextmanager
    def submit(router, requests):
        output_queue = OutputQueue()
        finish = Finish("error", RequestMetrics(), message="it broke")
        output_queue.put(RequestUpdate(requests[0].id, [40], finish=finish))
        yield output_queue

    monkeypatch.setattr(Router, "submit", submit)
    complaint = {"complaint": "it broke", "about": None}
    notes = ask(server, live=True)
    assert [name for name, _ in notes] == ["say", "sorry"]
    assert notes[-1][1] == complaint
    assert server.call("/toy/ask", QUESTION)[:2] == (500, complaint)
