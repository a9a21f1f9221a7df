"""What `outrider generate` makes of a line's fields."""

import json
import math

import pytest
from pydantic import model_validator

from outrider import LLM, SamplingParams
from outrider.serve_app.api.openai.schemas import CompletionRequest
from outrider.serve_app.jobs import input_lines
from outrider.serve_app.jobs.input_lines import LineReader
from outrider.workers.core.errors import CommandError
from tests.adapters import save_with_peft

HI = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "look"}}
SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 16}


def read(record, chat=False, pass_through=(), **flags):
    flags = {"max_tokens": 256} | flags
    reader = LineReader(model="base", adapters=["sql"], flags=flags, chat=chat, pass_through=pass_through)
    return reader.read("line 1", record)


@pytest.fixture
def generate(outrider, tiny_model, tmp_path):
    def run(records, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        small = [f"--{name}={value}" for name, value in SMALL.items()]
        code, printed, said = outrider("generate", tiny_model, "--input", tmp_path / "in.jsonl", *small, *flags)
        return code, [json.loads(line) for line in printed.splitlines()], said

    return run


def test_the_apis_fields_shape_the_answers(generate, tiny_model, tmp_path):
    save_with_peft(tiny_model, tmp_path / "sql", spread=1)
    template = "{{ mood }} {{ messages[0].content }}"
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": [7]}}}
    records = [
        {"prompt": "abc", "guided_choice": ["left", "right"]},
        {"messages": HI, "response_format": schema, "max_tokens": 200},
        {"messages": HI, "chat_template_kwargs": {"mood": "cross"}, "return_token_ids": True},
        {"prompt": "abc", "add_special_tokens": False, "max_completion_tokens": 3, "return_token_ids": True},
        {"prompt": "abc", "model": "sql", "return_token_ids": True},
    ]
    adapter = f"sql={tmp_path / 'sql'}"
    flags = ["--temperature", 0, "--max-tokens", 8, "--chat-template", template, "--lora-modules", adapter]
    code, results, said = generate(records, *flags)
    assert code == 0, said
    choice, structured, *others = (result["outputs"][0] for result in results)
    assert choice["text"] in ("left", "right")
    assert json.loads(structured["text"]) == [7]

    llm = LLM(tiny_model, chat_template=template, lora_modules=[adapter], **SMALL)
    expected = [
        *llm.chat(HI, SamplingParams(temperature=0, max_tokens=8), chat_template_kwargs={"mood": "cross"}),
        *llm.generate([64, 65, 66], SamplingParams(temperature=0, max_tokens=3)),
        *llm.generate("abc", SamplingParams(temperature=0, max_tokens=8, adapter="sql")),
    ]
    assert [output["token_ids"] for output in others] == [one.outputs[0].token_ids for one in expected]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"tools": [TOOL]}, "tools: is not supported"), ({"guided_regex": "("}, "guided_regex: ")],
)
def test_a_refusal_comes_before_any_answer(generate, fields, reason):
    code, results, said = generate([{"prompt": "fine"}, {"messages": HI} | fields])
    assert (code, results) == (1, [])
    assert f"in.jsonl, line 2: {reason}" in said


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": HI, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HI, "continue_final_message": True}, "continue_final_message"),
        ({"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": 3}]}, r"messages\[0\].content"),
        ({"prompt": "a", "tools": [TOOL]}, "tools"),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        ({"prompt": "a", "echo": True}, "echo"),
        ({"prompt": "a", "stream": True}, "stream"),
        ({"prompt": "a", "task_id": "support"}, "task_id"),
        ({"prompt": "a", "return_token_sources": True}, "return_token_sources"),
        ({"prompt": "a", "logits_processors": ["mine"]}, "logits_processors"),
        ({"prompt": "a", "model": "another"}, "model"),
        ({"prompt": "a", "model": "sql", "adapter": "legal"}, "model"),
        ({"prompt": "a", "max_tokens": 0, "return_loss": True}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 20.5}, "max_tokens"),
        ({"prompt": ["a", "b"]}, "prompt"),
    ],
)
def test_a_field_that_would_not_be_honoured_is_refused_by_name(record, field):
    with pytest.raises(CommandError, match=f"^line 1: {field}: "):
        read(record)


def test_a_field_that_the_api_gains_is_honoured_or_refused(monkeypatch):
    class Later(CompletionRequest):
        heat: float | None = None
        colour: str | None = None

        @model_validator(mode="after")
        def _take_the_other_name(self):
            self.temperature = self.heat
            return self

    monkeypatch.setattr(input_lines, "CompletionRequest", Later)
    assert read({"prompt": "a", "heat": 2}).params.temperature == 2
    with pytest.raises(CommandError, match="colour: is not supported"):
        read({"prompt": "a", "colour": "red"})


@pytest.mark.parametrize("question", [{"prompt": "a"}, {"prompt": [1, 2]}, {"messages": HI}])
def test_fields_as_sampling_params_spells_them(question):
    fields = {"logprobs": 2, "prediction": "b", "adapter": "sql", "min_tokens": 30, "stop": ["."], "speculation": 3}
    fields |= {"structured_outputs": {"regex": "a+"}, "return_logits": [1], "thinking_token_budget": 5, "seed": 1}
    line = read(question | fields | {"logit_bias": {"7": 1}}, seed=9, top_k=4)
    assert line.params == SamplingParams(**fields, logit_bias={7: 1}, max_tokens=256, top_k=4)


def test_a_chats_logprobs_as_the_api_spells_them():
    assert read({"messages": HI, "logprobs": True, "top_logprobs": 3}).params.logprobs == 3


def test_values_that_change_nothing_and_own_columns_are_taken():
    neutral = {"model": "base", "stream": False, "tools": [], "response_format": {"type": "text"}, "best_of": 1}
    own = {"id": 3, "label": "cat", "loss": "mine", "task_id": "HumanEval/0", "temperature": "warm"}
    line = read({"prompt": "hi"} | neutral | own, chat=True, pass_through=["task_id", "temperature"])
    assert line.messages == HI
    assert line.params == read({"prompt": "hi"}).params
    assert own.items() <= line.record.items()


def test_a_template_sees_past_calls_as_in_the_server_and_keys_of_its_own(generate):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    template = "{{ raise_exception(messages[0].thinking ~ messages[0].tool_calls[0].function.arguments.at) }}"
    messages = [{"role": "assistant", "tool_calls": [call], "thinking": "saw "}]
    _, _, said = generate([{"messages": messages}], "--chat-template", template)
    assert "saw 1" in said


@pytest.mark.parametrize(
    ("key", "asking"),
    [
        ("outputs", {}),
        ("loss", {"return_loss": True}),
        ("logits", {"return_logits": [1]}),
        ("hidden_state", {"return_hidden_states": True}),
    ],
)
def test_a_result_never_overwrites_a_column(key, asking):
    with pytest.raises(CommandError, match=f"line 1 has a key `{key}`"):
        read({"prompt": "a", key: "mine"} | asking, pass_through=[key])


@pytest.mark.parametrize("missing", [None, math.nan])
def test_a_table_as_pandas_writes_it(generate, missing):
    columns = ["prompt", "messages", "max_tokens", "seed", "thinking_token_budget", "speculation", "logprobs"]
    columns += ["ignore_eos", "return_loss", "prompt_logprobs", "response_format", "tools", "outputs"]
    plain = [
        {"prompt": "abc", "max_tokens": 20, "seed": 1, "speculation": 2, "ignore_eos": True, "prompt_logprobs": 0},
        {"messages": HI, "logprobs": 1},
    ]
    floats = [{key: float(one) if isinstance(one, int) else one for key, one in row.items()} for row in plain]
    table = [dict.fromkeys(columns, missing) | row for row in floats]
    code, results, said = generate(plain + table, "--max-tokens", 5, "--seed", 2, "--device", "cpu")
    assert code == 0, said
    assert [result["outputs"] for result in results[2:]] == [result["outputs"] for result in results[:2]]
    assert results[2]["prompt_logprobs"] == results[0]["prompt_logprobs"]
    assert "loss" not in results[2]
