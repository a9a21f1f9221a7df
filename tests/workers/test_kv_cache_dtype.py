"""The engine with its KV cache in 8 bits."""

import pytest
import torch

from outrider.workers.layers.kv_cache import PoolKind
from tests.servers import bare_server, wait_until
from tests.tiny import answers, assert_drafts_were_accepted_and_rejected, engine_for, run, save_model
from tests.workers.kv_transfer import test_handoff as handoff
from tests.workers.spec_decode.test_equivalence import JOBS, TREE, twin
from tests.workers.test_equivalence import PLAIN

INT8 = {"kv_cache_dtype": "int8"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Only its second layer has a window, and so a pool of its own."""
    window = {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}
    return twin(tmp_path_factory.mktemp("pair"), 0.05, "Qwen3", **window)


def logprobs_of(reply):
    return torch.tensor([one.logprob for one in reply.logprobs])


def test_speculation_chunks_and_cached_prefixes_change_no_bit(pair):
    plain = engine_for(pair[0], **PLAIN, **INT8)
    expected = [run(plain, job)[0] for job in JOBS]
    speculation = {"model": str(pair[1]), **TREE}
    engine = engine_for(pair[0], speculation=speculation, max_num_batched_tokens=40, max_num_seqs=3, **INT8)
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(expected)
    assert_drafts_were_accepted_and_rejected(replies)
    assert any(reply.cached_tokens for reply in replies)
    pools = engine._runner.pools
    assert [(pool.pages.dtype, pool.kind is PoolKind.WINDOW) for pool in pools] == [
        (torch.int8, False),
        (torch.int8, True),
        (torch.int8, False),  # the drafter's
        (torch.int8, False),
    ]


def test_logprobs_move_a_little_and_so_does_the_fingerprint(pair):
    engines = [engine_for(pair[0], **PLAIN, **settings) for settings in ({}, INT8)]
    wide, narrow = (logprobs_of(run(engine, JOBS[2])[0])[:3] for engine in engines)
    assert 0 < (wide - narrow).abs().max() < 0.05
    assert engines[0].fingerprint != engines[1].fingerprint


def test_a_cpu_says_that_it_keeps_fp8_as_int8(pair, caplog):
    engine = engine_for(pair[0], **PLAIN, kv_cache_dtype="fp8_e4m3")
    assert "4,096 tokens in int8" in engine.summary and "using int8" in caplog.text
    assert engine.fingerprint == engine_for(pair[0], **PLAIN, kv_cache_dtype="int8_per_token_head").fingerprint


def test_the_same_memory_holds_more_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.workers.engine.sizing._CPU_KV_BYTES", 1 << 20)
    save_model(tmp_path, dtype=torch.bfloat16, head_dim=64)
    engines = [engine_for(tmp_path, **PLAIN, kv_cache_tokens=None, **settings) for settings in ({}, INT8)]
    wide, narrow = (engine._runner.pools[0].pages.shape[1] - 1 for engine in engines)
    assert narrow == int(wide * 128 / 68)  # a head of 64 and its scale


@pytest.mark.parametrize("prefill_tp", [1, 2])
def test_a_hand_off_moves_the_scales(pair, prefill_tp):
    speculation = {"model": str(pair[1]), "adaptive": False}
    settings = {"speculative_config": speculation, "prefill_tensor_parallel_size": prefill_tp}
    with bare_server(pair[0], **handoff.SPLIT, **INT8, **settings) as server:
        handed = handoff.ask(server, handoff.fresh(max_tokens=8))
        server.replicas[1].kill()
        wait_until(lambda: len(server.router.replicas) == 1)
        [local], [choice] = handoff.ask(server, handoff.fresh(max_tokens=8))["choices"], handed["choices"]
    assert handed["metrics"]["disaggregated"] and choice["token_ids"] == local["token_ids"]
    tolerance = 0 if prefill_tp == 1 else 0.02  # other sums, and so now and then another code
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(
        local["logprobs"]["token_logprobs"], abs=tolerance, rel=0
    )
