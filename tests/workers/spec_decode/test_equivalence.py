"""The first promise, with model drafters."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.heads.formats import save_drafter
from tests.ranks import Replica
from tests.tiny import (
    answers,
    assert_drafts_were_accepted_and_rejected,
    cheap_drafts,
    edit_json,
    engine_for,
    run,
    save_model,
    save_tokenizer,
)
from tests.workers.test_equivalence import JOBS as LONG_JOBS
from tests.workers.test_equivalence import PLAIN

JOBS = [(prompt, replace(params, max_tokens=50)) for prompt, params in LONG_JOBS]
TREE = {"tree_width": 3, "tree_depth": 4}


def twin(folder, noise, family="Mistral", **overrides):
    """A target, and a drafter that is the target with its head disturbed."""
    save_model(folder / "target", family, torch.bfloat16, **overrides)
    save_tokenizer(folder / "target")
    head = shutil.copytree(folder / "target", folder / "head")
    tensors = load_file(head / "model.safetensors")
    tensors["lm_head.weight"] += noise * torch.randn(260, 48, generator=torch.Generator().manual_seed(0))
    save_file(tensors, head / "model.safetensors")
    return folder / "target", head


@pytest.fixture(scope="module", params=["draft_model", "eagle", "eagle3", "glm", "mimo", "block", "self_draft"])
def drafted(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "self_draft":
        target, _ = twin(folder, 0, "Gemma3Text", tie_word_embeddings=False)
        return target, {"method": "self_draft"}, run(engine_for(target, **PLAIN), *JOBS)
    if request.param == "draft_model":
        target, head = twin(folder, 0.05, sliding_window=40)
    else:
        window = {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 0}
        options = {"glm": {"modules": 2}, "mimo": window, "block": {"kind": "dflash2", "size": 16}}.get(
            request.param, {}
        )
        drafter = save_drafter(request.param, folder, **options)
        target, head = drafter.target, drafter.head
    return target, {"model": head and str(head)}, run(engine_for(target, **PLAIN), *JOBS)


@pytest.mark.parametrize(
    ("speculation", "settings"),
    [
        (TREE, {}),
        (TREE, {"kv_cache_tokens": 256, "max_num_batched_tokens": 29, "block_size": 4}),
        ({"num_speculative_tokens": 63, "tree_width": 8}, {"max_num_seqs": 2}),
        ({"adaptive": True}, {"max_num_seqs": 1}),
    ],
    ids=["tree", "preempted and chunked", "large tree", "adaptive"],
)
def test_beside_lookup_cold_and_cached(drafted, speculation, settings):
    target, drafter, plain = drafted
    engine = engine_for(target, speculation=drafter | speculation, costs=cheap_drafts(), **settings)
    cold, cached = run(engine, *JOBS), run(engine, *JOBS)
    assert answers(cold) == answers(cached) == answers(plain)
    assert_drafts_were_accepted_and_rejected(cold + cached)


def test_a_twin_is_always_right_at_any_temperature_and_a_shorter_context_ends_its_drafts(tmp_path):
    target, head = twin(tmp_path, 0, sliding_window=None)
    speculation = {"method": "draft_model", "model": str(head), "num_speculative_tokens": 3, "tree_width": 1}
    jobs = [job for job in JOBS if not job[1].stop]
    replies = run(engine_for(target, speculation=speculation), *jobs)
    assert all(one.finish.metrics.accepted_tokens == one.finish.metrics.draft_tokens > 30 for one in replies)
    edit_json(head / "config.json", max_position_embeddings=45)
    cut_short = run(engine_for(target, speculation=speculation), *jobs)
    assert answers(cut_short) == answers(replies)
    assert [reply.finish.metrics.draft_tokens for reply in cut_short[:4]] == [9, 5, 1, 0]


def test_a_drafter_that_gives_nan_costs_only_speed(tmp_path):
    target, head = twin(tmp_path, torch.nan)
    replies = run(engine_for(target, speculation=TREE | {"model": str(head)}), *JOBS)
    assert answers(replies) == answers(run(engine_for(target, **PLAIN), *JOBS))


@pytest.mark.parametrize("kind", ["glm", "draft_model"])
def test_with_experts_spread_one_rank_drafts_while_the_other_idles_or_opts_out(tmp_path, kind):
    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    target, head = (
        (save_drafter(kind, tmp_path, modules=2).target, None) if kind == "glm" else twin(tmp_path, 0.05, "Mixtral")
    )
    replica = Replica(target, speculation=TREE | {"model": head and str(head)}, **layout)
    near_the_limit = (JOBS[7][0] * 3 + JOBS[1][0], JOBS[1][1])
    jobs = [*JOBS[:3], near_the_limit]
    opted_out = [(prompt, replace(params, speculation=False)) for prompt, params in jobs]
    plain = replica.run(opted_out, [])
    alone, idle = replica.run(jobs, []), replica.engines[1].stats()
    assert (idle.steps, idle.kv_blocks_cached) == (0, 0)
    mixed, both = replica.run(opted_out[:2], jobs[2:]), replica.run(jobs[:1], jobs[1:])
    assert answers(alone) == answers(mixed) == answers(both) == answers(plain)
    assert [reply.finish.metrics.draft_tokens > 0 for reply in mixed] == [False, False, True, True]
    assert_drafts_were_accepted_and_rejected(alone + both)


def test_with_costs_that_are_measured_at_start_up(drafted):
    """Whether it then drafts depends on the machine."""
    target, drafter, plain = drafted
    assert answers(run(engine_for(target, speculation=drafter | {"adaptive": True}), JOBS[0])) == answers(plain[:1])
