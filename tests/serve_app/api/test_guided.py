"""Grammars and thinking budgets with the engine applying them."""

import json
import re

import pydantic
import pytest

from outrider import LLM, SamplingParams
from tests.servers import bare_server
from tests.tiny import SMOLLM, TOOL_TEMPLATE

HELLO = [{"role": "user", "content": "hello"}]
THINK = {"enable_thinking": True}
ALWAYS_DRAFT = {"adaptive": False, "num_speculative_tokens": 8}


class Light(pydantic.BaseModel, extra="forbid"):
    switched_on: bool
    brightness: int = pydantic.Field(ge=0, le=9)


@pytest.fixture(scope="module")
def server(tiny_model):
    options = {"chat_template": TOOL_TEMPLATE, "reasoning_parser": "qwen3", "speculative_config": ALWAYS_DRAFT}
    with bare_server(tiny_model, **options) as server:
        yield server
        server.wait_until_clean()


def chat(server, **fields):
    fields = {"seed": 1, "chat_template_kwargs": {"enable_thinking": False}, "return_token_ids": True} | fields
    return server.client.chat.completions.create(model="tiny", messages=HELLO, logprobs=True, extra_body=fields)


@pytest.mark.parametrize("thinking", [{}, {"chat_template_kwargs": THINK, "thinking_token_budget": 5}])
@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"json": Light.model_json_schema()}, r'\{\s*"switched_on"\s*:\s*\w+\s*,\s*"brightness"\s*:\s*\d\s*\}'),
        ({"regex": r"(id-[ab]{2};){6}"}, r"(id-[ab]{2};){6}"),
        ({"choice": ["certainly", "by no means"]}, "certainly|by no means"),
    ],
)
def test_a_guided_reply_is_valid_and_equals_plain(server, structure, pattern, thinking):
    fast, plain = (chat(server, structured_outputs=structure, speculation=on, **thinking) for on in (True, False))
    assert fast.choices == plain.choices and fast.choices[0].finish_reason == "stop"
    assert re.fullmatch(pattern, fast.choices[0].message.content)
    assert fast.metrics["accepted_tokens"] > 0


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_budget_ends_the_reasoning_and_the_answer_goes_on(server, budget):
    fields = {"chat_template_kwargs": THINK, "thinking_token_budget": budget, "max_tokens": 30, "ignore_eos": True}
    fast, plain = (chat(server, speculation=on, **fields) for on in (True, False))
    assert fast.choices == plain.choices and fast.choices[0].message.content
    assert fast.usage.completion_tokens_details.reasoning_tokens == budget
    ending = fast.choices[0].token_ids[max(0, budget - 1) : budget + 8]
    assert server.call("/detokenize", {"tokens": ending})[1]["prompt"] == "\n" * bool(budget) + "</think>"


def test_ignore_eos_pads_a_complete_answer(server):
    reply = chat(server, guided_choice=["yes"], ignore_eos=True, max_tokens=9)
    assert (reply.choices[0].message.content, reply.usage.completion_tokens) == ("yes", 9)


def test_each_sample_of_a_named_tool_is_a_valid_call(server):
    tool = {"type": "function", "function": {"name": "light", "parameters": Light.model_json_schema()}}
    for choice in chat(server, tools=[tool], tool_choice=tool, n=3).choices:
        assert choice.finish_reason == "tool_calls"
        assert Light.model_validate_json(choice.message.tool_calls[0].function.arguments).brightness < 10


def test_smollm_thinks_within_its_budget_and_then_fills_a_schema():
    llm = LLM(SMOLLM, reasoning_parser="deepseek_r1", max_model_len=256, speculative_config=ALWAYS_DRAFT)
    prompt = "<|im_start|>user\nDescribe a lamp in JSON.<|im_end|>\n<|im_start|>assistant\n<think>\n"
    fields = {"temperature": 0, "structured_outputs": {"json": Light.model_json_schema()}, "thinking_token_budget": 6}
    params = [SamplingParams(speculation=on, **fields) for on in (True, False)]
    fast, plain = (result.outputs[0] for result in llm.generate([prompt] * 2, params))
    assert fast.token_ids == plain.token_ids and fast.reasoning
    assert list(json.loads(fast.text)) == ["switched_on", "brightness"]
    assert 0 < fast.metrics.accepted_tokens < fast.metrics.draft_tokens
