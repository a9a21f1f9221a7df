"""The fields of vLLM, SGLang and llama.cpp: honoured, or refused unless they change nothing."""

import pytest
import transformers

from outrider import LLM, SamplingParams
from tests.servers import bare_server

CHAT = "/v1/chat/completions"
COMPLETE = "/v1/completions"
EMBED = "/v1/embeddings"
HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"type": "object", "properties": {"a": {"type": "null"}}, "required": ["a"], "additionalProperties": False}
LONG = "The first words. " + "More words. " * 8000 + "The last words."


@pytest.fixture(scope="module")
def server(tiny_model):
    with bare_server(tiny_model, kv_cache_tokens=1024, cpu_threads=1, reasoning_parser="qwen3") as server:
        yield server


def replies(server, **fields):
    body = {"prompt": "<think>" if "budget" in str(fields) else "abc", "seed": 1, "return_token_ids": True}
    status, reply, _ = server.call(COMPLETE, body | fields)
    assert status == 200, reply
    return [choice["token_ids"] for choice in reply["choices"]]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"grammar": 'root ::= "a" [0-9]'}, {"guided_grammar": 'root ::= "a" [0-9]'}),
        ({"ebnf": 'root ::= "b"', "regex": ""}, {"guided_grammar": 'root ::= "b"'}),
        ({"regex": "c+"}, {"guided_regex": "c+"}),
        ({"json_schema": SCHEMA, "grammar": ""}, {"guided_json": SCHEMA}),
        ({"json_schema": '{"type": "null"}'}, {"guided_json": {"type": "null"}}),
        ({"json_schema": {}}, {"guided_json": {}}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, {"guided_json": SCHEMA}),
        ({"n_predict": 3, "max_tokens": 5}, {"max_tokens": 3}),
        ({"n_predict": -1, "ignore_eos": True}, {"max_tokens": 252, "ignore_eos": True}),
        ({"n_cmpl": 2}, {"n": 2}),
        ({"repeat_penalty": 0.2, "repeat_last_n": 64}, {"repetition_penalty": 0.2}),
        ({"reasoning_budget_tokens": 2}, {"thinking_token_budget": 2}),
        (
            {"max_tokens": 3.0, "speculation": 2.0, "stop_token_ids": [1.0], "prompt": [5.0]},
            {"max_tokens": 3, "prompt": [5]},
        ),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_another_name_means_the_same_as_ours(server, theirs, ours):
    assert replies(server, **theirs) == replies(server, **ours) != replies(server)


@pytest.mark.parametrize(
    "fields",
    [
        {"mirostat": 2},
        {"typical_p": 0.9},
        {"dry_multiplier": 0.8},
        {"n_probs": 3},
        {"lora": [{"id": 0, "scale": 1}]},
        {"samplers": ["min_p", "top_k", "top_p", "temperature"]},
        {"samplers": "kt"},
        {"repeat_last_n": 8, "presence_penalty": 1},
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"n_predict": 300},
        {"grammar": "root ::= ("},
        {"regex": "a", "guided_choice": ["a"]},
        {"stop_regex": "a+"},
        {"lora_path": "poet"},
        {"input_ids": [1]},
        {"separate_reasoning": False},
        {"truncate_prompt_tokens": 0},
        {"truncate_prompt_tokens": 257},
    ],
    ids=str,
)
def test_what_is_not_honoured_is_refused(server, fields):
    status, body, _ = server.call(CHAT, {"messages": HELLO} | fields)
    assert (status, body["error"]["param"]) == (400, next(iter(fields)))


def test_the_defaults_that_their_clients_send_change_nothing(server):
    defaults = {
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        **dict.fromkeys(("mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability", "repeat_last_n"), 0.0),
        **dict.fromkeys(("typical_p", "repeat_penalty", "dynatemp_exponent"), 1.0),
        **dict.fromkeys(("cache_prompt", "timings_per_token", "return_progress", "separate_reasoning"), True),
        **dict.fromkeys(("top_n_sigma", "dry_penalty_last_n", "id_slot"), -1),
        "mirostat_tau": 5.0,
        "xtc_threshold": 0.1,
        "reasoning_format": "auto",
        "grammar": "",
        "json_schema": {},
        "lora": [],
    }
    assert replies(server, **defaults) == replies(server, samplers="edskypmxt") == replies(server)


@pytest.mark.parametrize(("side", "fields"), [("left", {}), ("right", {"truncation_side": "right"})])
def test_a_prompt_is_truncated_as_transformers_does_it(server, tiny_model, side, fields):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model, truncation_side=side)
    ids = tokenizer.encode(LONG, truncation=True, max_length=20)
    fields = fields | {"truncate_prompt_tokens": 20}
    assert replies(server, prompt=LONG, **fields) == replies(server, prompt=ids)
    [echoed] = server.call(COMPLETE, fields | {"prompt": LONG, "echo": True, "max_tokens": 0})[1]["choices"]
    assert echoed["text"] == tokenizer.decode(ids)
    many = list(range(200)) * 2
    assert replies(server, prompt=many, **fields) == replies(server, prompt=many[-20:] if side == "left" else many[:20])


def test_truncating_to_minus_one_leaves_room_for_the_reply(server):
    body = {"messages": [{"role": "user", "content": LONG}], "truncate_prompt_tokens": -1, "max_tokens": 6}
    assert server.call(CHAT, body)[1]["usage"]["prompt_tokens"] == 250


def test_an_embedding_keeps_the_start_and_llm_truncates_alike(server, tiny_model):
    ids = transformers.AutoTokenizer.from_pretrained(tiny_model).encode(LONG, truncation=True, max_length=64)
    cut = server.call(EMBED, {"input": LONG, "truncate_prompt_tokens": 64})[1]
    assert cut == server.call(EMBED, {"input": ids})[1]
    assert server.call(EMBED, {"input": LONG, "truncate_prompt_tokens": 256})[1]["usage"]["prompt_tokens"] == 255
    llm = LLM(tiny_model, kv_cache_tokens=1024, cpu_threads=1)
    assert llm.embed(LONG, truncate_prompt_tokens=64) == llm.embed(ids)
    params = SamplingParams(max_tokens=1, truncate_prompt_tokens=11)
    results = [*llm.generate(LONG, params), *llm.chat([{"role": "user", "content": LONG}], params)]
    decode = transformers.AutoTokenizer.from_pretrained(tiny_model).decode
    assert [decode(one.prompt_token_ids) for one in results] == ["<s>ast words.", "\nassistant:"]
