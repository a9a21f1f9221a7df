"""The step on a real device: graphs, overlap and deterministic mode."""

import pytest
import torch

from outrider import SamplingParams
from tests.heads.formats import save_drafter
from tests.tiny import (
    answers,
    assert_drafts_were_accepted_and_rejected,
    cheap_drafts,
    engine_for,
    random_prompt,
    run,
    save_model,
)

SMALL = {"max_num_seqs": 8, "max_num_batched_tokens": 128}
PLAIN = {"speculation": {"method": "none"}, "enforce_eager": True, "async_scheduling": False}
JOBS = [
    (random_prompt(3 + 40 * seed, seed), SamplingParams(seed=seed, temperature=seed / 3, max_tokens=30, logprobs=2))
    for seed in range(4)
]


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    return save_drafter("eagle3", tmp_path_factory.mktemp("eagle3"))


def started(model, gpu, **settings):
    engine = engine_for(model, device=gpu.type, **SMALL | settings)
    assert [finding for finding in engine.findings if not finding.ok] == []
    return engine


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="only CUDA tells of waits")
def test_it_gives_the_tokens_of_a_cpu_and_never_waits_in_a_launch(eagle3, gpu, deterministic):
    expected = run(engine_for(eagle3.target, dtype="float32", **PLAIN), *JOBS)
    engine = started(
        eagle3.target, gpu, dtype="float32", speculation={"method": "recycling"}, deterministic=deterministic
    )
    assert engine.findings[-1].name == "graphs"
    torch.cuda.set_sync_debug_mode("error")
    try:
        replies = run(engine, *JOBS) + run(engine, *JOBS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [reply.tokens for reply in replies] == 2 * [reply.tokens for reply in expected]
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize("quantization", ["none", "fp8"])
def test_the_default_gives_the_same_bits_with_any_drafts_in_any_batch(eagle3, gpu, quantization):
    if quantization == "fp8" and gpu.type == "cpu":
        pytest.skip("FP8 needs a GPU")
    exact = {"dtype": "bfloat16", "quantization": quantization}
    alone = started(eagle3.target, gpu, enable_prefix_caching=False, **exact, **PLAIN)
    expected = [run(alone, job)[0] for job in JOBS]
    for speculation in ({"method": "eagle3", "model": str(eagle3.head), "tree_width": 3}, {"adaptive": True}):
        engine = started(eagle3.target, gpu, speculation=speculation, costs=cheap_drafts(), **exact)
        cold = run(engine, *JOBS)
        cached = run(engine, *JOBS)
        assert answers(cold) == answers(cached) == answers(expected)
        assert_drafts_were_accepted_and_rejected(cold + cached)


def test_experts_under_graphs(tmp_path, gpu):
    save_model(tmp_path, "Qwen3Moe")
    replies, expected = run(started(tmp_path, gpu), *JOBS), run(engine_for(tmp_path, **PLAIN), *JOBS)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
