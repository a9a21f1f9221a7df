"""Published formats in a running model: against transformers, split over ranks, with adapters, and as drafters."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from outrider import SamplingParams
from outrider.kernels.reference import ReferenceOps
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.models.loading import load_decoder
from tests.adapters import save_adapter
from tests.ranks import meshes_for, together
from tests.tiny import (
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    edit_json,
    engine_for,
    random_prompt,
    run,
    run_requests,
)
from tests.workers.layers.published import (
    CPU,
    STORED,
    copy_of,
    edit_tensor,
    edit_tensors,
    matrices_of,
    reader_of,
    save_dequantized,
)
from tests.workers.layers.test_published_values import DOWN, EXPERT, GATE, NAMES, K, Q, V
from tests.workers.layers.test_quantization import SHORT_JOBS, Recording
from tests.workers.models.test_decoder import logits_of, our_logits, their_logits

PROMPT = random_prompt(20)
SMALL = {"max_num_batched_tokens": 32, "cpu_threads": 1, "enable_prefix_caching": False}


def on_ranks(folder, tp=1, **settings):
    """Rank 0's logits, and the type in which each rank keeps each weight."""
    config = config_for(folder, tensor_parallel_size=tp, dtype="float32", **settings)
    checkpoint = Checkpoint(config)

    def rank(mesh):
        ops = Recording()
        ops.reads_fp8 = True
        return logits_of(load_decoder(config, checkpoint, ops, mesh), PROMPT, len(PROMPT)), ops.stored

    logits, stored = zip(*together(rank, meshes_for(checkpoint.layout)), strict=True)
    return logits[0], stored


def expected_logits(folder, root):
    return their_logits(save_dequantized(folder, root / "dequantized"), PROMPT)


@pytest.mark.parametrize("name", NAMES)
def test_it_stays_packed_and_matches_transformers_on_one_rank_and_two(tmp_path, name):
    expected = expected_logits(STORED / name, tmp_path)
    num_wide = 2 if name == "gptq_dynamic" or "experts" in name else 1  # the embedding, and k_proj or the router
    for tp in (1, 2):
        logits, stored = on_ranks(STORED / name, tp)
        assert_close(logits, expected, atol=1e-4, rtol=0)
        assert [rank.count(torch.float32) for rank in stored] == [num_wide] * tp


@pytest.mark.parametrize(
    ("name", "tp", "spread"), [("gptq_act_order", 3, False), ("awq_experts", 3, False), ("awq_experts", 2, True)]
)
def test_uneven_shards_and_spread_experts(tmp_path, name, tp, spread):
    logits, _ = on_ranks(STORED / name, tp, enable_expert_parallel=spread)
    assert_close(logits, expected_logits(STORED / name, tmp_path), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["gptq_dynamic", "gptq_act_order", "ct_mixed_floats", "ct_mxfp4", "awq_experts"])
def test_the_cpu_s_kernels_stay_close_to_the_reference(name):
    """They round activations."""
    expected = our_logits(STORED / name, PROMPT, ReferenceOps(CPU), dtype="float32")
    logits = our_logits(STORED / name, PROMPT, dtype="float32")
    assert (logits - expected).norm() < 0.05 * expected.norm()


def test_int8_stays_packed_on_kernels_that_do_not_read_fp8():
    ops = Recording()
    our_logits(STORED / "ct_w8a8", PROMPT, ops)
    assert ops.stored.count(torch.int8) == 4


def test_merged_nvfp4_layers_keep_their_own_global_scales(tmp_path):
    folder = copy_of("ct_nvfp4", tmp_path)
    for layer, factor in ((K, 3.0), (GATE, 0.3)):
        edit_tensor(folder, f"{layer}.weight_global_scale", lambda scale, factor=factor: factor * scale)
    logits, [stored] = on_ranks(folder)
    assert_close(logits, expected_logits(folder, tmp_path), atol=1e-4, rtol=0)
    assert stored.count(torch.uint8) == 4


def test_the_stored_act_order_checkpoint_scatters_its_groups():
    read = reader_of(STORED / "gptq_act_order")
    assert all(isinstance(read(layer), torch.Tensor) for layer in (Q, DOWN, "lm_head"))


def test_an_act_order_head_can_be_the_embedding_too(tmp_path):
    folder = copy_of("gptq_act_order", tmp_path)
    twin = save_dequantized(folder, tmp_path / "dequantized")
    edit_tensors(twin, lambda tensors: tensors | {"model.embed_tokens.weight": tensors["lm_head.weight"].clone()})
    edit_tensor(folder, "model.embed_tokens.weight", lambda _: None)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_close(on_ranks(folder)[0], their_logits(twin, PROMPT), atol=1e-4, rtol=0)


def test_compressed_tensors_in_act_order(tmp_path):
    """Its writer no longer makes these, so the groups of a file in plain order are dealt out anew."""
    folder = copy_of("ct_w4a16", tmp_path)
    before = reader_of(folder)(DOWN)
    groups = (torch.randperm(192, generator=torch.Generator().manual_seed(0)) // 64).int()
    edit_tensor(folder, f"{DOWN}.weight_g_idx", lambda _: groups)
    assert torch.equal(matrices_of(folder)[DOWN], (before.codes - 8.0) * before.scales[0].values[:, groups])
    assert_close(on_ranks(folder, 2)[0], expected_logits(folder, tmp_path), atol=1e-4, rtol=0)


def test_merged_layers_may_have_orders_of_their_own(tmp_path):
    folder = copy_of("gptq_act_order", tmp_path)
    edit_tensor(folder, f"{K}.g_idx", lambda groups: groups.roll(1))
    edit_tensor(folder, f"{V}.g_idx", lambda groups: groups.sort().values)
    assert_close(on_ranks(folder)[0], expected_logits(folder, tmp_path), atol=1e-4, rtol=0)


def test_experts_in_act_order_are_widened_with_a_warning(tmp_path, caplog):
    folder = copy_of("ct_w4a16_asymmetric_experts", tmp_path)
    for index in "012":
        edit_tensor(folder, f"{EXPERT.replace('1', index)}.weight_g_idx", lambda _: torch.arange(64) % 2)
    assert_close(on_ranks(folder)[0], expected_logits(folder, tmp_path), atol=1e-4, rtol=0)
    assert "model.layers.0.mlp.experts are in act-order" in caplog.text


@pytest.mark.parametrize("name", ["awq_experts", "gptq_act_order", "modelopt_mixed"])
def test_it_can_be_rounded_to_int8_as_it_loads(tmp_path, name):
    twin = save_dequantized(STORED / name, tmp_path / "dequantized")
    assert torch.equal(on_ranks(STORED / name, quantization="int8")[0], on_ranks(twin, quantization="int8")[0])


@pytest.mark.parametrize("name", ["awq", "gptq_act_order"])
def test_an_adapter_adds_to_it(tmp_path, name):
    folder = copy_of(name, tmp_path)
    twin = save_dequantized(folder, tmp_path / "dequantized")
    adapter = save_adapter(twin, tmp_path / "adapter")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True)

    def logprobs(engine, adapter):
        [output] = run_requests(engine, engine.input_processor.requests(PROMPT, params, adapter=adapter))
        return [token.logprob for token in output.logprobs]

    packed, plain = (
        engine_for(model, ops=ReferenceOps(CPU), dtype="float32", max_loras=1, **SMALL) for model in (folder, twin)
    )
    expected = logprobs(plain, adapter)
    assert logprobs(packed, adapter) == pytest.approx(expected, abs=2e-4)
    assert logprobs(packed, None) != pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("target", "drafter"), [("ct_w8a8", "gptq_v1_asymmetric"), ("awq", "modelopt_nvfp4")])
def test_it_drafts_for_the_same_model_in_another_format(tmp_path, target, drafter):
    speculation = {"model": str(copy_of(drafter, tmp_path)), "tree_width": 2, "tree_depth": 3}
    engine = engine_for(copy_of(target, tmp_path), speculation=speculation, dtype="bfloat16", **SMALL)
    jobs = SHORT_JOBS[:2]
    replies = run(engine, *jobs)
    plain = run(engine, *[(prompt, replace(params, speculation=False)) for prompt, params in jobs])
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)
    assert replies[1].finish.metrics.accepted_tokens > 5  # of 20 that are sampled, which no lookup would guess
