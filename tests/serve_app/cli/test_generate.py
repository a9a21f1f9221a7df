"""What `outrider generate` makes of a line's fields."""

import json
import math
from dataclasses import replace

import pytest

from outrider import LLM, SamplingParams
from outrider.serve_app.jobs.input_lines import LineError, LineReader
from outrider.serve_app.jobs.records import Record
from outrider.serve_app.settings.options import read_options
from tests.adapters import save_with_peft

HI = [{"role": "user", "content": "hi"}]
TOOL = {"type": "function", "function": {"name": "look", "parameters": {"const": {"at": 1}}}}
SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 16}


def read(record, chat=False, pass_through=(), **flags):
    """The request that a line makes."""
    config = read_options({"model": "base", "lora_modules": ["sql=folder", "legal=folder"]})
    reader = LineReader(config=config, flags={"max_tokens": 256} | flags, chat=chat, pass_through=pass_through)
    line = reader.read(Record("line 1", record))
    request = line.to_request(None, [])
    return replace(request, params=replace(request.params, adapter=line.adapter))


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


def test_a_line_takes_tools_prefills_echoes_and_system_prompts(generate, tmp_path):
    (tmp_path / "tasks.yaml").write_text("tasks:\n  brief: 'Be brief. '")
    records = [
        {"messages": HI, "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 120},
        {"messages": [*HI, {"role": "assistant", "content": "so"}], "continue_final_message": True},
        {"prompt": ["ab", "cd"], "echo": True, "stream": True, "return_token_sources": True},
        {"prompt": "ab", "task_id": "brief", "echo": True, "max_tokens": 0, "return_loss": True},
    ]
    records[1]["add_generation_prompt"] = False
    template = "{% if tools %}<tool_call>{{ tools[0].function.name }}{% endif %}"
    template += "{% for m in messages %}{{ m.content }}.{% endfor %}"
    flags = ["--system-prompts", tmp_path / "tasks.yaml", "--chat-template", template, "--tool-call-parser", "hermes"]
    code, (called, continued, echoed, scored), said = generate(records, "--max-tokens", 3, "--seed", 1, *flags)
    assert code == 0, said
    [call] = called["outputs"][0]["tool_calls"]
    assert called["outputs"][0]["finish_reason"] == "tool_calls"
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("look", {"at": 1})
    assert continued["usage"]["prompt_tokens"] == len("hi.so")
    assert [(one["text"][:2], one["token_sources"][0]) for one in echoed["outputs"]] == [
        ("ab", "target"),
        ("cd", "target"),
    ]
    assert (scored["outputs"][0]["text"], len(scored["loss"]["per_token"])) == ("Be brief. ab", 12)
    assert scored["usage"] == {"prompt_tokens": 13, "completion_tokens": 0, "total_tokens": 13}


def test_a_line_that_cannot_be_answered_gets_its_own_error(outrider, tiny_model, tmp_path):
    bad = {
        "{": "not valid JSON",
        "[1]": "must be a JSON object",
        '{"text": "x"}': "needs one of",
        '{"prompt": "x", "stop": 3}': "stop: must be",
        '{"prompt": "x", "guided_regex": "("}': "guided_regex: ",
        '{"conversations": []}': "no turn by the user",
        json.dumps({"id": 7, "prompt": "x" * 300}): "maximum context length",
    }
    (tmp_path / "in.jsonl").write_text("\n".join([*bad, '{"prompt": "fine", "max_tokens": 2, "ignore_eos": true}']))
    command = ["generate", tiny_model, "--input", tmp_path / "in.jsonl", "--output", tmp_path / "out", "--resume"]
    for _ in range(2):  # the second run only reads what the first wrote
        code, _, said = outrider(*command)
        assert code == 1 and "1 answered, 7 failed" in said and "in.jsonl, line 4: stop: must be" in said
    *failed, fine = map(json.loads, (tmp_path / "out").read_text().splitlines())
    for result, reason in zip(failed, bad.values(), strict=True):
        assert result["outputs"][0]["finish_reason"] == "error" and reason in result["outputs"][0]["error"]
    assert failed[-1]["id"] == 7
    assert fine["usage"] == {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}


@pytest.mark.parametrize(
    ("records", "reason"),
    [
        ([{"prompt": "a", "task_id": "HumanEval/0"}] * 2, "none of the 2 lines can be read"),
        ([{"prompt": "a"}, {"prompt": "a", "outputs": "mine"}], "line 2 has a key `outputs`"),
        ([{"custom_id": "1", "url": "/v1/completions", "body": {"model": "gpt-4o"}}], "--served-model-name '*'"),
    ],
)
def test_a_file_that_is_wrong_as_a_whole_loads_no_model(generate, records, reason):
    code, results, said = generate(records)
    assert (code, results) == (1, []) and reason in said and "Loading" not in said


def test_sharegpt_is_answered_after_the_users_last_turn_and_an_own_usage_is_kept(generate):
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "an old reply"}]
    _, (shared, plain), _ = generate([{"conversations": turns, "usage": "test"}, {"messages": HI}], "--temperature", 0)
    assert shared == {
        "conversations": turns,
        "usage": "test",
        "outputs": plain["outputs"],
        "outrider_usage": plain["usage"],
    }


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": [{"role": "user", "content": 3}]}, r"messages\[0\].content"),
        ({"prompt": "a", "tools": [TOOL]}, "tools"),
        ({"prompt": "a", "chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        ({"prompt": "a", "task_id": "support"}, "task_id"),
        ({"prompt": "a", "logits_processors": ["mine"]}, "logits_processors"),
        ({"prompt": "a", "model": "another"}, "model"),
        ({"prompt": "a", "model": "sql", "adapter": "legal"}, "model"),
        ({"prompt": "a", "max_tokens": 20.5}, "max_tokens"),
        ({"prompt": ["a", "b"], "return_loss": True}, "prompt"),
    ],
)
def test_a_field_that_would_not_be_honoured_is_refused_by_name(record, field):
    with pytest.raises(LineError, match=f"^{field}: "):
        read(record)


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
    assert line.input.messages == HI
    assert line.params == read({"prompt": "hi"}).params


def test_a_template_sees_past_calls_as_in_the_server_and_keys_of_its_own(generate):
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"at": 1}'}}
    template = "{{ raise_exception(messages[0].thinking ~ messages[0].tool_calls[0].function.arguments.at) }}"
    messages = [{"role": "assistant", "tool_calls": [call], "thinking": "saw "}]
    _, _, said = generate([{"messages": messages}], "--chat-template", template)
    assert "saw 1" in said


@pytest.mark.parametrize(
    ("key", "asking"),
    [
        ("loss", {"return_loss": True}),
        ("logits", {"return_logits": [1]}),
        ("hidden_state", {"return_hidden_states": True}),
    ],
)
def test_a_result_never_overwrites_a_column(key, asking):
    with pytest.raises(LineError, match=f"has a key `{key}`"):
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
