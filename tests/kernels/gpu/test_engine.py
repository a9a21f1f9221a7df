"""The whole step path on the Triton kernels."""

import pytest
import torch

from outrider import SamplingParams
from outrider.kernels.reference import ReferenceOps
from tests.captured import Replayer, StrictReplayer, outside_the_capture
from tests.heads.formats import save_drafter
from tests.kernels.gpu.interpreter import available_ops
from tests.tiny import Oracle, assert_drafts_were_accepted_and_rejected, engine_for, random_prompt, run, save_model

triton = pytest.importorskip("triton")


def test_speculation_on_triton_gives_the_tokens_of_plain_decoding_on_numba(tmp_path):
    save_model(tmp_path, "Qwen3", num_hidden_layers=1, use_sliding_window=True, sliding_window=20, max_window_layers=0)
    jobs = [
        (random_prompt(21), SamplingParams(temperature=0, max_tokens=10, logprobs=2, ignore_eos=True)),
        (random_prompt(5), SamplingParams(seed=1, top_k=20, top_p=0.9, max_tokens=10, ignore_eos=True)),
    ]
    expected, oracle = run(engine_for(tmp_path, speculation={"method": "none"}), *jobs), Oracle()
    oracle.learn(jobs, expected)
    with available_ops() as ops:
        replies = run(
            engine_for(tmp_path, oracle, ops, device=ops.device.type, max_num_batched_tokens=8, max_model_len=48), *jobs
        )
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    ours, theirs = ([one.logprob for one in reply.logprobs] for reply in (replies[0], expected[0]))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
    assert_drafts_were_accepted_and_rejected(replies)


def test_int4_weights_and_an_int8_cache_give_the_tokens_of_the_reference(tmp_path):
    save_model(tmp_path, num_hidden_layers=1)
    job = (random_prompt(5), SamplingParams(temperature=0, max_tokens=4, ignore_eos=True))
    settings = {"quantization": "int4", "kv_cache_dtype": "int8", "max_num_batched_tokens": 8, "max_model_len": 16}
    settings |= {"speculation": {"method": "none"}}
    [expected] = run(engine_for(tmp_path, ops=ReferenceOps(torch.device("cpu")), **settings), job)
    with available_ops() as ops:
        [reply] = run(engine_for(tmp_path, ops=ops, device=ops.device.type, **settings), job)
    assert reply.tokens == expected.tokens
    assert [kind.inputs for kind in ops.inventory.matrices] == [48, 96, 80]  # qkv and gate_up are of one size


def test_mtp_with_experts_grows_the_same_trees_on_triton_and_nothing_captured_needs_the_host(tmp_path):
    target = save_drafter("glm", tmp_path, modules=2, num_hidden_layers=1).target
    job = (random_prompt(5), SamplingParams(seed=1, temperature=3, max_tokens=9, ignore_eos=True))
    tree = {"method": "mtp", "num_speculative_tokens": 3, "tree_width": 2, "tree_depth": 3}
    settings = {"speculation": tree, "max_num_batched_tokens": 8, "max_num_seqs": 1, "max_model_len": 16}
    [expected], before = run(engine_for(target, async_scheduling=False, **settings), job), Replayer.replays
    with available_ops() as ops, pytest.MonkeyPatch.context() as patch:
        if not (on_gpu := ops.device.type == "cuda"):
            patch.setattr(triton.JITFunction, "run", outside_the_capture(triton.JITFunction.run))
        settings |= {"device": ops.device.type, "recorder": None if on_gpu else StrictReplayer}
        engine = engine_for(target, ops=ops, async_scheduling=False, **settings)
        [reply] = run(engine, job)
    assert all(finding.ok for finding in engine.findings) and (on_gpu or Replayer.replays > before + 3)
    assert reply.tokens == expected.tokens
    assert reply.finish.metrics.accepted_tokens == expected.finish.metrics.accepted_tokens > 0
