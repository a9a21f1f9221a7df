"""In every format of calls: grammars that enforce a schema, and arguments that stream."""

import json
import random
from enum import Enum
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from outrider.serve_app.generation.request import GenerationRequest, Messages, ToolDefinition
from outrider.serve_app.generation.tool_use import plan_tool_use
from outrider.serve_app.text.grammars import grammar_for
from outrider.serve_app.text.harmony import HarmonySplitter
from outrider.serve_app.text.tools.mistral import OLDER_MISTRAL
from outrider.serve_app.text.tools.parsers import TOOL_CALL_PARSERS
from outrider.serve_app.text.tools.splitter import CallSplitter
from outrider.workers.core.params import SamplingParams
from tests.serve_app.text.test_splitters import TOOLS, cuts, split, split_calls

PARSERS = {name: parser for name, parser in TOOL_CALL_PARSERS.items() if name not in ("granite4", "qwen3_xml")}
PARSERS["older mistral"] = OLDER_MISTRAL
EVERY_FORMAT = pytest.mark.parametrize("name", PARSERS)
BYTES = LLTokenizer("byte")
CODE = 'def f(a):\n    return {"é": [a, \'😀\', "\\n"]}  # </parameter> <\n' * 12


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Spot(pydantic.BaseModel, extra="forbid"):
    x: Annotated[int, pydantic.Field(ge=0, le=9)]


class Edit(pydantic.BaseModel, extra="forbid"):
    path: str
    line: Annotated[int, pydantic.Field(ge=1, le=99)]
    code: Annotated[str, pydantic.Field(pattern="^[0-9]{2}$")] = "00"
    colour: Colour = Colour.RED
    note: str | None = None
    spots: Annotated[list[Spot], pydantic.Field(max_length=2)] = []


STRICT = [ToolDefinition("edit", "", Edit.model_json_schema(), True), ToolDefinition("time", "", {}, True)]
LOOSE = ToolDefinition("weather", "", TOOLS["weather"])


def plan(name, choice, tools=STRICT, answer=None):
    request = GenerationRequest(input=Messages([]), params=SamplingParams(), tools=tools, tool_choice=choice)
    tool_use, grammar = plan_tool_use(request, PARSERS[name], answer)
    assert not LLMatcher.validate_grammar(grammar.lark), LLMatcher.validate_grammar(grammar.lark)
    return tool_use, grammar.lark


def written(name, *calls):
    if name != "openai":
        return PARSERS[name].write(calls)
    [(tool, arguments)] = calls
    return f"<|channel|>commentary to=functions.{tool} <|constrain|>json<|message|>{json.dumps(arguments)}"


def allows(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def read(name, splitter, pieces):
    if name == "openai":
        harmony = HarmonySplitter()
        pieces = [harmony.add(piece, index == len(pieces))[1] for index, piece in enumerate(pieces, 1)]
    return split(splitter, pieces)


def wander(grammar, rng):
    """A random text that the grammar allows. Free text soon gets what would end it."""
    matcher, text = LLMatcher(BYTES, grammar, log_level=0), b""
    endings = [b'"', b'<|"|>', b"\n</parameter>\n", b"</arg_value>\n"]
    while not (matcher.is_accepting() and rng.random() < 0.7):
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:256]) if bias]
        if not allowed:
            break
        piece = bytes([rng.choice(allowed)])
        if len(allowed) > 90:
            piece = rng.choice([b"a", b"7", b" ", *endings])
            piece = piece[: matcher.validate_tokens(list(piece))]
        assert matcher.consume_tokens(list(piece))
        text += piece
    return text.decode()


@EVERY_FORMAT
def test_whatever_a_forced_grammar_allows_is_a_valid_call(name):
    tool_use, grammar = plan(name, "required")
    keys = set()
    for seed in range(25):
        text = wander(grammar, random.Random(seed))
        content, calls, _ = read(name, tool_use.new_splitter(), [text])
        assert calls and not content, text
        for tool, [arguments] in calls:
            schema = STRICT[0].parameters if tool == "edit" else {"const": {}}
            jsonschema.validate(json.loads(arguments), schema)
            keys |= json.loads(arguments).keys()
    assert len(keys) > 4


@EVERY_FORMAT
def test_under_auto_text_is_free_and_a_strict_call_is_not(name):
    _, grammar = plan(name, "auto", [*STRICT, LOOSE])
    before = {"llama3_json": "", "openai": "<|channel|>commentary<|message|>Wait.<|end|>"}.get(name, "Let me see. ")
    good = dict(
        sorted({"path": "a.py", "line": 3}.items()) if PARSERS[name].sorts_arguments else {"path": "a", "line": 3}
    )
    assert allows(grammar, "<|channel|>final<|message|>" * (name == "openai") + "Just {text}.")
    assert allows(grammar, before + written(name, ("edit", good)))
    assert allows(grammar, before + written(name, ("weather", {"any": "thing", "else": 1})))
    for bad in (good | {"line": 100}, good | {"more": 1}, {"path": "a"}):
        assert not allows(grammar, before + written(name, ("edit", bad)))
    assert not allows(grammar, before + written(name, ("unknown", {})))


@EVERY_FORMAT
def test_a_typed_answer_or_a_call(name):
    tool_use, grammar = plan(name, "auto", answer=grammar_for({"json": Spot.model_json_schema()}))
    answer = "<|channel|>final<|message|>" * (name == "openai") + '{"x": 1}'
    assert allows(grammar, answer) and allows(grammar, written(name, ("time", {}))) and not allows(grammar, "Hello")
    assert read(name, tool_use.new_splitter(), list(answer))[:2] == ('{"x": 1}', [])


@EVERY_FORMAT
def test_long_arguments_come_as_they_are_written(name):
    arguments = {"days": 3, "note": CODE, "zip": "1"}
    calls = [("time", {}), ("weather", arguments)][name == "openai" :]
    text = written(name, *calls)
    content, found, is_broken = read(name, CallSplitter(PARSERS[name], TOOLS, True), list(text))
    assert [(tool, json.loads("".join(deltas))) for tool, deltas in found] == calls and not (content or is_broken)
    assert len(found[-1][1]) > 20 and len(found[-1][1][-1]) < len(CODE) / 3

    content, found, is_broken = read(name, CallSplitter(PARSERS[name], TOOLS, True), list(text[:-200]))
    assert is_broken and found[-1][0] == "weather" and "def f(a)" in content


def test_qwen3_coder_may_forget_its_opener():
    for pieces in cuts("Now.\n<function=time>\n</function>\n</tool_call>\nDone <function=other></function>"):
        assert split_calls("qwen3_coder", pieces) == ("Now.Done <function=other></function>", [("time", {})])
    _, grammar = plan("qwen3_coder", "auto")
    assert allows(grammar, "<function=time>\n</function>") and not allows(grammar, "<function=edit>\n</function>")


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [
        (dict[Literal["x"], int], {"x": 1}, {"y": 1}),
        (dict[Colour, int], {"blue": 1}, {"blue": "a"}),
        (Path, "a/b", 1),
        (bytes, "a", 1),
        (pydantic.SecretStr, "a", 1),
        (pydantic.UUID4, "9c5b94b1-35ad-49bb-b118-8e8fc24abf80", "a"),
        (set[int], [1, 2], ["a"]),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog"}, {}),
    ],
)
@pytest.mark.parametrize("name", ["hermes", "olmo3"])
def test_pydantics_schemas(name, kind, good, bad):
    schema = pydantic.create_model("Arguments", value=(kind, ...)).model_json_schema()
    _, grammar = plan(name, "required", [ToolDefinition("f", "", schema)])
    assert allows(grammar, written(name, ("f", {"value": good})))
    assert not allows(grammar, written(name, ("f", {"value": bad})))
