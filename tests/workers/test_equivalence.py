"""The first promise: one seed gives the same tokens and logprobs, bit for bit, however a request is run."""

from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from outrider import SamplingParams
from outrider.workers.checkpoint.checkpoint import Checkpoint
from tests.ranks import Replica
from tests.tiny import (
    LOOP,
    SMOLLM,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    cheap_drafts,
    config_for,
    edit_json,
    engine_for,
    random_prompt,
    run,
    save_model,
    save_tokenizer,
)
from tests.workers.layers.published import copy_of

PLAIN = {"speculation": {"method": "none"}, "enable_prefix_caching": False}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 5},
    {"temperature": 1.3, "top_p": 0.8},
    {"temperature": 1, "min_p": 0.1, "priority": -1},
    {"temperature": 2, "top_k": 30, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0.5, "stop": ["a", "Q", "7"], "stop_token_ids": [11, 12]},
    {"temperature": 0.9, "speculation": 2},
]
JOBS = [
    (
        random_prompt(33) + random_prompt(1 + 5 * index, seed=index),
        SamplingParams(seed=index, max_tokens=100, logprobs=index % 4, ignore_eos=True, **setting),
    )
    for index, setting in enumerate(SETTINGS)
]


MODELS = {
    "full": ("Qwen3", {}),
    "window": ("Mistral", {"sliding_window": 72}),
    "experts": ("Glm4Moe", {}),
    "hybrid": ("Qwen3_5MoeText", {}),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder, (family, overrides) = tmp_path_factory.mktemp("model"), MODELS[request.param]
    save_model(folder, family, torch.bfloat16, **overrides)
    save_tokenizer(folder)
    if request.param == "full":
        suppressed = {"suppress_tokens": list(range(200, 240)), "begin_suppress_tokens": list(range(100))}
        edit_json(folder / "generation_config.json", **suppressed)
    return folder


@pytest.fixture(scope="module")
def plain(model):
    engine = engine_for(model, **PLAIN)
    return [run(engine, job)[0] for job in JOBS]


@pytest.fixture
def oracle(plain):
    oracle = Oracle()
    oracle.learn(JOBS, plain)
    return oracle


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_seqs": 1},
        {"max_num_batched_tokens": 13},
        {"block_size": 1, "cpu_threads": 1},
        {"block_size": 32, "cpu_threads": 3, "speculation": {"num_speculative_tokens": 63}},
    ],
    ids=["batched", "alone", "chunked", "small blocks", "large trees"],
)
def test_any_tree_in_any_batch_cold_and_cached(model, plain, oracle, settings):
    engine = engine_for(model, oracle, **settings)
    cold, cached = run(engine, *JOBS), run(engine, *JOBS)
    assert answers(cold) == answers(cached) == answers(plain)
    assert sum(reply.cached_tokens for reply in cached) > sum(reply.cached_tokens for reply in cold)
    assert_drafts_were_accepted_and_rejected(cold)


def test_eight_speculating_requests_in_a_pool_of_256_tokens(model, plain, oracle):
    engine = engine_for(model, oracle, kv_cache_tokens=256)
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(plain)
    assert engine.stats().preemptions > 0
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize(
    ("name", "tp"), [("awq_experts", 1), ("gptq_act_order", 2), ("gptq_dynamic", 1), ("ct_nvfp4", 1)]
)
def test_published_quantized_checkpoints(tmp_path, name, tp):
    jobs = [(prompt, replace(params, max_tokens=20)) for prompt, params in JOBS[:3]]
    oracle = Oracle()
    replica = Replica(copy_of(name, tmp_path), oracle, dtype="bfloat16", tensor_parallel_size=tp)
    alone = [replica.run([(prompt, replace(params, speculation=False))])[0] for prompt, params in jobs]
    oracle.learn(jobs, alone)
    replies = replica.run(jobs)
    assert answers(replies) == answers(alone)
    assert all(reply.cached_tokens for reply in replies)
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize(("tp", "dp"), [(2, 1), (3, 1), (1, 2), (2, 2)])
def test_each_layout_with_experts_spread(model, tp, dp):
    layout = {"tensor_parallel_size": tp, "data_parallel_size": dp, "enable_expert_parallel": True}
    jobs, oracle = [(prompt, replace(params, max_tokens=30)) for prompt, params in JOBS[:5]], Oracle()
    expected = Replica(model, **PLAIN, **layout).run(jobs, *[[]] * (dp - 1))
    oracle.learn(jobs, expected)
    # Now with preemption and on another DP rank. Three ranks, whose sums have an order, also move to two nodes.
    replica = Replica(model, oracle, nodes="aab" if tp == 3 else None, kv_cache_tokens=128, block_size=4, **layout)
    replies = replica.run(*([jobs] if dp == 1 else [jobs[:1], jobs[1:]]))
    assert answers(replies) == answers(expected)
    assert replica.engines[-1].stats().preemptions > 0
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_reply_resumed_at_any_point(model, plain, oracle):
    (prompt, params), engine = JOBS[1], engine_for(model, oracle)
    whole, spell = plain[1].tokens, Checkpoint(config_for(model)).token_bytes
    end = next(end for end in range(8, 100) if all(spell[token].isalnum() for token in whole[end - 2 : end]))
    stop = b"".join(spell[token] for token in whole[end - 2 : end]).decode()
    [request] = engine.input_processor.requests(prompt, replace(params, stop=stop))
    for cut in (1, end - 2, end - 1):  # the last is inside the stop string
        engine.add(replace(request, reply=tuple(whole[:cut])))
        rest = {}
        while engine.has_work:
            for update in engine.step():
                update.merge_into(rest)
        assert answers(rest.values()) == [(whole[cut:end], plain[1].logprobs[cut:end], "stop", stop)]


def test_lookup_from_remembered_replies_and_from_predictions(model, plain):
    engine = engine_for(model)
    run(engine, *JOBS)
    remembered = run(engine, *JOBS)
    jobs = [
        (prompt, replace(params, cache_salt="fresh"), [*reply.tokens[:30], 1, 2, *reply.tokens[35:]])
        for (prompt, params), reply in zip(JOBS, plain, strict=True)
    ]
    predicted = run(engine, *jobs)
    assert answers(remembered) == answers(predicted) == answers(plain)
    for replies in (remembered, predicted):
        assert_drafts_were_accepted_and_rejected(replies)
        assert replies[1].finish.metrics.steps < 50
    assert predicted[1].finish.metrics.accepted_prediction_tokens > 70
    assert predicted[1].finish.metrics.rejected_prediction_tokens > 0


def test_the_adaptive_controller(model, plain, oracle):
    replies = run(engine_for(model, oracle, speculation={"adaptive": True}, costs=cheap_drafts()), *JOBS)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_seeded_request_among_unseeded_ones_and_ones_that_do_not_speculate(model, plain, oracle):
    unseeded = (random_prompt(20), SamplingParams(max_tokens=50, n=2, ignore_eos=True))
    opted_out = (JOBS[2][0], replace(JOBS[2][1], speculation=False))
    first, second, seeded, undrafted = run(engine_for(model, oracle), unseeded, JOBS[1], opted_out)
    assert answers([seeded, undrafted]) == answers(plain[1:3])
    assert first.tokens != second.tokens
    assert undrafted.finish.metrics.draft_tokens == 0 < seeded.finish.metrics.accepted_tokens


def test_nothing_after_an_eos_inside_an_accepted_run_is_sent_counted_or_cached(model, plain, oracle):
    (prompt, params), whole = JOBS[1], plain[1].tokens
    engine = engine_for(model, oracle, block_size=1)
    cut_short = 0
    for end in sorted({whole.index(token) for token in whole[5:25]}):
        stopping = replace(params, stop_token_ids=[whole[end]], cache_salt=str(end))
        [reply] = run(engine, (prompt, stopping))
        assert (reply.tokens, reply.logprobs) == (whole[: end + 1], plain[1].logprobs[: end + 1])
        metrics = reply.finish.metrics
        cut_short += metrics.accepted_tokens + metrics.steps == end + 2  # the EOS itself was an accepted draft
        [longer] = run(engine, (prompt + whole[:60], replace(stopping, max_tokens=1)))
        assert longer.cached_tokens <= len(prompt) + end
    assert cut_short


def test_prompts_just_short_of_the_context(model):
    jobs = [
        (random_prompt(256 - room, room), SamplingParams(seed=1, logprobs=1, ignore_eos=True)) for room in range(1, 8)
    ]
    expected, oracle = run(engine_for(model, **PLAIN), *jobs), Oracle()
    oracle.learn(jobs, expected)
    replies = run(engine_for(model, oracle, max_num_batched_tokens=2048), *jobs)
    assert answers(replies) == answers(expected)
    assert [len(reply.tokens) for reply in replies] == list(range(1, 8))
    assert replies[0].finish.metrics.draft_tokens == 0
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_nan_ends_only_the_request_that_really_reaches_it(tmp_path):
    save_model(tmp_path)
    tensors, poison = load_file(tmp_path / "model.safetensors"), 259
    tensors["model.embed_tokens.weight"][poison] = torch.nan
    tensors["lm_head.weight"][poison] = 0
    save_file(tensors, tmp_path / "model.safetensors")
    healthy, poisoned = JOBS[0], ([*random_prompt(40), poison], SamplingParams(logprobs=1))
    expected, oracle = run(engine_for(tmp_path, **PLAIN), healthy), Oracle()
    oracle.learn([healthy], expected)
    oracle.decoy = poison
    engine = engine_for(tmp_path, oracle, kv_cache_tokens=208)
    for _ in range(2):  # the second time, in blocks that held NaN
        failed, reply = run(engine, poisoned, healthy)
        assert (failed.tokens, failed.finish.reason) == ([], "error")
        assert answers([reply]) == answers(expected)
        assert_drafts_were_accepted_and_rejected([reply])


def test_a_proposer_that_fails_costs_only_speed(model, plain):
    class Broken:
        def propose(self, *_):
            raise RuntimeError

        observe = propose

    assert answers(run(engine_for(model, Broken()), JOBS[0])) == answers(plain[:1])


def test_a_real_model_on_a_loop_with_each_colour_as_a_stop():
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(LOOP)
    stops = [None, "red", "green", "blue", "black", "white", "pink", "k, r"]
    jobs = [(prompt, SamplingParams(temperature=0, max_tokens=20, logprobs=2, stop=stop)) for stop in stops]
    engine = engine_for(SMOLLM, speculation={"num_speculative_tokens": 16})
    expected = run(engine, *((prompt, replace(params, speculation=False)) for _, params in jobs))
    replies = run(engine, *jobs)
    assert answers(replies) == answers(expected)
    assert [len(reply.tokens) for reply in replies] == [20, 1, 3, 5, 7, 9, 11, 13]
    assert_drafts_were_accepted_and_rejected(replies)
