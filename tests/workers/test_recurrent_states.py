"""A hybrid's states: their bits after any path, their checkpoints, and the faults that other servers have shipped."""

import logging
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import SamplingParams
from outrider.workers.core.draft_tree import ROOT, DraftSource, DraftTree
from outrider.workers.core.errors import StartupError
from outrider.workers.engine.warmup import Warmup
from tests.captured import Replayer
from tests.heads.formats import save_drafter
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    engine_for,
    random_prompt,
    run,
    run_requests,
    save_model,
    save_tokenizer,
)

PROMPT = random_prompt(45)
PARAMS = SamplingParams(seed=1, max_tokens=40, logprobs=1, ignore_eos=True)
SHORT = replace(PARAMS, max_tokens=5)
PLAIN = {"speculation": {"method": "none"}, "enable_prefix_caching": False}
GPU_LIKE = {"recorder": Replayer, "async_scheduling": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("hybrid"), "Qwen3_5Text", torch.bfloat16, max_position_embeddings=1024)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def plain(model):
    return engine_for(model, **PLAIN)


@pytest.fixture(scope="module")
def plain_states(model):
    """After each length of the prompt and its reply, computed a token at a time."""
    return states_by_length(engine_for(model, max_num_batched_tokens=1, **PLAIN), PROMPT, PARAMS)


def all_states(engine):
    return engine._runner._cache.state_groups[0].states


def states_by_length(engine, prompt, params):
    states = {}
    engine.add(*engine.input_processor.requests(prompt, params))
    while engine.has_work:
        engine.step()
        for sequence in engine._scheduler.queues.running:
            states[sequence.num_computed_tokens] = all_states(engine)[:, sequence.kv.state.slot].clone()
    return states


class Script:
    """Drafts so many right tokens in each step, behind a wrong branch and before a wrong end. None drafts nothing."""

    def __init__(self, text, counts, decoys=True):
        self._text, self._counts, self._decoys = text, iter(counts), decoys

    def propose(self, request, tokens, min_probs, max_depth):
        tree, parent = DraftTree(), ROOT
        count = next(self._counts, None)
        coming = self._text[len(tokens) :]
        for depth, token in enumerate([] if count is None else coming[: min(count + 1, max_depth)]):
            if self._decoys:
                tree.add((token + 1) % 200, parent, 1.0, DraftSource.OWN_TEXT)
            if depth < count:
                parent = tree.add(token, parent, 1.0, DraftSource.OWN_TEXT)
        return tree

    def observe(self, request, tokens):
        pass


def test_a_stale_state_would_show(model, plain):
    job = (random_prompt(100), replace(PARAMS, temperature=0, max_tokens=1))
    engine = engine_for(model, max_num_batched_tokens=50, **PLAIN)
    engine.add(*engine.input_processor.requests(*job))
    engine.step()
    all_states(engine).zero_()  # 50 tokens before the prompt's end
    [reply], [expected] = engine.step(), run(plain, job)
    assert abs(reply.logprobs[0].logprob - expected.logprobs[0].logprob) > 0.01


@pytest.mark.parametrize(
    ("counts", "decoys"),
    [([0, 1, 5, 0, 3, 2, 5], True), ([5, 5, 5], False), ([1, None, 1, None, 4, None, None], False)],
    ids=["off the first branch", "all nodes", "a plain step after a lone draft"],
)
def test_the_bits_of_a_state_are_those_of_plain_decoding(model, plain, plain_states, counts, decoys):
    [expected] = run(plain, (PROMPT, PARAMS))
    states = states_by_length(engine_for(model, Script(PROMPT + expected.tokens, counts, decoys)), PROMPT, PARAMS)
    assert len(states) == PARAMS.max_tokens - 1 - sum(filter(None, counts))
    assert [length for length, state in states.items() if not torch.equal(state, plain_states[length])] == []


@pytest.mark.parametrize("chunk", [2, 3, 33])
def test_chunks_may_be_shorter_than_the_convolution(model, plain_states, chunk):
    states = states_by_length(engine_for(model, max_num_batched_tokens=chunk, **PLAIN), PROMPT, SHORT)
    assert chunk in states and all(torch.equal(state, plain_states[length]) for length, state in states.items())


def test_lookup_commits_what_it_gets_accepted(model, plain):
    expected = run(plain, (PROMPT, PARAMS))
    replies = run(engine_for(model), (PROMPT, PARAMS, [*expected[0].tokens[:20], 1, 2, *expected[0].tokens[22:]]))
    assert answers(replies) == answers(expected)
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_slot_that_held_nan_is_used_again(tmp_path):
    save_model(tmp_path, "Qwen3_5Text")
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][259] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    engine = engine_for(tmp_path, max_num_seqs=1, **PLAIN)
    before, failed, after = (run(engine, (prompt, SHORT))[0] for prompt in (PROMPT, [259, 1], PROMPT))
    assert failed.finish.reason == "error" and answers([after]) == answers([before])


def test_cached_kv_is_used_only_up_to_a_checkpoint_and_a_shared_prefix_gets_one(model, plain):
    engine, stem = engine_for(model), random_prompt(70)
    jobs = [(stem + random_prompt(40, seed), SHORT) for seed in (1, 2, 3)]
    replies = [run(engine, job)[0] for job in jobs]
    assert [reply.cached_tokens for reply in replies] == [0, 0, 64]
    assert answers(replies) == answers(run(plain, *jobs))


@pytest.mark.parametrize("length", [64, 66, 71, 72])
def test_a_second_turn_reuses_the_first_though_the_template_rewrites_its_end(model, plain, length):
    engine, first = engine_for(model), random_prompt(length)
    second = (first[:-4] + random_prompt(30, 1), SHORT)
    run(engine, (first, SHORT))
    [reply] = run(engine, second)
    assert length - 24 < reply.cached_tokens <= length - 4
    assert answers([reply]) == answers(run(plain, second))


@pytest.mark.parametrize("settings", [{}, GPU_LIKE], ids=["serial", "overlapped"])
def test_a_path_across_a_checkpoint_writes_it_and_one_that_stops_short_does_not(model, plain, settings):
    prompt = random_prompt(251)
    [whole] = run(plain, (prompt, PARAMS))
    text, oracle = prompt + whole.tokens, Oracle()
    oracle.learn([(prompt,)], [whole])
    oracle._rng.random = lambda: 0.99  # no wrong branch, and no early end
    engine = engine_for(model, oracle, **settings)
    later = (text[:270], SHORT)
    for stop, cached in (([whole.tokens[3]], 240), ([], 256)):
        [reply] = run(engine, (prompt, replace(PARAMS, stop_token_ids=stop, cache_salt=str(cached))))
        assert reply.finish.metrics.accepted_tokens >= 3
        [reply] = run(engine, (later[0], replace(SHORT, cache_salt=str(cached))))
        assert reply.cached_tokens == cached
        assert answers([reply]) == answers(run(plain, later))


def test_a_preempted_request_resumes_from_its_checkpoint(model, plain):
    engine = engine_for(model, max_num_batched_tokens=24, speculation={"method": "none"})
    requests = engine.input_processor.requests(PROMPT, replace(PARAMS, max_tokens=12))
    assert answers(run_requests(engine, requests, preempt_every=5)) == answers(run_requests(plain, requests))
    assert engine.stats().preemptions > 0


@pytest.mark.parametrize(
    "settings",
    [{}, GPU_LIKE, {"max_num_seqs": 2}, {"max_num_seqs": 2, "enable_prefix_caching": False}],
    ids=["together", "overlapped", "late", "late with no cache"],
)
def test_samples_fork_from_the_state_at_the_prompts_end(model, plain, settings):
    engine = engine_for(model, max_num_batched_tokens=16, **settings)
    requests = engine.input_processor.requests(PROMPT, replace(SHORT, n=4))
    alone = [run_requests(plain, [replace(request, parent_id="")])[0] for request in requests]
    assert answers(run_requests(engine, requests)) == answers(alone)
    if "max_num_seqs" not in settings:  # three steps for the prompt, which is computed once
        assert engine.stats().steps <= 3 + SHORT.max_tokens + 1


@pytest.mark.parametrize("settings", [{}, {"max_num_seqs": 4, "kv_cache_tokens": 64, "block_size": 4}])
def test_beams_match_transformers(tmp_path, settings):
    reference = save_model(tmp_path, "Qwen3_5Text", eos_token_id=None)
    expected = reference.generate(torch.tensor([PROMPT]), num_beams=4, num_return_sequences=4, max_new_tokens=12)
    params = SamplingParams(temperature=0, num_beams=4, n=4, max_tokens=12)
    replies = run(engine_for(tmp_path, **settings), (PROMPT, params))
    assert [reply.tokens for reply in replies] == expected[:, len(PROMPT) :].tolist()


def test_a_pinned_prompts_checkpoint_outlasts_all_others(model, plain):
    stem = random_prompt(50)
    engine = engine_for(model, pinned_prompts=(tuple(stem),), max_num_seqs=1)
    run(engine, *((random_prompt(30, seed), replace(SHORT, max_tokens=1)) for seed in range(1, 20)))
    job = (stem + random_prompt(9, 1), replace(SHORT, cache_salt="any"))
    [reply] = run(engine, job)
    assert reply.cached_tokens == 48 and answers([reply]) == answers(run(plain, job))


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_its_own_mtp_module_with_chunks_and_cached_states(tmp_path, kind):
    target = save_drafter(kind, tmp_path).target
    allowed = {"logit_bias": {1: 30.0, 2: 30.0, 3: 30.0}}  # few enough that a random module is sometimes right
    jobs = [(PROMPT + random_prompt(seed, seed), replace(PARAMS, seed=seed, **allowed)) for seed in range(4)]
    expected = run(engine_for(target, **PLAIN), *jobs)
    engine = engine_for(target, max_num_batched_tokens=29, speculation={"tree_width": 8, "num_speculative_tokens": 16})
    cold, cached = run(engine, *jobs), run(engine, *jobs)
    assert "MTP" in engine.summary and all(reply.cached_tokens for reply in cached)
    assert answers(cold) == answers(cached) == answers(expected)
    assert_drafts_were_accepted_and_rejected(cold + cached)


def test_the_requests_that_run_at_once_are_as_many_as_the_memory_holds(model, plain, monkeypatch, caplog):
    monkeypatch.setattr(Warmup, "memory_for_kv", lambda warmup, share: 16 * warmup.state_bytes)
    with caplog.at_level(logging.WARNING):
        engine = engine_for(model, max_num_seqs=32, kv_cache_tokens=256)
    assert "4 recurrent states for up to 3 requests" in engine.summary and "the states of 3" in caplog.text
    jobs = [([*PROMPT, seed], replace(SHORT, n=2)) for seed in range(6)]
    assert answers(run(engine, *jobs)) == answers(run(plain, *jobs))
    monkeypatch.setattr(Warmup, "memory_for_kv", lambda warmup, share: warmup.state_bytes)
    with pytest.raises(StartupError, match="no memory is left for a request's recurrent state"):
        engine_for(model)


def test_a_hybrid_cannot_be_a_draft_model(model):
    with pytest.raises(StartupError, match="recurrent layers cannot draft"):
        engine_for(model, speculation={"model": str(model)})
