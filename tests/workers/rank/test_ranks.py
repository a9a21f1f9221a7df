"""Several ranks against one."""

import os
import signal
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from outrider import LLM, SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.parallel.heartbeat import RankLost
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from outrider.workers.engine.startup import start_engine
from outrider.workers.models.loading import load_decoder
from tests.ranks import Replica, meshes_for, together
from tests.tiny import (
    SMOLLM,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    engine_for,
    random_prompt,
    run,
    save_model,
)
from tests.workers.models.test_decoder import logits_of, our_logits

JOB = (random_prompt(30), SamplingParams(seed=1, max_tokens=40, logprobs=2, ignore_eos=True))
SPREAD = {"data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    save_model(folder, "Qwen3Moe")
    return folder


@pytest.mark.parametrize(
    ("family", "overrides", "tp", "dp", "spread"),
    [
        ("Llama", {"attention_bias": True, "mlp_bias": True}, 2, 1, False),
        ("Llama", {"num_attention_heads": 12, "num_key_value_heads": 3, "tie_word_embeddings": True}, 2, 1, False),
        ("Qwen2", {}, 3, 1, False),
        ("Qwen3", {"num_key_value_heads": 1}, 4, 1, False),
        ("Mixtral", {}, 3, 1, False),
        ("Mixtral", {}, 2, 2, True),
        ("Qwen3Moe", {}, 1, 3, True),
        ("Glm4Moe", {}, 2, 2, False),
        ("Glm4Moe", {"attention_bias": True}, 3, 1, True),
        ("Glm4Moe", {}, 2, 2, True),
    ],
)
def test_logits_match_one_rank_and_no_rank_holds_all(tmp_path, family, overrides, tp, dp, spread):
    save_model(tmp_path, family, **overrides)
    config = config_for(tmp_path, tensor_parallel_size=tp, data_parallel_size=dp, enable_expert_parallel=spread)
    prompts = [random_prompt(50 - 20 * rank, rank) for rank in range(dp)]
    expected = [our_logits(tmp_path, prompt) for prompt in prompts]
    checkpoint = Checkpoint(config)

    def logits(mesh):
        decoder = load_decoder(config, checkpoint, NumbaOps(1), mesh)
        return logits_of(decoder, prompts[mesh.dp.rank], len(prompts[0])), tuple(decoder.loader.weights.checksums)

    results, checksums = zip(*together(logits, meshes_for(checkpoint.layout)), strict=True)
    assert_close(list(results), [one for one in expected for _ in range(tp)], atol=1e-4, rtol=0)
    assert len(set(checksums)) == (tp * dp if spread else tp)


def test_a_dp_rank_with_no_work_leaves_no_trace_and_then_takes_a_request(mixture):
    replica = Replica(mixture, **SPREAD)
    idle = replica.engines[1].stats()
    near_the_limit = (random_prompt(250), JOB[1])
    first = replica.run([JOB, near_the_limit], [])
    assert replica.engines[1].stats() == idle and (idle.steps, idle.kv_blocks_cached) == (0, 0)
    busy = replica.engines[0].stats()
    second = replica.run([], [JOB, near_the_limit])
    assert replica.engines[0].stats() == busy
    assert answers(second) == answers(first) == answers(replica.run([JOB], [near_the_limit]))
    assert [reply.cached_tokens for reply in second] == [0, 0] and len(second[1].tokens) == 6


def test_one_dp_rank_speculates_while_the_other_has_opted_out(mixture):
    oracle = Oracle()
    replica, opted_out = Replica(mixture, oracle, **SPREAD), (JOB[0], replace(JOB[1], speculation=False))
    expected = replica.run([opted_out], [])
    oracle.learn([JOB], expected)
    drafted, plain = replica.run([JOB], [opted_out])
    assert answers([drafted, plain]) == answers(expected) * 2
    assert (plain.finish.metrics.steps, plain.finish.metrics.draft_tokens) == (40, 0)
    assert_drafts_were_accepted_and_rejected([drafted])


def test_a_tp_rank_whose_logits_are_nudged_still_commits_the_first_ranks_tokens(tiny_model):
    class Nudged(NumbaOps):
        def sample(self, logits, *rest):
            return super().sample(logits + 3 * torch.randn_like(logits), *rest)

    expected, oracle = Replica(tiny_model, tensor_parallel_size=2).run([JOB]), Oracle()
    oracle.learn([JOB], expected)
    replica = Replica(tiny_model, oracle, ops_of=lambda rank: Nudged(1) if rank else None, tensor_parallel_size=2)
    replies = replica.run([JOB])
    assert answers(replies) == answers(expected)
    assert [token for step in replica.followed[1] for token in step] == expected[0].tokens
    assert_drafts_were_accepted_and_rejected(replies)


def test_layouts_that_the_model_cannot_take(tiny_model, mixture):
    with pytest.raises(StartupError, match="tensor_parallel_size is 7, but the model has 6 heads"):
        Checkpoint(config_for(tiny_model, tensor_parallel_size=7))
    with pytest.raises(StartupError, match="8 experts cannot be spread over 10 ranks"):
        Checkpoint(config_for(mixture, tensor_parallel_size=5, **SPREAD))
    dense = Checkpoint(config_for(tiny_model, **SPREAD))
    assert not dense.layout.expert_parallel and "has no experts" in dense.notices[0]


def test_one_changed_weight_changes_the_fingerprint_and_ranks_that_differ_do_not_start(tmp_path):
    for name in "ab":
        save_model(tmp_path / name)
    before = engine_for(tmp_path / "b").fingerprint
    tensors = load_file(tmp_path / "b" / "model.safetensors")
    tensors["lm_head.weight"][100, 7] += 0.01
    save_file(tensors, tmp_path / "b" / "model.safetensors")
    assert engine_for(tmp_path / "a").fingerprint == before != engine_for(tmp_path / "b").fingerprint

    def start(mesh):
        config = config_for(tmp_path / "ab"[mesh.dp.rank], data_parallel_size=2)
        start_engine(config, Checkpoint(config), mesh)

    with pytest.raises(StartupError, match="different models"):
        together(start, meshes_for(config_for(tmp_path, data_parallel_size=2).layout))


def test_llm_runs_a_real_model_on_uneven_shards_and_outlives_a_rank():
    others = set(psutil.Process().children())
    plain, sizes = {"method": "none"}, {"dtype": "float32", "max_num_batched_tokens": 32}
    llm = LLM(SMOLLM, tensor_parallel_size=2, speculative_config=plain, **sizes)
    params = SamplingParams(temperature=0, max_tokens=12, logprobs=1)
    [output] = llm.generate("The capital of France is", params)
    [alone] = run(engine_for(SMOLLM, speculation=plain, **sizes), (output.prompt_token_ids, params))
    assert output.outputs[0].token_ids == alone.tokens and "Paris" in output.outputs[0].text
    ours, theirs = ([one.logprob for one in reply.logprobs] for reply in (output.outputs[0], alone))
    assert ours == pytest.approx(theirs, abs=1e-3)

    [follower] = set(psutil.Process().children()) - others
    os.kill(follower.pid, signal.SIGKILL)
    with pytest.raises(RankLost):
        llm.generate("abc", params)
    assert llm.generate("The capital of France is", params)[0].outputs[0].logprobs == output.outputs[0].logprobs
    del llm
    assert set(psutil.Process().children()) <= others


def test_llm_refuses_data_parallelism(tiny_model):
    with pytest.raises(StartupError, match="needs `outrider serve`"):
        LLM(tiny_model, data_parallel_size=2)
