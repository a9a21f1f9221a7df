"""Structured output, reasoning and tools through the API. The replies are scripts, checked against their guides."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from outrider.serve_app.routing.router import Router
from outrider.serve_app.settings.options import read_options
from outrider.workers.core.errors import StartupError
from tests.scripted import Script
from tests.servers import bare_server
from tests.tiny import TOOL_TEMPLATE

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]


class Place(pydantic.BaseModel):
    city: str


class Weather(pydantic.BaseModel):
    place: Place


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}
TIME = {"type": "function", "function": {"name": "time"}}
NAMED = {"type": "function", "function": {"name": "weather"}}
OSLO = '{"place": {"city": "Oslo"}}'
WEATHER_CALL, TIME_CALL = f'{{"name": "weather", "arguments": {OSLO}}}', '{"name": "time", "arguments": {}}'


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


@pytest.fixture(scope="module")
def script(tiny_model):
    with pytest.MonkeyPatch.context() as patch:
        script = Script(tiny_model)
        patch.setattr(Router, "submit", script.submit)
        yield script


@pytest.fixture(scope="module")
def server(tiny_model, script):
    parsers = {"reasoning_parser": "qwen3", "tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    with bare_server(tiny_model, chat_template=TOOL_TEMPLATE, **parsers) as server:
        yield server


@pytest.fixture(scope="module")
def parserless(tiny_model, script):
    with bare_server(tiny_model, chat_template=TOOL_TEMPLATE) as server:
        yield server


def ask(server, script, text, **fields):
    """The reasoning, content, calls and finish reason, which must be the same streamed and whole."""
    script.text, request = text, {"model": "tiny", "messages": HELLO, "extra_body": fields}
    [whole] = server.client.chat.completions.create(**request).choices
    chunks = [chunk.choices[0] for chunk in server.client.chat.completions.create(**request, stream=True)]

    def gather(parts):
        keys = ("reasoning", "reasoning_content", "content")
        reasoning, twin, content = ("".join(getattr(part, key, None) or "" for part in parts) for key in keys)
        calls = [call for part in parts for call in part.tool_calls or ()]
        assert reasoning == twin and len({call.id for call in calls}) == len(calls)
        assert all(getattr(call, "index", index) == index for index, call in enumerate(calls))
        return reasoning, content, [(call.function.name, call.function.arguments) for call in calls]

    result = (*gather([whole.message]), whole.finish_reason)
    assert result == (*gather([chunk.delta for chunk in chunks]), chunks[-1].finish_reason)
    return result


def is_forbidden(server, script, text, **fields):
    script.text = text
    status, body, _ = server.call(CHAT, {"messages": HELLO} | fields)
    return status == 500 and body["error"]["message"] == "forbidden"


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": [1]}', "[1]"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}}, "12", "1.5"),
        ({"structured_outputs": {"json": json.dumps(Weather.model_json_schema()), "regex": None}}, OSLO, "{}"),
        ({"structured_outputs": {"json_object": True, "disable_any_whitespace": True}}, '{"a":1}', '{"a": 1}'),
        ({"structured_outputs": {"regex": r"\d+/\d+"}}, "1/2", "1/"),
        ({"structured_outputs": {"choice": ['"é"', "😀\\", ""]}}, "😀\\", "é"),
        ({"structured_outputs": {"grammar": 'start: "(" start? ")"'}}, "(())", "(()"),
        ({"structured_outputs": {"grammar": '# GBNF\nroot ::= "a" [0-9]+'}}, "a12", "a"),
        ({"guided_json": {"$ref": "#/$defs/a", "$defs": {"a": {"type": "null"}}}}, "null", "1"),
        ({"guided_regex": "a+"}, "aa", "b"),
        ({"guided_choice": ["a", "b"], "response_format": {"type": "text"}}, "b", "ab"),
        ({"guided_grammar": 'root ::= "a"'}, "a", "aa"),
    ],
)
def test_each_form_of_structure_binds_the_answer_and_not_the_reasoning(server, script, fields, good, bad):
    assert ask(server, script, good, **fields) == ("", good, [], "stop")
    assert ask(server, script, f"<think>{bad}</think>\n\n{good}", **fields) == (bad, good, [], "stop")
    assert is_forbidden(server, script, bad, **fields)
    assert is_forbidden(server, script, f"<think></think>{bad}", **fields)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "invalid"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs", "exactly one"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs", "structural_tag"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs", "1 to 4096"),
        ({"structured_outputs": {"choice": ["\ud800"]}}, "structured_outputs", "surrogate"),
        ({"structured_outputs": {"grammar": "root ::= ("}}, "structured_outputs", "GBNF"),
        ({"structured_outputs": {"grammar": "start: <|unknown|>"}}, "structured_outputs", "invalid"),
        ({"guided_regex": "a" * 20_000}, "guided_regex", "16384"),
        ({"guided_regex": "\ud800"}, "guided_regex", "surrogate"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": {"const": "a" * 300_000}}, "guided_json", "too large"),
        ({"guided_json": {"type": "array", "uniqueItems": True}}, "guided_json", "uniqueItems"),
        ({"guided_json": {"$ref": "other.json"}}, "guided_json", "invalid"),
        ({"guided_json": {"type": "integer", "minimum": 2, "maximum": 1}}, "guided_json", "invalid"),
        ({"guided_json": {"const": "a" * 200_000}, "n": 100}, "guided_json", "all its choices"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex", "combined"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "needs"),
        ({"response_format": {"type": "yaml"}}, "response_format", "json_object"),
        ({"max_thinking_tokens": -1}, "max_thinking_tokens", "0"),
        ({"max_thinking_tokens": 1, "thinking_token_budget": 2}, "max_thinking_tokens", "differs"),
        ({"tool_choice": "required"}, "tool_choice", "no tools"),
        ({"tools": [TIME], "tool_choice": NAMED}, "tool_choice", "weather"),
        ({"tools": [TIME], "tool_choice": "any"}, "tool_choice", "required"),
        ({"tools": [TIME, TIME]}, "tools", "same name"),
        ({"tools": [TIME] * 513}, "tools", "512"),
        ({"tools": [{"function": {"name": "a b"}}]}, "tools", "name"),
        ({"tools": [{"function": {"name": "a", "description": "x" * 2**20}}]}, "tools", "characters"),
        (
            {"tools": [{"function": {"name": "a", "parameters": {"not": {}}}}], "tool_choice": "required"},
            "tools",
            "not",
        ),
        ({"tools": [TIME], "guided_regex": "a"}, "guided_regex", "tool call"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_the_field(server, fields, param, words):
    status, body, _ = server.call(CHAT, {"messages": HELLO} | fields)
    assert (status, body["error"]["param"]) == (400, param)
    assert words in body["error"]["message"]


def test_grammars_that_would_crash_or_hang_llguidance_are_refused_while_others_are_served(server, script):
    deep = "start: a0\n" + "".join(f'a{index}: "a" a{index + 1}\n' for index in range(9000)) + 'a9000: "b"'
    slow = {"properties": {str(index): {} for index in range(20_000)}}
    with ThreadPoolExecutor() as threads:
        bodies = [{"messages": HELLO, "guided_grammar": deep}, {"messages": HELLO, "guided_json": slow}]
        refusals = [threads.submit(server.call, CHAT, body) for body in bodies]
        assert ask(server, script, "hi")[1] == "hi" and not refusals[1].done()
        assert all("too complex" in refusal.result()[1]["error"]["message"] for refusal in refusals)
    assert ask(server, script, "ok", guided_regex="ok")[1] == "ok"


def test_reasoning_is_split_counted_and_held_to_its_budget(server, script):
    assert ask(server, script, "<think>é\n</think>\n\nHi", thinking_token_budget=3) == ("é\n", "Hi", [], "stop")
    usage = server.client.chat.completions.create(model="tiny", messages=HELLO).usage
    assert usage.completion_tokens_details.reasoning_tokens == 3
    assert is_forbidden(server, script, script.text, max_thinking_tokens=2)
    assert ask(server, script, "<think>on and on", max_tokens=9) == ("on", "", [], "length")


def test_the_template_may_open_or_close_the_section(server, script):
    text = "hm</think>Hi"
    assert ask(server, script, text, chat_template_kwargs={"enable_thinking": True})[:2] == ("hm", "Hi")
    assert ask(server, script, text, chat_template_kwargs={"enable_thinking": False})[:2] == ("", text)
    assert script.prompt.endswith("<think></think>")


@pytest.mark.parametrize(
    ("prefill", "reasoning", "content"),
    [
        ("It is", "", " a</think>b"),
        ("It is:\n<think>", "", " a</think>b"),
        ("<think>hm</think>It is", "", " a</think>b"),
        ("<think>It is", " a", "b"),
    ],
)
def test_only_the_prefill_says_whether_it_is_reasoning(server, script, prefill, reasoning, content):
    messages = [{"role": "user", "content": "<think> is which tag?"}, {"role": "assistant", "content": prefill}]
    assert ask(server, script, " a</think>b", messages=messages, continue_final_message=True)[:2] == (
        reasoning,
        content,
    )


def test_a_template_may_open_the_section_before_a_prefill(tiny_model, script):
    template = "{% for m in messages %}{{ '<think>\n' if m.role == 'assistant' }}{{ m.content }}{% endfor %}"
    fields = {"messages": [*HELLO, {"role": "assistant", "content": "Well"}], "continue_final_message": True}
    with bare_server(tiny_model, chat_template=template, reasoning_parser="qwen3") as server:
        assert ask(server, script, ", a</think>b", **fields)[:2] == (", a", "b")


def test_every_json_escape_is_admitted_in_answers_and_in_calls(server, parserless, script):
    written = r'{"place": {"city": "Z\u00fcrich \ud83d\uDE00 \"\\\/\b\f\n\r\t\\/"}}'
    schema = {"type": "json_schema", "json_schema": {"schema": Weather.model_json_schema()}}
    for response_format in (schema, {"type": "json_object"}):
        assert ask(server, script, written, response_format=response_format)[1] == written
    call = WEATHER_CALL.replace(OSLO, written)
    strict = {"function": WEATHER["function"] | {"strict": True}}
    for one, text, fields in (
        (server, tagged(call), {"tools": [WEATHER], "tool_choice": "required"}),
        (server, tagged(call), {"tools": [strict]}),
        (parserless, tagged(call), {"tools": [WEATHER], "tool_choice": NAMED}),
    ):
        [(_, arguments)] = ask(one, script, text, **fields)[2]
        assert json.loads(arguments) == json.loads(written)


def test_a_tool_round_trip(server, script):
    script.text, create = tagged(WEATHER_CALL), server.client.chat.completions.create
    [choice] = create(model="tiny", messages=HELLO, tools=[WEATHER, TIME]).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "rain"}
    script.text = "It rains."
    [choice] = create(model="tiny", messages=[*HELLO, choice.message, result], tools=[WEATHER, TIME]).choices
    assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", "It rains.", None)
    assert script.prompt == f"weather time user: hello\nassistant: weather{OSLO}\ntool: rain\nassistant:"


def test_auto_and_none(server, script):
    text, tools = f"<think>hm</think>Wait.\n{tagged(WEATHER_CALL, TIME_CALL)}", [WEATHER, TIME]
    calls = [("weather", OSLO), ("time", "{}")]
    assert ask(server, script, text, tools=tools) == ("hm", "Wait.", calls, "tool_calls")
    assert ask(server, script, text, tools=tools, parallel_tool_calls=False)[2] == calls[:1]
    assert ask(server, script, text, tools=tools, tool_choice="none")[1:] == (text[17:], [], "stop")
    assert ask(server, script, text, tools=tools, max_tokens=50)[1:] == (text[17:50], [], "length")


def test_required_and_named_calls_are_enforced(server, script):
    required, both = {"tools": [WEATHER, TIME], "tool_choice": "required"}, tagged(WEATHER_CALL, TIME_CALL)
    assert ask(server, script, both, **required) == ("", "", [("weather", OSLO), ("time", "{}")], "tool_calls")
    assert is_forbidden(server, script, both, **required, parallel_tool_calls=False)
    assert is_forbidden(server, script, "No.", **required)
    assert is_forbidden(server, script, tagged(WEATHER_CALL.replace('"Oslo"', "1")), **required)
    named = required | {"tool_choice": NAMED}
    assert ask(server, script, tagged(WEATHER_CALL), **named)[2] == [("weather", OSLO)]
    assert is_forbidden(server, script, tagged(TIME_CALL), **named)


def test_an_xml_format_beside_a_response_format(tiny_model, script):
    call = '<tool_call>weather\n<arg_key>place</arg_key>\n<arg_value>{"city": "Oslo"}</arg_value>\n</tool_call>'
    fields = {"tools": [WEATHER], "response_format": {"type": "json_object"}}
    with bare_server(tiny_model, chat_template=TOOL_TEMPLATE, tool_call_parser="glm45") as server:
        assert ask(server, script, call, **fields) == ("", "", [("weather", OSLO)], "tool_calls")
        assert ask(server, script, OSLO, **fields) == ("", OSLO, [], "stop")
        assert is_forbidden(server, script, "Prose", **fields)
        strict = {"function": {"name": "time", "strict": True}}
        assert is_forbidden(server, script, call.replace("weather", "time"), tools=[strict])


def test_the_parsers_come_from_the_template_unless_they_are_named(tiny_model, parserless, script):
    text = f"<think>hm</think>{tagged(TIME_CALL)}"
    assert ask(parserless, script, text, tools=[TIME]) == ("hm", "", [("time", "{}")], "tool_calls")
    with bare_server(tiny_model, chat_template=TOOL_TEMPLATE + "{# <arg_key> #}", reasoning_parser="none") as server:
        found = ask(server, script, "<think>hm</think><tool_call>time</tool_call>", tools=[TIME])
    assert found == ("", "<think>hm</think>", [("time", "{}")], "tool_calls")


def test_the_clients_parse_and_stream_helpers_with_strict_tools(server, script):
    completions, tools = server.client.chat.completions, [openai.pydantic_function_tool(Weather, name="weather")]
    request, oslo = {"model": "tiny", "messages": HELLO, "tools": tools}, Weather(place=Place(city="Oslo"))
    script.text = '<think>hm</think>{"city": "Oslo"}'
    assert completions.parse(**request, response_format=Place).choices[0].message.parsed == oslo.place
    script.text = tagged(WEATHER_CALL)
    message = completions.parse(**request, response_format=Place).choices[0].message
    assert message.tool_calls[0].function.parsed_arguments == oslo
    script.text = f"Wait.\n{tagged(WEATHER_CALL, WEATHER_CALL)}"
    with completions.stream(**request) as stream:
        message = stream.get_final_completion().choices[0].message
    assert [call.function.parsed_arguments for call in message.tool_calls] == [oslo, oslo]
    assert is_forbidden(server, script, f"Wait.\n{tagged(WEATHER_CALL.replace('city', 'town'))}", tools=tools)


@pytest.mark.parametrize("options", [{"reasoning_parser": "other"}, {"tool_call_parser": "other"}])
def test_a_wrong_parser_is_refused_at_start_with_the_right_ones(options):
    with pytest.raises(StartupError, match="glm45"):
        read_options({"model": "any"} | options)
