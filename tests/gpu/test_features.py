"""What users run, on a real device, in the default deterministic bfloat16 with graphs and overlap."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from outrider import SamplingParams
from outrider.workers.checkpoint.peft_format import describe_adapter
from outrider.workers.checkpoint.registry import read_model_config
from tests.gpu.test_engine import JOBS, PLAIN, started
from tests.heads.formats import save_drafter
from tests.heads.trained import prompt, train_drafter
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    requests_of,
    run,
    run_requests,
    save_model,
)

BF16 = {"dtype": "bfloat16"}
CRAMPED = {"kv_cache_tokens": 256, "max_num_batched_tokens": 40}
BARE_JOBS = [(tokens, replace(params, logprobs=None)) for tokens, params in JOBS]  # a graph samples for these


def assert_drafts_change_nothing(model, gpu, jobs=JOBS, **settings):
    expected = run(started(model, gpu, **BF16, **PLAIN, **settings), *jobs)
    (oracle := Oracle()).learn(jobs, expected)
    engine = started(model, gpu, proposer=oracle, speculation={"method": "ngram"}, **BF16, **CRAMPED, **settings)
    replies = run_requests(engine, [request for job in jobs for request in requests_of(engine, job)], preempt_every=5)
    assert answers(replies) == answers(expected) and engine.stats().preemptions
    assert_drafts_were_accepted_and_rejected(replies)
    bare = run(engine, *((job[0], replace(job[1], logprobs=None), *job[2:]) for job in jobs))
    assert [reply.tokens for reply in bare] == [reply.tokens for reply in expected]
    return expected


def test_trained_weights_give_the_logprobs_of_transformers_and_their_head_is_accepted(tmp_path, gpu):
    drafter = train_drafter("eagle3", tmp_path)
    tree = {"method": "eagle3", "model": str(drafter.head), "tree_width": 2, "tree_depth": 3}
    jobs = [(prompt(seed), SamplingParams(temperature=0, max_tokens=60, logprobs=0)) for seed in range(4)]
    replies = run(started(drafter.target, gpu, speculation=tree, **BF16), *jobs)
    for (tokens, _), reply in zip(jobs, replies, strict=True):
        logits = drafter.reference.target(torch.tensor([tokens + reply.tokens[:-1]])).logits[0, -60:]
        expected = logits.log_softmax(1)[range(60), reply.tokens]
        assert (torch.tensor([one.logprob for one in reply.logprobs]) - expected).abs().mean() < 0.02
        assert reply.finish.metrics.steps < 24


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Llama", {"quantization": "int4"}),
        ("Llama", {"kv_cache_dtype": "fp8"}),
        ("Qwen3_5Text", {}),
        ("NemotronH", {}),
        ("DeepseekV3", {}),
        ("Gemma3Text", {}),
    ],
    ids=["4-bit weights", "8-bit KV", "DeltaNet", "Mamba-2", "latent attention", "windows"],
)
def test_trees_and_preemption(tmp_path, gpu, family, settings):
    save_model(tmp_path, family)
    assert_drafts_change_nothing(tmp_path, gpu, **settings)


@pytest.mark.parametrize("kind", ["dflash2", "self_draft"])
def test_a_drafter_in_graphs(tmp_path, gpu, kind):
    drafter = save_drafter("block", tmp_path, kind="dflash2")
    named = {"method": kind} if kind == "self_draft" else {"model": str(drafter.head)}
    engine = started(drafter.target, gpu, speculation=named | {"tree_width": 2, "tree_depth": 4}, **BF16)
    replies = run(engine, *BARE_JOBS)
    assert answers(replies) == answers(run(started(drafter.target, gpu, **BF16, **PLAIN), *BARE_JOBS))
    assert sum(reply.finish.metrics.draft_tokens for reply in replies) > 100


def test_a_grammar(tiny_model, gpu):
    pytest.importorskip("llguidance")
    assert_drafts_change_nothing(tiny_model, gpu, [(*job, {"grammar": "start: /[a-f]{40}/"}) for job in JOBS])


def test_an_adapter(tiny_model, tmp_path, gpu):
    name = "base_model.model.model.layers.0.self_attn.v_proj.lora_{}.weight"
    factors = {name.format("A"): torch.randn(4, 48), name.format("B"): torch.randn(32, 4)}
    save_file(factors, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 4}))
    model = read_model_config(json.loads((tiny_model / "config.json").read_text()))
    adapted = [(*job, {"adapter": describe_adapter("one", tmp_path, model, 16)}) for job in JOBS[:2]]
    replies = assert_drafts_change_nothing(tiny_model, gpu, adapted + JOBS[2:], max_loras=1)
    assert replies[0].tokens != run(started(tiny_model, gpu, **BF16, **PLAIN), JOBS[0])[0].tokens


def test_an_image(tmp_path, gpu):
    pytest.importorskip("PIL")
    from outrider.serve_app.images.placing import ImagePlacer
    from outrider.serve_app.text.tokenizer import Tokenizer
    from outrider.workers.checkpoint.checkpoint import Checkpoint
    from tests.images.pictures import END, PAD, START, file_of, noise, save_qwen_vl
    from tests.tiny import config_for

    model, processor = save_qwen_vl(tmp_path, "Qwen3VL")
    placer, photo = ImagePlacer(Checkpoint(config_for(tmp_path)), Tokenizer(tmp_path, 256)), noise(196, 84)
    tokens, images = placer.place([1, 2, START, PAD, END, 3], [file_of(photo)])
    job = (tokens, SamplingParams(temperature=0, max_tokens=1, logprobs=0), {"images": images})
    [reply], ids = run(started(tmp_path, gpu, dtype="float32"), job), torch.tensor([tokens])
    logits = model(ids, **processor([photo], return_tensors="pt"), mm_token_type_ids=(ids == PAD).int()).logits
    assert reply.logprobs[0].logprob == pytest.approx(logits[0, -1].log_softmax(0).max().item(), abs=0.02)
