"""Penalties, beams and scores, against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from torch.testing import assert_close

from outrider import SamplingParams
from tests.captured import Replayer
from tests.ranks import Replica
from tests.tiny import (
    EOS,
    LOOP,
    SMOLLM,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    edit_json,
    engine_for,
    random_prompt,
    run,
    save_model,
)

PROMPT = [*random_prompt(30), 5, 6, 7, 5, 6]
ENDS = [EOS, *range(0, 260, 9)]  # so many that beams end at different lengths
NO_SPECULATION = {"speculation": {"method": "none"}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save_model(folder)


@pytest.fixture(scope="module")
def engine(models):
    return engine_for(models[0], max_num_batched_tokens=24)


def generated(model, prompt, **settings):
    settings = {"do_sample": False, "pad_token_id": 258, "return_dict_in_generate": True} | settings
    return model.generate(torch.tensor([prompt]), output_scores=True, **settings)


class OpenAIPenalties(transformers.LogitsProcessor):
    def __call__(self, tokens, scores):
        counts = torch.bincount(tokens[0, len(PROMPT) :], minlength=scores.shape[1])
        return scores - 0.4 * counts + 0.7 * (counts > 0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.7}, None),
        ({"repetition_penalty": 0.6}, None),
        *(({"no_repeat_ngram_size": size, "repetition_penalty": 0.5}, None) for size in (1, 2, 4)),
        ({"logit_bias": {3: 2.5, 9: 3.0}}, {"sequence_bias": [[[3], 2.5], [[9], 3.0]]}),
        ({"min_tokens": 25, "stop_token_ids": ENDS}, {"min_new_tokens": 25, "eos_token_id": ENDS}),
        ({"frequency_penalty": 0.4, "presence_penalty": -0.7}, {"logits_processor": [OpenAIPenalties()]}),
    ],
)
def test_each_penalty_at_every_node_matches_transformers(models, ours, theirs):
    expected = generated(models[1], PROMPT, max_new_tokens=60, **theirs or ours).sequences[0, len(PROMPT) :].tolist()
    oracle, params = Oracle(), SamplingParams(temperature=0, max_tokens=60, stop_token_ids=ours.get("stop_token_ids"))
    oracle.replies[tuple(PROMPT)] = expected
    reply, without = run(engine_for(models[0], oracle), (PROMPT, replace(params, **ours)), (PROMPT, params))
    assert reply.tokens == expected != without.tokens
    assert_drafts_were_accepted_and_rejected([reply])


@pytest.mark.parametrize("key", ["suppress_tokens", "begin_suppress_tokens"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_suppressed_tokens_match_transformers(models, tmp_path, key, num_beams):
    def theirs(**settings):
        output = generated(models[1], PROMPT, max_new_tokens=40, num_beams=num_beams, **settings)
        return output.sequences[0, len(PROMPT) :].tolist()

    usual = theirs()
    settings = {key: [*usual[:12], 9999]}
    expected = theirs(**settings)
    folder = shutil.copytree(models[0], tmp_path / "model")
    edit_json(folder / "generation_config.json", **settings)
    oracle = Oracle()
    oracle.replies[tuple(PROMPT)] = expected
    params = SamplingParams(temperature=0, max_tokens=40, num_beams=num_beams)
    [reply] = run(engine_for(folder, oracle), (PROMPT, params))
    assert reply.tokens == expected != usual
    if num_beams == 1:
        assert_drafts_were_accepted_and_rejected([reply])


def test_a_seed_of_minus_one_is_no_seed(engine):
    def distinct_replies(seed):
        params = SamplingParams(temperature=1.2, seed=seed, max_tokens=20, ignore_eos=True)
        return len({tuple(reply.tokens) for reply in run(engine, *[(PROMPT, params)] * 3)})

    assert (distinct_replies(-1), distinct_replies(-2)) == (3, 1)


def test_whole_numbers_may_be_written_as_floats(engine):
    line = '{"max_tokens": 9, "n": 2, "seed": 3, "speculation": 2, "priority": 1, "top_k": 5, "logprobs": 1,'
    line += '"min_tokens": 1, "stop_token_ids": [7], "return_logits": [1, 2], "thinking_token_budget": 0}'
    exact = SamplingParams(**json.loads(line), logit_bias={3: 2})
    floats = SamplingParams(**json.loads(line, parse_int=float), logit_bias={3.0: 2})
    assert repr(replace(floats, logit_bias=None)) == repr(replace(exact, logit_bias=None))
    assert answers(run(engine, (list(map(float, PROMPT)), floats))) == answers(run(engine, (PROMPT, exact)))
    for name, value in (("max_tokens", 20.5), ("seed", 1e18), ("n", float("inf")), ("stop_token_ids", [1.5])):
        with pytest.raises(ValueError, match=f"^{name}: .*whole number"):
            SamplingParams(**{name: value})


def test_an_eos_with_a_bias_of_100_comes_right_after_min_tokens(engine):
    jobs = [(PROMPT, SamplingParams(temperature=0, logit_bias={EOS: 100}, min_tokens=count)) for count in range(1, 13)]
    for replies in (run(engine, *jobs), run(engine, *jobs)):  # the second time, lookup remembers the longest
        assert [(len(reply.tokens), reply.tokens[-1]) for reply in replies] == [(count, EOS) for count in range(2, 14)]
    assert any(reply.finish.metrics.accepted_tokens for reply in replies)


def test_a_real_model_on_a_loop_under_each_penalty():
    prompt, engine = transformers.AutoTokenizer.from_pretrained(SMOLLM).encode(LOOP), engine_for(SMOLLM)
    penalties = [
        {},
        {"frequency_penalty": 2},
        {"presence_penalty": 2, "repetition_penalty": 1.1},
        {"repetition_penalty": 1.6},
    ]
    jobs = [(prompt, SamplingParams(**{"temperature": 0, "seed": 3, "max_tokens": 24} | one)) for one in penalties]
    jobs.append((prompt, replace(jobs[2][1], presence_penalty=0)))
    plain, replies = (
        run(engine, *((prompt, replace(params, speculation=False)) for _, params in jobs)),
        run(engine, *jobs),
    )
    assert answers(replies) == answers(plain)
    free, frequency, presence, repetition, milder = (reply.tokens for reply in replies)
    assert frequency != free != repetition and presence != milder
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"num_beams": 5, "length_penalty": 2.0},
        {"num_beams": 4, "length_penalty": 0.0},
        {"num_beams": 3, "length_penalty": -1.0, "no_repeat_ngram_size": 2, "repetition_penalty": 1.3},
        {"num_beams": 12},
    ],
)
@pytest.mark.parametrize("ends", [[EOS], ENDS], ids=["long", "ending"])
def test_beams_match_transformers(models, engine, settings, ends):
    count = settings["num_beams"]
    theirs = generated(models[1], PROMPT, max_new_tokens=20, num_return_sequences=count, eos_token_id=ends, **settings)
    replies = run(engine, (PROMPT, SamplingParams(n=count, max_tokens=20, stop_token_ids=ends, logprobs=2, **settings)))
    lengths = (theirs.beam_indices >= 0).sum(1)
    expected = [
        tokens[len(PROMPT) :][:length].tolist() for tokens, length in zip(theirs.sequences, lengths, strict=True)
    ]
    assert [reply.tokens for reply in replies] == expected
    for reply in replies:
        logprobs = models[1](torch.tensor([PROMPT + reply.tokens])).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
        taken = logprobs[range(len(logprobs)), reply.tokens].tolist()
        assert [one.logprob for one in reply.logprobs] == pytest.approx(taken, abs=1e-3)
        assert reply.finish.cumulative_logprob == pytest.approx(sum(taken), abs=1e-2)


@pytest.mark.parametrize(
    "settings",
    [
        {"kv_cache_tokens": 64, "block_size": 4},
        {"kv_cache_tokens": 96, "block_size": 4, "enable_prefix_caching": False, "max_num_batched_tokens": 16},
        {"max_num_seqs": 4, "block_size": 1},
        {"recorder": Replayer, "async_scheduling": True},
    ],
    ids=["preempted", "uncached", "few at once", "overlapped"],
)
def test_searches_and_samples_that_crowd_each_other_out(models, engine, settings):
    jobs = [
        (PROMPT, SamplingParams(max_tokens=20, seed=0, n=3, logprobs=1)),
        (PROMPT[3:], SamplingParams(num_beams=4, n=2, max_tokens=20, logprobs=1)),
        (PROMPT[:1], SamplingParams(num_beams=3, max_tokens=25, priority=-1)),
    ]
    assert answers(run(engine_for(models[0], **settings), *jobs)) == answers(run(engine, *jobs))


@pytest.mark.parametrize("steps", range(5))
def test_a_search_goes_on_while_one_request_wants_it_and_then_ends_clean(engine, steps):
    job = (PROMPT, SamplingParams(num_beams=4, n=2, max_tokens=6, cache_salt=str(steps)))
    for leaving in (1, 2):
        requests, updates = engine.input_processor.requests(*job), []
        for request in requests:
            engine.add(request)
        for _ in range(steps):
            engine.step()
        for request in requests[:leaving]:
            engine.abort(request.id)
        while engine.has_work:
            updates += engine.step()
        assert answers(updates) == answers(run(engine, job)[leaving:])


@pytest.mark.parametrize("max_tokens", [1, 10])
@pytest.mark.parametrize("length", [1, 32, 33, 70])
def test_samples_share_one_prefill_and_are_what_they_would_be_alone(models, length, max_tokens):
    engine = engine_for(models[0], enable_prefix_caching=False, max_num_batched_tokens=24, **NO_SPECULATION)
    job, rows = (random_prompt(length), SamplingParams(n=5, seed=1, max_tokens=max_tokens, ignore_eos=True)), []
    alone = []
    for request in engine.input_processor.requests(*job):
        engine.add(request)
        alone.append([token for _ in range(15) for update in engine.step() for token in update.tokens])
    launch = engine._runner.launch
    engine._runner.launch = lambda plan, passes: rows.append(plan.rows) or launch(plan, passes)
    assert [reply.tokens for reply in run(engine, job)] == alone
    assert sum(rows) == length - 1 + 5 * max_tokens


def test_scores_of_a_prompt_match_transformers_across_chunks_hits_preemption_and_ranks(models, engine):
    prompt = random_prompt(100)
    with torch.no_grad():
        theirs = models[1](torch.tensor([prompt]), output_hidden_states=True)
    logprobs = theirs.logits[0, :-1].log_softmax(1)
    params = SamplingParams(n=2, max_tokens=9, prompt_logprobs=3, return_hidden_states=True, return_logits=True)
    run(engine, (prompt, SamplingParams(max_tokens=1)))
    first, second, listed = run(engine, (prompt, params), (prompt, SamplingParams(max_tokens=1, return_logits=[7, 2])))
    assert (first.cached_tokens, listed.cached_tokens) == (0, 96)
    assert listed.scores.logits == [first.scores.logits[7], first.scores.logits[2]] and not listed.scores.logprobs

    cramped = engine_for(models[0], kv_cache_tokens=128, max_num_batched_tokens=16, block_size=4)
    [request] = cramped.input_processor.requests(prompt, replace(params, n=1))
    cramped.add(request)
    assert [cramped.step() for _ in range(3)] == [[], [], []]
    cramped.add(cramped.input_processor.requests(random_prompt(110, 1), SamplingParams(max_tokens=2, priority=-1))[0])
    [preempted] = [update for _ in range(40) for update in cramped.step() if update.scores]
    assert first.scores == second.scores == preempted.scores and cramped.stats().preemptions == 1

    for reply in (first, Replica(models[0], tensor_parallel_size=2).run([(prompt, params)])[1]):
        scores = reply.scores
        assert_close(
            torch.tensor([one.logprob for one in scores.logprobs]), logprobs[range(99), prompt[1:]], atol=1e-3, rtol=0
        )
        assert [[token for token, _ in one.top] for one in scores.logprobs] == logprobs.topk(3).indices.tolist()
        assert_close(torch.tensor(scores.hidden_state), theirs.hidden_states[-1][0, -1], atol=1e-3, rtol=0)
        assert_close(torch.tensor(scores.logits), theirs.logits[0, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("caching", [True, False])
def test_a_pinned_prompt_is_shared_by_every_key_and_outlives_any_load(models, engine, caching):
    pinned = tuple(random_prompt(40, 7))
    settings = {"kv_cache_tokens": 160, "pinned_prompts": (pinned, pinned[:20]), "enable_prefix_caching": caching}
    pinning, params = engine_for(models[0], **settings), SamplingParams(temperature=0, max_tokens=5, logprobs=1)
    prompt = [*pinned, *PROMPT]
    [first] = run(pinning, (prompt, params))
    [other_key] = run(pinning, (prompt, replace(params, cache_salt="other")))
    run(pinning, *((random_prompt(120, seed), params) for seed in range(3)))
    [later] = run(pinning, (prompt, params))
    pinning.abandon()
    [restarted] = run(pinning, (prompt, params))
    assert [reply.cached_tokens for reply in (first, other_key, later, restarted)] == [32] * 4
    assert answers([first, other_key, later, restarted]) == 4 * answers(run(engine, (prompt, params)))
    assert pinning.input_processor.max_length == 128
