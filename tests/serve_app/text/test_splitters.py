"""Reasoning and tool calls come out of a text the same, wherever it is cut."""

import json
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider.serve_app.text.reasoning import ReasoningParser, ReasoningSplitter
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.serve_app.text.tools.parsers import TOOL_CALL_PARSERS
from outrider.serve_app.text.tools.splitter import CallSplitter
from outrider.workers.checkpoint.vocabulary import read_vocabulary
from outrider.workers.core.request import Thinking
from tests.tiny import VOCAB

PROPERTIES = {
    "zip": {"type": "string"},
    "days": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "hot": {"type": "boolean"},
    "at": {"$ref": "#/$defs/Point"},
    "note": {"type": "string"},
}
TOOLS = {"weather": {"properties": PROPERTIES, "$defs": {"Point": {"type": "array"}}}, "time": {}}
ARGUMENTS = {"zip": "123", "days": 3, "hot": True, "at": [1, 2.5], "note": " é\n</tool_call> "}
WRITTEN = {"zip": "123", "days": "3", "hot": "True", "at": "[1, 2.5]", "note": ARGUMENTS["note"]}
PYTHON_CALL = f'weather(zip="123", days=3, hot=true, at=[1, 2.5], note={ARGUMENTS["note"]!r})'
TWO_CALLS = {
    "hermes": f"Let me see.\n<tool_call>\n{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}\n</tool_call>\n"
    '<tool_call>{"arguments": {}, "name": "time"}</tool_call>\n',
    "qwen3_coder": "Let me see.\n\n<tool_call>\n<function=weather>\n"
    + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in WRITTEN.items())
    + "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
    "glm45": "Let me see.\n<tool_call>weather\n"
    + "".join(f"<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n" for key, value in WRITTEN.items())
    + "</tool_call>\n<tool_call>time\n</tool_call>",
    "gemma4": 'Let me see.<|tool_call>call:weather{zip:<|"|>123<|"|>,days:3,hot:true,at:[1,2.5],'
    f'note:<|"|>{ARGUMENTS["note"]}<|"|>}}<tool_call|><|tool_call>call:time{{}}<tool_call|>',
    "mistral": f"Let me see.[TOOL_CALLS]weather[ARGS]{json.dumps(ARGUMENTS)}[TOOL_CALLS]time[CALL_ID]a1[ARGS]{{}}",
    "olmo3": f"Let me see.\n<function_calls>{PYTHON_CALL}\ntime()</function_calls>",
    "phi4_mini_json": "Let me see. functools"
    + json.dumps([{"name": "weather", "arguments": ARGUMENTS}, {"name": "time"}]),
    "llama3_json": f' {json.dumps({"name": "weather", "parameters": ARGUMENTS})}; {{"name": "time"}}',
}


def cuts(text):
    return [*([text[:cut], text[cut:]] for cut in range(len(text) + 1)), list(text)]


def feed(splitter, pieces):
    return zip(*(splitter.add(piece, index == len(pieces)) for index, piece in enumerate(pieces, 1)), strict=True)


def split_calls(parser, pieces, several=True):
    content, calls, _ = split(CallSplitter(TOOL_CALL_PARSERS[parser], TOOLS, several), pieces)
    return content, [(name, json.loads("".join(deltas))) for name, deltas in calls]


def split(splitter, pieces):
    """The content, each call's name and deltas, and whether one is broken."""
    content, calls = "", []
    for index, piece in enumerate(pieces, 1):
        for out in splitter.add(piece, index == len(pieces)):
            if isinstance(out, str):
                content += out
                continue
            calls += [(out.name, [])] if out.name else []
            assert out.number == len(calls) - 1
            calls[-1][1].append(out.arguments)
    return content, calls, splitter.has_broken_call


@pytest.mark.parametrize("parser", TWO_CALLS)
def test_two_tool_calls_split_at_every_position_give_the_same_calls(parser):
    content = "" if parser == "llama3_json" else "Let me see."
    for pieces in cuts(TWO_CALLS[parser]):
        assert split_calls(parser, pieces) == (content, [("weather", ARGUMENTS), ("time", {})])
        assert split_calls(parser, pieces, several=False) == (content, [("weather", ARGUMENTS)])


@pytest.mark.parametrize("parser", TWO_CALLS)
@pytest.mark.parametrize(
    "text",
    [
        "a < b \n<tool_",
        ' <tool_call>\n{"name": "time", "arguments": {\n</tool_call> and on ',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": {"a": NaN}}</tool_call>',
        '<tool_call>{"name": "time", "arguments": [1]}</tool_call>\n',
        "<tool_call>\n<function=weather>\n<parameter=zip>\n1\n</function>\n</tool_call>",
        "<tool_call>weather\n<arg_key>zip</arg_key>\n</tool_call>",
        "<tool_call>" + "</tool_call>" * 20,
        '{"name": "time", "parameters": {}} is how to call it',
        '{"name": "time", "age": 3}',
    ],
)
def test_what_is_no_call_comes_back_whole_as_content(parser, text):
    assert all(split_calls(parser, pieces) == (text, []) for pieces in cuts(text))


def cut_at(text, places):
    return [text[start:end] for start, end in pairwise([0, *sorted(places), None])]


@pytest.mark.parametrize("parser", TWO_CALLS)
@given(data=st.data())
def test_a_damaged_reply_is_read_the_same_however_it_is_cut_and_loses_nothing(parser, data):
    parts = re.split(r"(<[^>]*>|[{};])", TWO_CALLS[parser])
    for place in data.draw(st.lists(st.integers(0, len(parts) - 1), max_size=3)):
        parts[place] = data.draw(st.sampled_from(parts) | st.text(' \n<>"\\é', max_size=3))
    text = "".join(parts)
    content, calls = split_calls(parser, [text])
    pieces = cut_at(text, data.draw(st.sets(st.integers(0, len(text)))))
    streamed_content, _, is_broken = split(CallSplitter(TOOL_CALL_PARSERS[parser], TOOLS, True), pieces)
    assert streamed_content == content and (is_broken or split_calls(parser, pieces) == (content, calls))
    assert calls or content == text


@pytest.mark.parametrize("parser", TWO_CALLS)
@given(note=st.text(), days=st.integers(), places=st.sets(st.integers(0, 150)))
def test_any_arguments_come_back_as_they_were_written(parser, note, days, places):
    arguments = {"note": note, "days": days}
    call = json.dumps({"name": "weather", "arguments": arguments})
    text = {
        "llama3_json": call,
        "hermes": f"<tool_call>{call}</tool_call>",
        "gemma4": f'<|tool_call>call:weather{{note:<|"|>{note}<|"|>,days:{days}}}<tool_call|>',
        "mistral": f"[TOOL_CALLS]weather[ARGS]{json.dumps(arguments)}",
        "olmo3": f"<function_calls>weather({note=}, {days=})</function_calls>",
        "phi4_mini_json": f"functools[{call}]",
        "glm45": "<tool_call>weather"
        + "".join(f"<arg_key>{key}</arg_key><arg_value>{value}</arg_value>" for key, value in arguments.items())
        + "</tool_call>",
        "qwen3_coder": "<tool_call><function=weather>"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>" for key, value in arguments.items())
        + "</function></tool_call>",
    }[parser]
    assert split_calls(parser, cut_at(text, places)) == ("", [("weather", arguments)])


def test_a_good_call_after_a_malformed_one_is_found():
    bad = "<tool_call>{oops</tool_call>"
    for pieces in cuts(bad + '\n<tool_call>{"name": "time"}</tool_call> Done.'):
        assert split_calls("hermes", pieces) == (bad + "Done.", [("time", {})])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [("days", "None", None), ("days", "2.0", 2), ("days", "many", "many"), ("zip", '"1"', '"1"'), ("new", "[1]", [1])],
)
def test_an_argument_is_typed_by_its_schema(key, text, value):
    call = f"<tool_call>weather<arg_key>{key}</arg_key><arg_value>{text}</arg_value></tool_call>"
    assert repr(split_calls("glm45", [call])[1]) == repr([("weather", {key: value})])


@pytest.mark.parametrize(
    ("opened", "text", "reasoning", "answer"),
    [
        (False, "<think>\né <</th\n</think>\n\nSo </think>", "\né <</th\n", "So </think>"),
        (False, "\n<think></think>\n\n\nSo", "", "\nSo"),
        (True, "hm</think>So", "hm", "So"),
        (True, "cut short </thi", "cut short </thi", ""),
        (False, " <thin air <think>x</think>", "", " <thin air <think>x</think>"),
        (False, "<thi", "", "<thi"),
    ],
)
def test_reasoning_is_split_the_same_at_every_position(opened, text, reasoning, answer):
    for pieces in cuts(text):
        parts = feed(ReasoningSplitter(Thinking(b"<think>", b"</think>", (), opened)), pieces)
        assert list(map("".join, parts)) == [reasoning, answer]


def test_the_prompt_says_whether_the_section_is_open(tiny_model):
    tokenizer = Tokenizer(tiny_model, 256)
    parser = ReasoningParser("qwen3", tokenizer, read_vocabulary(tiny_model, VOCAB).token_bytes)

    def opened(find, text, budget=None):
        thinking = find(tokenizer.encode(text), budget)
        return thinking and thinking.opened

    assert opened(parser.for_new_turn, "assistant: <think>\n") is True
    assert opened(parser.for_new_turn, "assistant: <think>\n\n</think>\n\n") is None
    assert opened(parser.for_new_turn, "user: <think>?\nassistant:") is False
    assert opened(parser.for_continuation, "<think>Well, ") is True
    assert opened(parser.for_continuation, "<think>?</s>The sky") is None
    assert opened(parser.for_continuation, "user: What is the <think> tag, or `<think>`?\nassistant: It") is None
    assert opened(parser.for_continuation, "user: What is the <think> tag?\nassistant: <think>It") is True
    assert opened(parser.for_continuation, "Think first <think>\n") is True
    assert opened(parser.for_continuation, "The sky", budget=3) is False
    assert tokenizer.decode(parser.for_new_turn([1], 0).end_tokens) == "</think>"


@pytest.mark.parametrize(
    ("parser", "text", "arguments"),
    [
        ("mistral", '[TOOL_CALLS] [{"name": "time", "arguments": {"a": 1}, "id": "123456789"}]', {"a": 1}),
        (
            "gemma4",
            '<|tool_call>call:time{a b:{c:None},d:[<|"|>{x:"None"}<|"|>]}<tool_call|>',
            {"a b": {"c": None}, "d": ['{x:"None"}']},
        ),
        ("mistral", '[TOOL_CALLS]time[ARGS]{"a": ', None),
        ("gemma4", '<|tool_call>call:time{a:<|"|>b}<tool_call|>', None),
        ("olmo3", '<function_calls>time(a=open("x"))</function_calls>', None),
        ("olmo3", "<function_calls>time(a={1})</function_calls>", None),
        ("phi4_mini_json", "functools[0] is an error", None),
    ],
)
def test_other_spellings_are_read_and_what_is_no_call_stays_text(parser, text, arguments):
    for pieces in cuts(text):
        assert split_calls(parser, pieces) == ((text, []) if arguments is None else ("", [("time", arguments)]))
