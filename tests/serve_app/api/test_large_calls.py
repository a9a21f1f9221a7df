"""Calls that are large, and must cost the others little."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from outrider.serve_app.api import body_route
from outrider.serve_app.api.json_limits import MAX_KEYS
from outrider.serve_app.routing import rank_client
from outrider.serve_app.text.tokenizer import Tokenizer
from outrider.workers.sample import penalties
from tests.servers import bare_server, wait_until
from tests.tiny import VOCAB

COMPLETE = "/v1/completions"
SMALL = {"prompt": "a", "max_tokens": 2, "seed": 1}
ROUTES = [(COMPLETE, "prompt"), ("/v1/embeddings", "input")]


@pytest.fixture(scope="module")
def server(tiny_model):
    with bare_server(tiny_model, kv_cache_tokens=1024, cpu_threads=1) as server:
        yield server


def spy(monkeypatch, owner, name):
    """The arguments and the result of each call."""
    real = getattr(owner, name)
    calls = []

    def record(*arguments, **keywords):
        result = real(*arguments, **keywords)
        calls.append((arguments, result))
        return result

    monkeypatch.setattr(owner, name, record)
    return calls


@pytest.mark.parametrize(("path", "field"), ROUTES)
def test_a_call_is_refused_at_its_first_prompt_that_is_too_long(server, monkeypatch, path, field):
    calls = spy(monkeypatch, Tokenizer, "encode")
    status, body, _ = server.call(path, {field: ["short", *["word " * 1000] * 30]})
    assert (status, body["error"]["param"]) == (400, field)
    assert [len(tokens) for _, tokens in calls if tokens] == [6, 5001]


@pytest.mark.parametrize(("path", "field"), ROUTES)
def test_long_calls_leave_threads_for_short_ones(server, monkeypatch, path, field):
    def encode(tokenizer, text, *arguments, **keywords):
        if len(text) > 1000:
            entered.append(text)
            assert go_on.wait(60)
        return real(tokenizer, text, *arguments, **keywords)

    real = Tokenizer.encode
    entered = []
    go_on = threading.Event()
    monkeypatch.setattr(Tokenizer, "encode", encode)
    with ThreadPoolExecutor(33) as clients:  # more than asyncio's own pool ever has threads
        long_calls = [clients.submit(server.call, path, {field: ["word " * 1000] * 30}) for _ in range(33)]
        try:
            wait_until(lambda: len(entered) >= 4)
            assert server.call(COMPLETE, SMALL)[0] == 200
            assert len(entered) == 4
        finally:
            go_on.set()
    assert {call.result()[0] for call in long_calls} == {400}


def test_a_call_has_one_copy_of_what_its_prompts_share(server, monkeypatch):
    frames = spy(monkeypatch, rank_client, "frame")
    added = spy(monkeypatch, server.replicas[0].engine, "add")
    uploads = spy(monkeypatch, penalties, "upload")
    biases = {token: token % 7 for token in range(VOCAB)}
    fields = {"logit_bias": biases, "stop": ["the end"], "max_tokens": 4, "seed": 1, "return_token_ids": True}
    prompts = [f"prompt {number}" for number in range(8)]
    steps = server.replicas[0].engine.stats().steps
    together = server.call(COMPLETE, fields | {"prompt": prompts, "n": 2})[1]["choices"]

    assert [b"".join(frame for _, frame in frames).count(text) for text in (b"values", b"the end")] == [1, 1]
    requests = [arguments[0] for arguments, _ in added]
    assert len(requests) == 16 and len({id(one.sampling.penalties.logit_bias) for one in requests}) == 1
    server.wait_until_clean()
    assert sum(tensor.numel() for _, tensor in uploads) <= 2 * VOCAB * (server.replicas[0].engine.stats().steps - steps)
    for prompt, choice in zip(prompts, together[::2], strict=True):
        other = server.call(COMPLETE, fields | {"prompt": prompt, "logit_bias": {5: 100}})[1]["choices"][0]
        alone = server.call(COMPLETE, fields | {"prompt": prompt})[1]["choices"][0]
        assert (alone["token_ids"], other["token_ids"]) == (choice["token_ids"], [5] * 4)


def test_others_are_served_while_a_body_of_the_most_keys_is_read(server, monkeypatch):
    def to_dict(pairs):
        beside.append(server.client.with_options(timeout=20).completions.create(model="tiny", **SMALL))
        return real(pairs)

    real = body_route._to_dict
    beside = []
    monkeypatch.setattr(body_route, "_to_dict", to_dict)
    unknown = dict.fromkeys(map(str, range(MAX_KEYS - len(SMALL))), 0)
    [choice] = server.call(COMPLETE, unknown | SMALL)[1]["choices"]
    assert [reply.choices[0].text for reply in beside] == [choice["text"]]


@pytest.mark.parametrize("mistake", [b'"n": "two"}', b'"mirostat": 1}', b'"stop": [["a"]]}', b'"n": }'])
def test_a_mistake_in_a_large_body_gets_the_same_error(server, mistake):
    def error(unknown_keys):
        start = json.dumps(dict.fromkeys(map(str, range(unknown_keys)), 0) | SMALL).encode()
        return server.call(COMPLETE, start[:-1] + b", " + mistake)[:2]

    assert error(40_000) == error(20_000) == error(0) and error(0)[0] == 400
