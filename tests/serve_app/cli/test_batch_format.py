"""Files in OpenAI's Batch format, against what a server answers and what the SDKs parse."""

import json

import pytest
from anthropic.types import Message
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from tests.servers import bare_server

HI = [{"role": "user", "content": "hi"}]
SMALL = {"kv_cache_tokens": 512, "max_num_batched_tokens": 16}
ROUTES = {  # a body, the SDK's type of the reply, and its key that holds the answer
    "/v1/chat/completions": ({"messages": HI, "max_tokens": 9, "n": 2, "logprobs": True}, ChatCompletion, "choices"),
    "/v1/completions": ({"prompt": ["a", "b"], "max_tokens": 9}, Completion, "choices"),
    "/v1/responses": ({"input": "hi", "max_output_tokens": 9}, Response, "usage"),
    "/v1/messages": ({"messages": HI, "max_tokens": 9}, Message, "content"),
    "/v1/embeddings": ({"input": ["a", "b"]}, CreateEmbeddingResponse, "data"),
    "/v1/score": ({"text_1": "a", "text_2": ["b", "c"]}, None, "data"),
    "/v1/rerank": ({"query": "a", "documents": ["b", "c"]}, None, "results"),
}


def line(url, body, **others):
    return json.dumps({"custom_id": f"for {url}", "method": "POST", "url": url, "body": body} | others)


@pytest.fixture
def generate(outrider, tiny_model, tmp_path):
    def run(lines, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        small = [f"--{name}={value}" for name, value in SMALL.items()]
        code, printed, said = outrider("generate", tiny_model, "--input", tmp_path / "in.jsonl", *small, *flags)
        return code, [json.loads(result) for result in printed.splitlines()], said

    return run


def test_every_route_answers_as_the_server_does(generate, tiny_model):
    lines = [line(url, body | {"model": "tiny", "stream": True}) for url, (body, _, _) in ROUTES.items()]
    # Lines are prepared side by side, so which of them would find another's prompt in the cache is a race.
    code, results, said = generate(
        lines, "--served-model-name", "tiny", "--temperature", 0, "--no-enable-prefix-caching"
    )
    assert code == 0 and "7 answered, 0 failed" in said
    with bare_server(tiny_model, enable_prefix_caching=False, **SMALL) as server:
        for result, (url, (body, kind, key)) in zip(results, ROUTES.items(), strict=True):
            assert list(result) == ["id", "custom_id", "response", "error"]
            assert (result["custom_id"], result["response"]["status_code"], result["error"]) == (
                f"for {url}",
                200,
                None,
            )
            reply = result["response"]["body"]
            assert reply[key] == server.call(url, body | {"model": "tiny", "temperature": 0})[1][key]
            assert kind is None or kind.model_validate(reply).usage


def test_each_bad_request_gets_its_error_in_the_same_format(generate):
    chat = "/v1/chat/completions"
    lines = [
        '{"custom_id": "cut", "body": {"mess',
        line(chat, {"messages": [{"role": "user", "content": "x" * 300}]}),
        line("/v1/messages", {"messages": HI}),
        line("/v1/load_lora_adapter", {}),
        line(chat, {"messages": HI}, method="GET"),
        line(chat, "text"),
        '{"custom_id": "no body"}',
        line(chat, {"messages": HI, "ignore_eos": True, "model": "gpt-4o"}),
        line("/v1/completions", {"prompt": "a", "ignore_eos": True}),
    ]
    code, (*failed, chatted, completed), said = generate(lines, "--served-model-name", "*", "--max-tokens", 20)
    assert code == 1 and "2 answered, 7 failed" in said and "40 completion tokens" in said
    reasons = ["not valid JSON", "context length", "max_tokens", "url: must be", "method: ", "body: ", "needs one of"]
    for result, reason in zip(failed, reasons, strict=True):
        assert reason in result["error"]["message"]
    assert [result["response"] and result["response"]["status_code"] for result in failed[:4]] == [None, 400, 400, None]
    assert (failed[1]["error"]["code"], failed[6]["custom_id"]) == ("context_length_exceeded", "no body")
    assert [one["response"]["body"]["usage"]["completion_tokens"] for one in (chatted, completed)] == [20, 20]
