"""Embeddings, against transformers' hidden states."""

import json

import numpy as np
import pytest
import torch
import transformers

from outrider import LLM, SamplingParams
from tests.adapters import save_with_peft
from tests.ranks import Replica
from tests.servers import bare_server
from tests.tiny import BOS, Oracle, answers, engine_for, random_prompt, run_requests, save_model, save_tokenizer

PROMPTS = [random_prompt(length, length) for length in (1, 17, 100)]
SMALL = {"cpu_threads": 1, "max_num_batched_tokens": 32, "kv_cache_tokens": 1024}
ROUTE = "/v1/embeddings"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = save_model(folder := tmp_path_factory.mktemp("model"), "Qwen3")
    save_tokenizer(folder)
    return folder, model.model


@pytest.fixture(scope="module")
def server(saved):
    with bare_server(saved[0], **SMALL) as server:
        yield server


@torch.no_grad()
def pooled(model, prompts, mean=False, normalize=True, dimensions=None):
    states = [model(torch.tensor([prompt])).last_hidden_state[0, :, :dimensions] for prompt in prompts]
    vectors = torch.stack([one.mean(0) if mean else one[-1] for one in states])
    return pytest.approx((vectors / vectors.norm(dim=1, keepdim=True) if normalize else vectors).numpy(), abs=1e-4)


def save_modules(folder, pooling, *others):
    kinds = ("Transformer", "Pooling", *others)
    modules = [
        {"path": f"{at}_{kind}", "type": f"sentence_transformers.models.{kind}"} for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(pooling))


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}, {"dimensions": 7}], ids=str)
def test_with_the_openai_client(server, saved, options):
    reply = server.client.embeddings.create(model="tiny", input=PROMPTS, **options)
    assert np.array([one.embedding for one in reply.data]) == pooled(
        saved[1], PROMPTS, dimensions=options.get("dimensions")
    )
    assert [one.index for one in reply.data] == [0, 1, 2] and reply.usage.total_tokens == 118
    server.wait_until_clean()


def test_texts_and_no_normalising(server, saved):
    tokens = server.call("/tokenize", {"prompt": "né"})[1]["tokens"]
    for given in ("né", ["né"], tokens):
        [one] = server.call(ROUTE, {"input": given, "normalize": False})[1]["data"]
        assert tokens[0] == BOS and np.array([one["embedding"]]) == pooled(saved[1], [tokens], normalize=False)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ({"input": []}, "input: is empty"),
        ({"input": ["a", ""]}, "input: entry 1 is empty"),
        ({"input": ["a", "x" * 300]}, "input: entry 1 has 301 tokens"),
        ({"input": [999]}, "input: token ids must"),
        ({"input": ["a"] * 1025}, "at most 1024"),
        ({"input": "a", "dimensions": 49}, "dimensions: must be a whole number from 1 to 48"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 257}, "truncate_prompt_tokens: must not be above the context"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens: leaves no room"),
        ({"input": "a", "embd_normalize": 1}, "embd_normalize: is not supported"),
    ],
)
def test_refusals(server, body, problem):
    status, reply, _ = server.call(ROUTE, body)
    assert status == 400 and problem in reply["error"]["message"]


def test_a_mean_has_the_same_bits_in_any_batch_beside_any_drafts(saved):
    def requests_for(engine):
        writing = engine.input_processor.requests(random_prompt(20), SamplingParams(seed=1, max_tokens=60, logprobs=1))
        return writing + [
            engine.input_processor.embedding_request(one, SamplingParams(), mean=True) for one in PROMPTS * 2
        ]

    plain, oracle = engine_for(saved[0], speculation={"method": "none"}), Oracle()
    expected = run_requests(plain, requests_for(plain))
    oracle.learn([(random_prompt(20),)], expected[:1])
    engine = engine_for(saved[0], oracle, max_num_batched_tokens=9)
    replies = run_requests(engine, requests_for(engine), preempt_every=7)
    assert answers(replies) == answers(expected) and replies[0].finish.metrics.accepted_tokens
    assert [one.scores for one in replies] == [one.scores for one in expected] and engine.stats().preemptions
    assert all(one.finish.metrics.steps == 1 for one in replies[1:])

    [split] = Replica(saved[0], tensor_parallel_size=2).engines
    *_, last = run_requests(split, requests_for(split))
    assert last.scores.state_sum == pytest.approx(expected[-1].scores.state_sum, abs=2**24 / 100)


def test_a_sentence_transformers_checkpoint_with_no_head_across_a_handoff(saved, tmp_path):
    saved[1].save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    save_modules(tmp_path, {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False})
    with bare_server(tmp_path, prefill_replicas=1, pd_min_prompt_tokens=10, **SMALL) as server:
        for _ in range(2):  # a cached prefix must not drop out of the mean
            vectors = [one["embedding"] for one in server.call(ROUTE, {"input": PROMPTS})[1]["data"]]
            assert np.array(vectors) == pooled(saved[1], PROMPTS, mean=True, normalize=False)
        assert server.transport.carried
        assert "gives only embeddings" in server.call("/v1/completions", {"prompt": "a"})[1]["error"]["message"]


def test_offline_with_other_pooling_and_an_adapter(saved, tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(saved[0]).save_pretrained(tmp_path)
    adapted = save_with_peft(saved[0], tmp_path / "a").base_model.model.model
    save_modules(tmp_path, {"pooling_mode": "cls"}, "Normalize")
    with pytest.raises(ValueError, match="it pools by cls"):
        LLM(tmp_path, **SMALL).embed(PROMPTS)
    llm = LLM(tmp_path, pooling="mean", lora_modules=[f"a={tmp_path / 'a'}"], **SMALL)
    assert np.array(llm.embed(PROMPTS, adapter="a")) == pooled(adapted, PROMPTS, mean=True)
    save_modules(tmp_path, {"pooling_mode": "lasttoken"}, "Dense")
    with pytest.raises(ValueError, match="its Dense module is not supported"):
        LLM(tmp_path, **SMALL).embed(PROMPTS)


def test_scores_and_ranks_are_cosines_of_the_embeddings(server):
    query, *documents = texts = ["a cat", "a dog", "a cat", "zzz zzz"]
    vectors = np.array([one["embedding"] for one in server.call(ROUTE, {"input": texts})[1]["data"]])
    cosines = vectors[1:] @ vectors[0]
    for body in {"text_1": query, "text_2": documents}, {"queries": [query] * 3, "documents": documents}:
        assert [one["score"] for one in server.call("/score", body)[1]["data"]] == pytest.approx(cosines, abs=1e-5)
    results = server.call("/v2/rerank", {"query": query, "documents": documents, "top_n": 2})[1]["results"]
    assert [one["index"] for one in results] == np.argsort(-cosines)[:2].tolist()
    assert results[0] == {"index": 1, "document": {"text": query}, "relevance_score": pytest.approx(1, abs=1e-5)}
    assert server.call("/v1/score", {"queries": texts[:2], "documents": documents})[0] == 400
