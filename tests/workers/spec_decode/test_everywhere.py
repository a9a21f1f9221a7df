"""The model's own copy and block drafters, beside the features that could break them."""

from dataclasses import replace

import pytest
import torch

from outrider import SamplingParams
from outrider.workers.core.errors import StartupError
from outrider.workers.spec_decode import self_draft
from tests.captured import Replayer
from tests.heads.formats import save_drafter
from tests.ranks import Replica
from tests.tiny import (
    answers,
    assert_drafts_were_accepted_and_rejected,
    cheap_drafts,
    engine_for,
    random_prompt,
    run,
    save_model,
    save_tokenizer,
)
from tests.workers.spec_decode.test_equivalence import JOBS, TREE
from tests.workers.test_equivalence import PLAIN

SELF = {"method": "self_draft"}
TIGHT = {"kv_cache_tokens": 256, "max_num_batched_tokens": 29, "block_size": 4}


def saved(folder, family="Llama", **sizes):
    save_model(folder, family, torch.bfloat16, **sizes)
    save_tokenizer(folder)
    return folder


@pytest.mark.parametrize("family", ["Llama", "Qwen3Moe", "Gemma4Text", "GptOss", "DeepseekV3", "Olmo3"])
def test_a_copy_agrees_on_most_sampled_tokens_and_needs_no_cache(tmp_path, family):
    """On noise, where lookup has nothing."""
    model, fields = saved(tmp_path, family), {"max_tokens": 60, "ignore_eos": True, "logprobs": 1}
    jobs = [(random_prompt(70, seed), SamplingParams(seed=seed, **fields)) for seed in range(3)]
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_tokens": 4096}
    plain, engine = engine_for(model, **PLAIN), engine_for(model, speculation=SELF | TREE, **settings)
    replies = run(engine, *jobs)
    assert answers(replies) == answers(run(plain, *jobs))
    assert sum(reply.finish.metrics.steps for reply in replies) < 0.5 * 180
    assert len(engine._runner.pools) == len(plain._runner.pools)


@pytest.mark.parametrize("kind", ["self_draft", "dflash", "rnn"])
@pytest.mark.parametrize(
    ("layout", "settings"),
    [({}, {"async_scheduling": True, "recorder": Replayer, **TIGHT}), ({"tensor_parallel_size": 2}, {})],
    ids=["padded graphs, overlap and preemption", "two ranks"],
)
def test_the_answer_is_that_of_plain_decoding_also_under_a_grammar(tmp_path, kind, layout, settings):
    model, speculation = tmp_path, SELF
    if kind == "self_draft":
        saved(tmp_path)
    else:
        drafter = save_drafter("block", tmp_path, kind=kind)
        model, speculation = drafter.target, {"method": "dflash", "model": str(drafter.head)}
    guided = (*JOBS[1], {"grammar": "start: /[a-d]{40}/"})
    near_the_end = (random_prompt(240), replace(JOBS[0][1], max_tokens=15))
    jobs = [*JOBS[:4], guided, near_the_end]
    if layout:
        replica = Replica(model, speculation=speculation | TREE, **layout)
        replies = replica.run(jobs)
        plain = replica.run([(job[0], replace(job[1], speculation=False, cache_salt="a"), *job[2:]) for job in jobs])
    else:
        replies = run(engine_for(model, speculation=speculation | TREE, **settings), *jobs)
        plain = run(engine_for(model, **PLAIN), *jobs)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


def test_a_copy_is_the_default_for_a_large_16_bit_model_that_leaves_room(tiny_model, monkeypatch):
    def has_copy(**settings):
        engine = engine_for(tiny_model, speculation={"adaptive": True}, costs=cheap_drafts(), **settings)
        return self_draft.NAME in engine.summary

    assert not has_copy()
    monkeypatch.setattr(self_draft, "_FEWEST_PARAMETERS", 0)
    assert has_copy() and not has_copy(quantization="int8")
    monkeypatch.setattr(self_draft, "spare_host_memory", lambda: 1000)
    assert not has_copy()


@pytest.mark.parametrize(
    ("family", "settings", "reason"), [("Lfm2", {}, "recurrent"), ("Llama", {"quantization": "int4"}, "as small as")]
)
def test_a_model_that_cannot_have_a_copy_says_why(tmp_path, family, settings, reason):
    with pytest.raises(StartupError, match=f"cannot draft for itself: .*{reason}"):
        engine_for(saved(tmp_path, family), speculation=SELF, **settings)


def test_a_block_drafter_serves_a_hybrid(tmp_path):
    drafter = save_drafter("block", tmp_path, family="Qwen3_5Text")
    replies = run(engine_for(drafter.target, speculation=TREE | {"model": str(drafter.head)}), *JOBS)
    assert answers(replies) == answers(run(engine_for(drafter.target, **PLAIN), *JOBS))
    assert_drafts_were_accepted_and_rejected(replies)
