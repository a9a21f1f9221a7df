"""A model with full and sliding-window layers, whose windowed layers have a pool of their own."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers

from outrider import SamplingParams
from outrider.workers.core.draft_tree import MAX_NODES, NO_DRAFT, ROOT, DraftSource, DraftTree
from outrider.workers.core.scheduler_output import BatchLimits
from outrider.workers.engine import sizing
from outrider.workers.engine.engine import Engine
from outrider.workers.scheduler.block_pool import BlockPool
from outrider.workers.scheduler.window_manager import SlidingWindowManager, num_window_blocks
from tests.captured import Replayer, StrictReplayer
from tests.heads.formats import save_drafter
from tests.images.pictures import save_qwen_vl
from tests.ranks import Replica
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    edit_json,
    engine_for,
    random_prompt,
    run,
    run_requests,
)
from tests.workers.kv_transfer import test_random_handoffs as handoffs
from tests.workers.kv_transfer.test_random_handoffs import clock  # noqa: F401
from tests.workers.scheduler.test_scheduler import Harness, request
from tests.workers.spec_decode.test_equivalence import TREE, twin
from tests.workers.test_gpu_path import strict_ops

WINDOW = 10
BLOCK_SIZE = 4
MIXED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1, "max_position_embeddings": 1024}
SPLIT = {
    "block_size": BLOCK_SIZE,
    "kv_cache_tokens": 768,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 29,
    "cpu_threads": 1,
}
PLAIN = {"speculation": {"method": "none"}}
STEM = random_prompt(150)
LONG = SamplingParams(temperature=0.8, seed=1, max_tokens=60, logprobs=2, ignore_eos=True)
JOBS = [
    (STEM, LONG),
    (STEM[:97], replace(LONG, n=3, max_tokens=30)),
    (STEM[:70] + random_prompt(130, 1), replace(LONG, temperature=0)),
    (random_prompt(3, 2), LONG),
    (random_prompt(203, 3), replace(LONG, n=2, max_tokens=30)),
    *((random_prompt(length, length), LONG) for length in (230, 181, 215)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return twin(tmp_path_factory.mktemp("mixed"), 0.05, "Qwen2", num_hidden_layers=3, **MIXED)


@pytest.fixture(scope="module")
def one_pool(models):
    return one_pool_engine(models[0])


@pytest.fixture(scope="module")
def expected(one_pool):
    return run(one_pool, *JOBS)


def one_pool_engine(model):
    """With so many sequences, a second pool would be no smaller than the first."""
    engine = engine_for(model, **PLAIN, block_size=BLOCK_SIZE, cpu_threads=1, enable_prefix_caching=False)
    assert engine.kv_cache_manager.window_manager is None
    return engine


@pytest.fixture(autouse=True)
def most_held(monkeypatch):
    """After every step, the window pool's references are just those of the running sequences and the pinned blocks."""
    most = Counter()
    step = Engine.step

    def checked_step(engine):
        outputs = step(engine)
        manager = engine.kv_cache_manager
        if manager.window_manager:
            pool = manager.window_manager.pool
            held = Counter(pool.pinned)
            for sequence in engine._scheduler.queues.running:
                table = sequence.kv.window
                held.update(table.blocks[table.first_block :])
                held.update({table.copy_source} - {None})
            assert [pool.ref_count(block) for block in range(pool.total)] == [held[one] for one in range(pool.total)]
            assert pool.available == pool.total - len(held)
            most["window"] = max(most["window"], len(held))
            most["full"] = max(most["full"], manager.pool.total - manager.pool.available)
        return outputs

    monkeypatch.setattr(Engine, "step", checked_step)
    return most


def split_engine(model, proposer=None, **settings):
    engine = engine_for(model, proposer, **SPLIT | settings)
    manager = engine.kv_cache_manager
    assert manager.window_manager.pool.total < manager.pool.total
    return engine


def short_jobs(count):
    """Their last windows push all others out of the cache."""
    return [(random_prompt(30, 1000 + index), replace(LONG, max_tokens=2)) for index in range(count)]


def test_a_long_output_holds_one_window_and_matches_transformers(models, most_held):
    prompt = random_prompt(25)
    engine = split_engine(models[0], **PLAIN, dtype="float32", max_num_batched_tokens=4)
    [reply] = run(engine, (prompt, replace(LONG, temperature=0, max_tokens=700)))
    assert most_held["window"] <= 4 and most_held["full"] == 181

    reference = transformers.AutoModelForCausalLM.from_pretrained(models[0], dtype=torch.float32)
    with torch.no_grad():
        logits = reference(torch.tensor([prompt + reply.tokens[:-1]])).logits[0, len(prompt) - 1 :]
    logprobs, tokens = logits.log_softmax(-1).max(-1)
    assert reply.tokens == tokens.tolist()
    assert [one.logprob for one in reply.logprobs] == pytest.approx(logprobs.tolist(), abs=1e-3)


@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
def test_forks_hits_and_preemptions_change_no_token(models, expected, overlap):
    engine = split_engine(models[0], **PLAIN, async_scheduling=overlap)
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(run(engine, *JOBS[::-1], *JOBS)[len(replies) :]) == answers(expected)
    assert engine.stats().preemptions > 0 and any(reply.cached_tokens for reply in replies)


def test_trees_from_the_host_change_no_token(models, expected):
    oracle = Oracle()
    oracle.learn([job for job in JOBS for _ in range(job[1].n)], expected)
    engine = split_engine(models[0], oracle)
    requests = [one for job in JOBS for one in engine.input_processor.requests(*job)]
    replies = run_requests(engine, requests, preempt_every=7)
    assert answers(replies) == answers(expected)
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_drafter_with_overlap_and_graphs_changes_no_token(models, expected):
    speculation = {"model": str(models[1])} | TREE
    gpu_like = {"recorder": StrictReplayer, "ops": strict_ops(), "async_scheduling": True}
    engine = split_engine(models[0], speculation=speculation, **gpu_like)
    engine._controller._proposer = None  # lookup would wait for each step
    before = Replayer.replays
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(expected)
    assert Replayer.replays > before
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_head_drafts_as_it_does_with_one_pool(tmp_path):
    target = save_drafter("mimo", tmp_path).target
    edit_json(target / "config.json", **MIXED)  # so the head has a window too
    jobs = [(STEM[:40], replace(LONG, temperature=1.5, max_tokens=150))] * 2
    speculation = {"method": "mtp"} | TREE
    unsplit = engine_for(target, speculation=speculation, **SPLIT | {"kv_cache_tokens": 400})
    assert unsplit.kv_cache_manager.window_manager is None
    split = split_engine(target, speculation=speculation)
    replies, others = ([run(engine, job)[0] for job in jobs] for engine in (split, unsplit))
    assert answers(replies) == answers(run(one_pool_engine(target), *jobs))
    assert replies[1].cached_tokens == 36
    for reply, other in zip(replies, others, strict=True):
        assert reply.finish.metrics.accepted_tokens == other.finish.metrics.accepted_tokens
    assert_drafts_were_accepted_and_rejected(replies)


def test_tensor_parallel_ranks_agree_with_one_pool(models):
    jobs = JOBS[:2]
    plain = Replica(models[0], **PLAIN, tensor_parallel_size=2).run(jobs)
    replica = Replica(models[0], speculation={"model": str(models[1])} | TREE, tensor_parallel_size=2, **SPLIT)
    assert replica.engines[0].kv_cache_manager.window_manager
    replies = replica.run(jobs)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


def test_positions_on_three_axes_change_no_token(tmp_path):
    save_qwen_vl(tmp_path)
    text_config = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_json(tmp_path / "config.json", text_config=text_config | MIXED | {"layer_types": None})
    assert answers(run(split_engine(tmp_path, **PLAIN), *JOBS[:2])) == answers(
        run(one_pool_engine(tmp_path), *JOBS[:2])
    )


def test_beams_change_no_token(models, one_pool):
    jobs = [(STEM[:length], SamplingParams(temperature=0, max_tokens=30, num_beams=3)) for length in (5, 42, 149)]
    assert answers(run(split_engine(models[0], **PLAIN), *jobs)) == answers(run(one_pool, *jobs))


def test_a_hit_needs_its_window_and_a_long_sequence_spares_the_windows_that_may_be_hit(models, one_pool):
    engine = split_engine(models[0], **PLAIN, kv_cache_tokens=16384)

    def num_cached_tokens(prompt):
        job = (prompt, replace(LONG, max_tokens=20))
        [reply] = run(engine, job)
        assert answers([reply]) == answers(run(one_pool, job))
        return reply.cached_tokens

    assert num_cached_tokens(STEM) == 0
    assert num_cached_tokens(random_prompt(900, 1)) == 0  # more than the window pool holds
    assert num_cached_tokens(STEM) == 148
    run(engine, *short_jobs(100))
    assert num_cached_tokens(STEM[:80] + random_prompt(50, 3)) == 0  # only the full layers still have these
    assert num_cached_tokens(random_prompt(900, 2)) == 0
    assert num_cached_tokens(STEM[:80] + random_prompt(50, 4)) == 80


@pytest.mark.parametrize("caching", [False, True])
def test_a_pinned_prompt_keeps_its_window(models, one_pool, caching):
    pinned = (tuple(STEM[:50]),)
    engine = split_engine(models[0], **PLAIN, pinned_prompts=pinned, enable_prefix_caching=caching)
    run(engine, *short_jobs(100))
    [reply] = run(engine, JOBS[0])
    assert reply.cached_tokens == 48 and answers([reply]) == answers(run(one_pool, JOBS[0]))


@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
def test_random_handoffs_change_no_token(models, one_pool, clock, monkeypatch, overlap):  # noqa: F811
    monkeypatch.setattr(handoffs, "SMALL", SPLIT)
    monkeypatch.setattr(handoffs.worker, "_CHUNK_BYTES", 60_000 if overlap else 16_000)  # over and under a window
    speculation = {"model": str(models[1]), "num_speculative_tokens": 4}
    cluster = handoffs.Cluster(models[0], clock, speculation=speculation, async_scheduling=overlap)
    assert cluster.decode.kv_cache_manager.window_manager
    for seed, fault_rate in enumerate(handoffs.FAULT_RATES * 2):
        requests, outputs = cluster.run(f"{seed} {overlap}", fault_rate)
        assert answers(outputs) == answers(run_requests(one_pool, requests)), seed
        assert cluster.prefill.stats().kv_blocks_used == cluster.decode.stats().kv_blocks_used == 0, seed
    assert {"done", "given_up"} <= set(cluster.decode.engine_metrics.handoffs)


@pytest.mark.parametrize(("rows", "prompt_length", "num_drafts"), [(4, 30, MAX_NODES), (1024, 2500, 0)])
def test_the_window_pool_suffices_for_two_of_the_largest_steps(rows, prompt_length, num_drafts):
    harness = Harness(blocks=2000, size=BLOCK_SIZE, max_num_seqs=1, rows=rows, overlap=True)
    pool = BlockPool(num_window_blocks(WINDOW, BLOCK_SIZE, BatchLimits(1, rows, rows), num_pinned_blocks=0))
    harness.kv_cache_manager.window_manager = SlidingWindowManager(pool, BLOCK_SIZE, WINDOW)
    chain = DraftTree()
    for node in range(num_drafts):
        chain.add(0, ROOT + node, 1.0, DraftSource.OWN_TEXT)
    available = []
    harness.add(request("long", [1] * prompt_length, max_tokens=20))
    harness.drain(
        draft=lambda entry, _: chain if entry.should_sample else NO_DRAFT,
        in_flight=lambda: available.append(pool.available),
    )
    assert min(available) < pool.total / 10
    assert pool.available == pool.total


def test_the_memory_that_windows_do_not_need_becomes_capacity(models, monkeypatch):
    budget = 2 << 20
    monkeypatch.setattr(sizing, "_CPU_KV_BYTES", budget)
    sized = SPLIT | PLAIN | {"kv_cache_tokens": None}
    split = split_engine(models[0], **sized)
    unsplit = engine_for(models[0], **sized | {"role": "prefill"})
    for engine in (split, unsplit):
        assert sum(pool.pages.nbytes for pool in engine._runner.pools) == pytest.approx(budget, rel=0.01)
    assert split.stats().kv_blocks_total > 2 * unsplit.stats().kv_blocks_total  # one layer in three is full
