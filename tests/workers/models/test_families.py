"""The families beyond Llama and Qwen: in their published layouts, on two ranks, and under speculation."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider import LLM, SamplingParams
from outrider.workers.checkpoint.checkpoint import Checkpoint
from tests.adapters import describe, save_with_peft
from tests.captured import Replayer
from tests.ranks import Replica
from tests.tiny import (
    GEMMA4_EXPERTS,
    GEMMA4_SHARING,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    edit_json,
    engine_for,
    run,
    run_requests,
    save_model,
    save_tokenizer,
)
from tests.workers.layers.published import config_of, edit_tensors
from tests.workers.models.test_decoder import LONG_ROPE, PROMPT, YARN, our_logits, their_logits
from tests.workers.models.test_qwen3_5 import assert_ranks_match
from tests.workers.test_equivalence import JOBS

GROWING_QUERIES = {"rope_type": "yarn", "rope_theta": 500.0, "llama_4_scaling_beta": 0.3, **YARN}
MODELS = {
    "gemma3": ("Gemma3Text", {}),
    "gemma4 with shared KV": ("Gemma4Text", GEMMA4_SHARING),
    "gemma4 with experts": ("Gemma4Text", GEMMA4_EXPERTS),
    "gpt-oss": ("GptOss", {}),
    "ministral3": ("Ministral3", {"rope_parameters": GROWING_QUERIES}),
    "phi": ("Phi3", {"rope_parameters": LONG_ROPE}),
    "olmo3": ("Olmo3", {}),
    "granite": ("Granite", {}),
    "granite 4": ("GraniteMoeHybrid", {}),
    "nemotron": ("NemotronH", {"moe_latent_size": 36}),
    "lfm2": ("Lfm2Moe", {}),
    "deepseek": ("DeepseekV3", {}),
}
SHORT_JOBS = [(prompt, replace(params, max_tokens=30)) for prompt, params in JOBS[:4]]


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder, (family, overrides) = tmp_path_factory.mktemp("model"), MODELS[request.param]
    save_model(folder, family, **overrides)
    return folder


def test_ranks_that_repeat_kv_heads_match_transformers(model):
    assert_ranks_match(model, their_logits(model), tensor_parallel_size=3)


def test_trees_on_two_ranks_with_a_prefix_cache_and_preemption(model):
    oracle = Oracle()
    replica = Replica(model, oracle, tensor_parallel_size=2, kv_cache_tokens=128, block_size=4, dtype="bfloat16")
    alone = [
        replica.run([(prompt, replace(params, speculation=False, cache_salt=str(params.seed)))])[0]
        for prompt, params in SHORT_JOBS
    ]
    oracle.learn(SHORT_JOBS, alone)
    replies = replica.run(SHORT_JOBS)
    assert answers(replies) == answers(alone)
    assert replica.engines[0].stats().preemptions > 0 and any(reply.cached_tokens for reply in replies)
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize("settings", [{}, {"recorder": Replayer, "async_scheduling": True}], ids=["native", "padded"])
def test_replayed_steps_with_a_pool_for_the_windows_match_transformers(model, settings):
    params = SamplingParams(temperature=0, max_tokens=30, logprobs=0, ignore_eos=True)
    engine = engine_for(model, max_num_seqs=2, max_num_batched_tokens=24, **settings)
    [reply] = run(engine, (PROMPT, params))
    expected = their_logits(model, PROMPT + reply.tokens[:-1])[-30:].log_softmax(-1).max(-1)
    assert "in graphs" in engine.summary and reply.tokens == expected.indices.tolist()
    assert_close(torch.tensor([one.logprob for one in reply.logprobs]), expected.values, atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["gemma4 with shared KV", "gemma4 with experts", "phi", "nemotron", "lfm2", "deepseek"]
)
def test_an_adapter_on_joined_and_missing_projections(tmp_path, name):
    save_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    adapted = save_with_peft(
        tmp_path,
        tmp_path / "adapter",
        target_modules=r".*(self_attn|mixer)\.([qkvo]|q_[ab]|kv_a|in)_proj\w*|.*(mlp\.gate_up|conv\.in)_proj",
    )
    [engine] = Replica(tmp_path, tensor_parallel_size=2, max_loras=1).engines
    params, adapter = SamplingParams(max_tokens=1, return_logits=True), describe(tmp_path, tmp_path / "adapter")
    [reply] = run_requests(engine, engine.input_processor.requests(PROMPT, params, adapter=adapter))
    with torch.no_grad():
        assert_close(
            torch.tensor(reply.scores.logits), adapted(torch.tensor([PROMPT])).logits[0, -1], atol=5e-4, rtol=0
        )


@pytest.mark.parametrize(
    ("name", "model_type", "prefix"),
    [
        ("gemma3", "gemma3", "language_model.model."),
        ("gemma4 with shared KV", "gemma4", "model.language_model."),
        ("ministral3", "mistral3", "language_model.model."),
    ],
)
def test_the_decoder_beside_a_tower_with_no_processor_is_served_for_text(tmp_path, name, model_type, prefix):
    save_model(tmp_path, MODELS[name][0], **MODELS[name][1])
    expected, text = our_logits(tmp_path), config_of(tmp_path)
    outer = {"model_type": model_type, "tie_word_embeddings": text["tie_word_embeddings"], "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))

    def published(tensors):
        spare = {"vision_tower.a.weight": torch.ones(1), "model.embed_audio.b.weight": torch.ones(1)}
        if "gemma4" in name:
            spare[f"{prefix}layers.5.self_attn.k_proj.weight"] = torch.ones(1)
        renamed = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
        return spare | {name.replace("lm_head", "language_model.lm_head"): tensor for name, tensor in renamed.items()}

    edit_tensors(tmp_path, published)
    assert torch.equal(our_logits(tmp_path), expected)
    assert "served without images" in Checkpoint(config_for(tmp_path)).notices[-1]


@pytest.mark.parametrize(
    ("family", "removed", "older"),
    [
        (
            "Gemma3Text",
            ["layer_types", "rope_parameters"],
            {
                "sliding_window_pattern": 2,
                "rope_theta": 900.0,
                "rope_local_base_freq": 70.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
        ),
        ("Gemma4Text", ["per_layer_config"], {"global_head_dim": 32}),
        ("Olmo3", ["rope_parameters"], {"rope_theta": 5e5, "rope_scaling": {"rope_type": "yarn", **YARN}}),
        ("Mistral", [], {"layer_types": ["full_attention", "sliding_attention"], "sliding_window": 9}),
    ],
)
def test_the_keys_of_published_configs(tmp_path, family, removed, older):
    save_model(tmp_path, family)
    edit_json(tmp_path / "config.json", *removed, **older)
    assert_close(our_logits(tmp_path), their_logits(tmp_path), atol=3e-4, rtol=0)


def test_long_rope_takes_its_short_factors_only_if_the_whole_context_is_short(tmp_path):
    save_model(tmp_path, "Phi3", rope_parameters=LONG_ROPE)
    expected = their_logits(tmp_path, PROMPT[:60])
    assert_close(our_logits(tmp_path, PROMPT[:60], max_model_len=64), expected, atol=2e-4, rtol=0)
    assert not torch.allclose(our_logits(tmp_path, PROMPT[:60]), expected, atol=0.01)


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    save_model(tmp_path / "plain", "GptOss", hidden_size=64, intermediate_size=96)
    plain = load_file(tmp_path / "plain/model.safetensors")
    packed = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
        packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
    save_file(plain, tmp_path / "plain/model.safetensors", {"format": "pt"})
    save_file(packed, tmp_path / "model.safetensors")
    config = config_of(tmp_path / "plain") | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = their_logits(tmp_path / "plain")
    assert_ranks_match(tmp_path, expected, tensor_parallel_size=2)
    assert_ranks_match(tmp_path, expected, tensor_parallel_size=2, enable_expert_parallel=True)
    assert (our_logits(tmp_path) - expected).norm() < 0.1 * expected.norm()
    experts = engine_for(tmp_path)._runner._model._layers[0].mlp._experts
    assert experts.down_scales.layout.bits == experts.gate_up_scales.layout.bits == 4


def test_an_embedding_model_that_names_a_head_and_has_none(tmp_path):
    reference = save_model(tmp_path, "Qwen3")
    reference.model.save_pretrained(folder := tmp_path / "embedder", max_shard_size="100KB")
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    (folder / "modules.json").write_text("[]")
    save_tokenizer(folder)
    [embedding] = LLM(str(folder), pooling="last", speculative_config={"method": "none"}).embed([PROMPT])
    with torch.no_grad():
        expected = reference.model(torch.tensor([PROMPT])).last_hidden_state[0, -1]
    assert torch.cosine_similarity(torch.tensor(embedding), expected, 0) > 0.9999


@pytest.mark.parametrize(
    "family", ["Gemma4Text", "GptOss", "DeepseekV3", "GraniteMoeHybrid", "NemotronH", "Lfm2Moe", "Qwen3Next"]
)
def test_dp_ranks_that_hold_other_experts_are_one_model(tmp_path, family):
    save_model(tmp_path, family, **(GEMMA4_EXPERTS if family == "Gemma4Text" else {}))
    replica = Replica(tmp_path, data_parallel_size=2, enable_expert_parallel=True)
    assert replica.meshes[0].layout.expert_parallel
    first, second = replica.run(JOBS[:1], JOBS[:1])
    assert first.tokens == second.tokens
