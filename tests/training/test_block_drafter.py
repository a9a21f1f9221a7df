"""A block drafter that really predicts its target, so that a wrong tap or shift fails on acceptance."""

import re

import pytest

from outrider import SamplingParams
from tests.heads.trained import prompt
from tests.servers import bare_server
from tests.tiny import answers, engine_for, run
from tests.training.runs import train_draft, untimed
from tests.workers.spec_decode.test_trained import Tally

JOBS = [(prompt(seed, 12), SamplingParams(temperature=0, max_tokens=40)) for seed in range(1000, 1030)]


@pytest.fixture(scope="module")
def trained(language, counted_time, tmp_path_factory):
    head = tmp_path_factory.mktemp("block") / "head"
    flags = ["--data", language.data, "--output", head, "--minutes", 7, "--draft-vocab-size", 40, "--method", "dflash"]
    with untimed():
        code, printed, said = train_draft(language.target, *flags)
    assert code == 0, said
    reported = [float(rate) for rate in re.search(r"by depth ([\d. ]+) \(", printed)[1].split()]
    return {"model": str(head), "num_speculative_tokens": 3, "tree_width": 1}, reported


def served_rates(target, speculation, **settings):
    tally = Tally()
    engine = engine_for(target, ops=tally, speculation=speculation | {"method": "dflash"}, **settings)
    engine._controller._proposer = None
    assert answers(run(engine, *JOBS)) == answers(run(engine_for(target), *JOBS))
    return tally.rates()


def test_acceptance_when_served_is_that_in_training(trained, language):
    speculation, reported = trained
    assert min(reported) > 0.6
    assert served_rates(language.target, speculation, enforce_eager=True) == pytest.approx(reported, abs=0.12)


def test_it_holds_through_preemption_and_small_chunks(trained, language):
    speculation, reported = trained
    rates = served_rates(language.target, speculation, kv_cache_tokens=256, max_num_batched_tokens=24, block_size=4)
    # Few of these steps have room for a whole chain, and so few may well do better.
    assert all(rate > expected - 0.12 for rate, expected in zip(rates, reported, strict=True))


def test_it_drafts_from_the_first_step_after_a_handoff(trained, language):
    options = {"prefill_replicas": 1, "pd_min_prompt_tokens": 1, "cpu_threads": 1, "kv_cache_tokens": 2048}
    with bare_server(language.target, speculative_config=trained[0] | {"adaptive": False}, **options) as server:
        ask = {"temperature": 0, "max_tokens": 9, "return_token_ids": True}
        replies = [server.call("/v1/completions", ask | {"prompt": text})[1] for text, _ in JOBS]
    expected = run(engine_for(language.target), *JOBS)
    assert [one["choices"][0]["token_ids"] for one in replies] == [one.tokens[:9] for one in expected]
    assert all(one["metrics"]["disaggregated"] for one in replies)
    assert sum(one["metrics"]["accepted_tokens"] for one in replies) > 3.5 * len(JOBS)
