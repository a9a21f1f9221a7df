"""Decoders that have no file of ours, through transformers' own models."""

import logging
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers.models.olmo2 import modeling_olmo2

from outrider import SamplingParams
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from tests.tiny import (
    WINDOWED,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    edit_json,
    engine_for,
    run,
    save_model,
)
from tests.workers.layers.published import edit_tensors
from tests.workers.models.test_decoder import PROMPT, our_logits, their_logits
from tests.workers.models.test_families import SHORT_JOBS

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "pad_token_id": None}
EXPERTS = {"num_experts": 8, "num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
FAMILIES = {
    "Apertus": {},
    "Cohere2": WINDOWED,
    "Ernie4_5": {},
    "Exaone4": WINDOWED,
    "Gemma": {},
    "Glm4": {},
    "GPT2": {},
    "GPTNeoX": {},
    "MiniCPM3": {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "scale_emb": 2, "dim_model_base": 32},
    "Olmo2": {},
    "Olmoe": EXPERTS,
    "OPT": {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "Phi": {},
    "Qwen2Moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "SeedOss": {},
    "Starcoder2": {"sliding_window": 20},
}


def save(folder, family, **overrides):
    save_model(folder, family, **SIZES | FAMILIES.get(family, {}) | overrides)
    return folder


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    assert Checkpoint(config_for(save(tmp_path, family))).model_config.is_foreign
    assert_close(our_logits(tmp_path), their_logits(tmp_path), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("family", "quantization"), [("Cohere2", "none"), ("GPT2", "int8"), ("Olmoe", "int4")])
def test_trees_with_a_prefix_cache_and_preemption_change_no_answer(tmp_path, family, quantization):
    oracle = Oracle()
    settings = {"kv_cache_tokens": 128, "block_size": 4, "dtype": "bfloat16", "quantization": quantization}
    engine = engine_for(save(tmp_path, family), oracle, **settings)
    alone = [
        run(engine, (prompt, replace(params, speculation=False, cache_salt=str(params.seed))))[0]
        for prompt, params in SHORT_JOBS
    ]
    oracle.learn(SHORT_JOBS, alone)
    replies = run(engine, *SHORT_JOBS)
    assert answers(replies) == answers(alone)
    assert engine.stats().preemptions > 0 and any(reply.cached_tokens for reply in replies)
    assert_drafts_were_accepted_and_rejected(replies)


def test_gpt2_as_it_was_published_with_no_prefix_and_with_its_masks(tmp_path):
    expected = our_logits(save(tmp_path, "GPT2"))
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    edit_tensors(
        tmp_path, lambda tensors: masks | {name.removeprefix("transformer."): tensors[name] for name in tensors}
    )
    assert torch.equal(our_logits(tmp_path), expected)


def change_mlp(monkeypatch, change):
    forward = modeling_olmo2.Olmo2MLP.forward
    monkeypatch.setattr(modeling_olmo2.Olmo2MLP, "forward", lambda self, x: forward(self, change(x)))


def test_a_model_that_mixes_rows_outside_attention_is_refused(tmp_path, monkeypatch):
    change_mlp(monkeypatch, lambda x: x + x.roll(1, 1))
    with pytest.raises(StartupError, match=r"'olmo2' is not supported.* other results in chunks"):
        engine_for(save(tmp_path, "Olmo2"))


def test_a_model_whose_last_bits_vary_is_served_without_speculation(tmp_path, monkeypatch, caplog):
    change_mlp(monkeypatch, lambda x: x * (1 + 1e-6 * (x.shape[1] > 4)))
    with caplog.at_level(logging.WARNING):
        engine = engine_for(save(tmp_path, "Olmo2"))
    [reply] = run(engine, (PROMPT[:5] * 9, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)))
    assert "speculation is off" in caplog.text and "drafters: none" in engine.summary
    assert len(reply.tokens) == 20 and not reply.finish.metrics.draft_tokens


@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        ({"model_type": "gemma2"}, {}, "takes a softcap"),
        ({"model_type": "bert"}, {}, "neither causal nor a sliding window"),
        ({"model_type": "bloom"}, {}, "'bloom' is not supported"),
        ({"model_type": "llama4_text"}, {}, "chunked_attention"),
        ({"model_type": "deepseek_v32"}, {}, "'deepseek_v32'.* is not supported"),
        ({"num_hidden_layers": 10**9}, {}, "up to 1024"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, "changes with the length"),
        ({}, {"tensor_parallel_size": 2}, "tensor_parallel_size of 1"),
        ({}, {"max_loras": 1}, "no LoRA adapters"),
    ],
)
def test_what_cannot_run_so_is_refused_from_the_config(tmp_path, config, settings, reason):
    edit_json(save(tmp_path, "Olmo2") / "config.json", "architectures", **config)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=reason):
        Checkpoint(config_for(tmp_path, **settings))
