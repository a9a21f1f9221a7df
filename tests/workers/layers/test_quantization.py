"""Weights rounded as they load, and published FP8 checkpoints."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from outrider.benchmarks import perplexity
from outrider.kernels.interface import Scales
from outrider.kernels.quantizing import dequantize, quantize, quantize_int4
from outrider.kernels.reference import ReferenceOps
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from outrider.workers.models.loading import load_decoder
from outrider.workers.spec_decode.loading import find_drafter
from tests.heads.formats import save_drafter
from tests.ranks import Replica, meshes_for, together
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    config_for,
    edit_json,
    engine_for,
    run,
    save_model,
    save_tokenizer,
)
from tests.workers.layers.published import edit_tensors
from tests.workers.models.test_decoder import PROMPT, logits_of, our_logits, their_logits
from tests.workers.spec_decode.test_equivalence import JOBS, TREE, twin

CPU, FP8 = torch.device("cpu"), torch.float8_e4m3fn
UP = "model.layers.1.mlp.up_proj.weight"
SHORT_JOBS = [(prompt, replace(params, max_tokens=20)) for prompt, params in JOBS[:4]]


def without_drafts(jobs):
    return [(prompt, replace(params, speculation=False)) for prompt, params in jobs]


def compressed(strategy, **weights):
    weights = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": strategy} | weights
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": groups}


# The settings, the scale's suffix, its block (0 is all of a dimension), and how it is stored.
FORMATS = {
    "tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (0, 0), torch.squeeze),
    "block": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "_scale_inv", (32, 32), torch.clone),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 0), torch.clone),
    "compressed tensor": (compressed("tensor"), "_scale", (0, 0), torch.flatten),
    "compressed channel": (compressed("channel"), "_scale", (1, 0), torch.Tensor.bfloat16),
    "compressed block": (compressed("block", block_structure=[20, 64]), "_scale", (20, 64), torch.Tensor.bfloat16),
}


def is_projection(name, tensor):
    return tensor.ndim == 2 and not name.endswith(("embed_tokens.weight", "lm_head.weight", ".gate.weight"))


def publish(folder, form, wide=(), also=()):
    """Gives the model in `folder` the values of FP8 weights, and returns a copy of it that is stored so."""
    (settings, suffix, block, shaped), generator = FORMATS[form], torch.Generator().manual_seed(0)
    published, tensors = shutil.copytree(folder, folder / "fp8"), load_file(folder / "model.safetensors")
    stored = dict(tensors)
    for name, weight in tensors.items():
        if (is_projection(name, weight) or name in also) and not any(part in name for part in wide):
            rows, columns = (
                torch.arange(size) // (step or size) for size, step in zip(weight.shape, block, strict=True)
            )
            grid = (0.004 + 0.02 * torch.rand(rows[-1] + 1, columns[-1] + 1, generator=generator)).bfloat16().float()
            stored[name], stored[name + suffix] = (weight / grid[rows][:, columns]).to(FP8), shaped(grid)
            tensors[name] = stored[name].float() * grid[rows][:, columns]
            for unused in ("input_scale", "k_scale"):
                stored[name.removesuffix("weight") + unused] = torch.tensor(0.5)
    edit_tensors(folder, lambda _: tensors)
    edit_tensors(published, lambda _: stored)
    edit_json(published / "config.json", quantization_config=settings)
    return published


class Recording(ReferenceOps):
    """Notes the type of every weight, and checks what `Quantized` promises."""

    def __init__(self):
        super().__init__(CPU)
        self.stored = []

    def _note(self, data, scales):
        self.stored.append(data.dtype)
        if isinstance(scales, Scales):
            assert scales.group % 16 == 0 or scales.group == data.shape[-1]
            assert scales.data.shape == (*data.shape[:-1], -(-data.shape[-1] // scales.group))

    def prepare_matrix(self, weight):
        matrix = super().prepare_matrix(weight)
        self._note(matrix.data, matrix.scales)
        return matrix

    def prepare_experts(self, count, load):
        experts = super().prepare_experts(count, load)
        self._note(experts.gate_up, experts.gate_up_scales)
        self._note(experts.down, experts.down_scales)
        return experts


def as_on_a_gpu(folder, tp=1, quantization="none"):
    """The logits, and each rank's types of weights, with kernels that read FP8."""
    config = config_for(folder, tensor_parallel_size=tp, quantization=quantization)
    checkpoint = Checkpoint(config)

    def rank(mesh):
        ops = Recording()
        ops.reads_fp8 = True
        return logits_of(load_decoder(config, checkpoint, ops, mesh), PROMPT[:20], 20), ops.stored

    logits, stored = zip(*together(rank, meshes_for(checkpoint.layout)), strict=True)
    return logits[0], stored


@pytest.mark.parametrize(("family", "tied"), [("Llama", True), ("Qwen2", False), ("Glm4Moe", False)])
def test_rounding_at_load_matches_transformers_with_rounded_weights(tmp_path, family, tied):
    save_model(tmp_path, family, tie_word_embeddings=tied)
    original, head = load_file(tmp_path / "model.safetensors"), "model.embed_tokens" if tied else "lm_head"
    in_int8 = our_logits(tmp_path, ops=ReferenceOps(CPU), quantization="int8")
    ours = {torch.int8: in_int8, FP8: as_on_a_gpu(tmp_path, quantization="fp8")[0]}
    for stored, logits in ours.items():
        rounded = {
            name: dequantize(quantize(weight, stored, torch.float32), torch.float32)
            for name, weight in original.items()
            if is_projection(name, weight) or name == f"{head}.weight"
        }
        save_file(original | rounded, tmp_path / "model.safetensors", {"format": "pt"})
        assert_close(logits, their_logits(tmp_path)[: len(logits)], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "tied", "tp"), [("Llama", True, 1), ("Glm4Moe", False, 2)])
def test_int4_matches_transformers_with_rounded_weights_and_a_head_in_int8(tmp_path, family, tied, tp):
    """TP cuts between groups, so every rank rounds as one alone would."""
    sizes = {"intermediate_size": 112, "moe_intermediate_size": 96, "head_dim": 32}
    save_model(tmp_path, family, tie_word_embeddings=tied, **sizes)
    logits, stored = as_on_a_gpu(tmp_path, tp, "int4")
    assert all(rank.count(torch.int8) == 1 and rank.count(torch.uint8) >= 8 for rank in stored)

    def rounded(name, weight):
        if name == ("model.embed_tokens.weight" if tied else "lm_head.weight"):
            weight = quantize(weight, torch.int8, torch.float32)
        elif is_projection(name, weight):
            weight = quantize_int4(weight, torch.float32)
        return dequantize(weight, torch.float32)

    edit_tensors(tmp_path, lambda tensors: {name: rounded(name, one) for name, one in tensors.items()})
    assert_close(logits, their_logits(tmp_path)[:20], atol=3e-4, rtol=0)


def test_int4_loses_what_16_levels_must_and_keeps_values_that_lie_on_them():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(64, 80, generator=generator)
    weight[3] = 0
    rounded = quantize_int4(weight, torch.float32).widened()
    assert 0.06 < (rounded - weight).norm() / weight.norm() < 0.09
    assert not rounded[3].any()

    levels = torch.randint(-7, 8, (64, 80), generator=generator)
    levels[:, ::32] = -8
    on_levels = levels * torch.tensor([[0.25], [-0.125]]).repeat(32, 1)
    assert torch.equal(quantize_int4(on_levels, torch.float32).widened(), on_levels)


@pytest.mark.parametrize(("family", "tp"), [("Llama", 2), ("Glm4Moe", 3)])
def test_int8_in_uneven_shards(tmp_path, family, tp):
    """A rank rounds its own slice, so these weights take only values that survive in any slice."""
    save_model(tmp_path, family, vocab_size=263, intermediate_size=83, tie_word_embeddings=True)
    signs = {
        name: one.sign() * one[:, :1]
        for name, one in load_file(tmp_path / "model.safetensors").items()
        if one.ndim == 2
    }
    edit_tensors(tmp_path, lambda tensors: tensors | signs)
    config = config_for(tmp_path, tensor_parallel_size=tp, quantization="int8")
    checkpoint = Checkpoint(config)

    def logits(mesh):
        return logits_of(load_decoder(config, checkpoint, ReferenceOps(CPU), mesh), PROMPT, len(PROMPT))

    assert_close(together(logits, meshes_for(checkpoint.layout)), [their_logits(tmp_path)] * tp, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("quantization", "family", "tp"), [("int8", "Glm4Moe", 1), ("int8", "Qwen3", 2), ("int4", "Glm4Moe", 1)]
)
def test_rounded_weights_give_the_same_tokens_with_speculation_on_and_off(tmp_path, quantization, family, tp):
    save_model(tmp_path, family, torch.bfloat16)
    save_tokenizer(tmp_path)
    oracle = Oracle()
    settings = {"quantization": quantization, "tensor_parallel_size": tp, "enable_prefix_caching": False}
    replica = Replica(tmp_path, oracle, **settings)
    plain = [replica.run([job])[0] for job in without_drafts(SHORT_JOBS)]
    oracle.learn(SHORT_JOBS, plain)
    replies = replica.run(SHORT_JOBS)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize("kind", ["draft_model", "eagle", "eagle3", "glm"])
def test_a_drafter_follows_the_target_into_int8(tmp_path, kind):
    if kind == "draft_model":
        target, head = twin(tmp_path, 0.05)
    else:
        drafter = save_drafter(kind, tmp_path)
        target, head = drafter.target, drafter.head
    settings = {"quantization": "int8", "speculation": TREE | {"model": head and str(head)}, "cpu_threads": 1}
    engine = engine_for(target, max_num_batched_tokens=32, enable_prefix_caching=False, **settings)
    replies = run(engine, *SHORT_JOBS[:2])
    assert answers(replies) == answers(run(engine, *without_drafts(SHORT_JOBS[:2])))
    assert all(reply.finish.metrics.draft_tokens for reply in replies)

    config, ops = config_for(target, **settings), Recording()
    decoder = load_decoder(config, Checkpoint(config), ops, lone_mesh(CPU))
    ops.stored = of_drafter = []
    find_drafter(config, Checkpoint(config))(decoder)
    assert len(of_drafter) > 4 and of_drafter.count(torch.int8) >= len(of_drafter) - 1  # a router or an embedding


def test_fp8_on_a_cpu_points_to_int8(tiny_model):
    with pytest.raises(StartupError, match="fp8 needs a GPU; on a CPU, use int8"):
        engine_for(tiny_model, quantization="fp8")


@pytest.mark.parametrize("form", FORMATS)
def test_each_published_format_matches_transformers(tmp_path, form, caplog):
    save_model(tmp_path, "Glm4Moe")
    published, expected = publish(tmp_path, form), their_logits(tmp_path)
    assert_close(our_logits(published), expected, atol=2e-4, rtol=0)
    assert "widened to float32" in caplog.text
    assert torch.equal(our_logits(published, quantization="int8"), our_logits(tmp_path, quantization="int8"))
    logits, [stored] = as_on_a_gpu(published)
    assert_close(logits, expected[:20], atol=2e-4, rtol=0)
    assert stored.count(FP8) == len(stored) - 3  # the embedding, the head and the router


@pytest.mark.parametrize(("tp", "inner", "all_fp8"), [(2, 96, True), (2, 84, False), (3, 100, False)])
def test_slices_that_start_inside_a_block(tmp_path, tp, inner, all_fp8):
    save_model(tmp_path, "Glm4Moe", vocab_size=263, intermediate_size=inner, moe_intermediate_size=inner)
    logits, stored = as_on_a_gpu(publish(tmp_path, "block", also=["lm_head.weight"]), tp)
    assert_close(logits, their_logits(tmp_path)[:20], atol=2e-4, rtol=0)
    assert all(rank.count(FP8) == len(rank) - 2 for rank in stored) == all_fp8


def test_modules_that_a_checkpoint_leaves_wide(tmp_path):
    save_model(tmp_path, "Glm4Moe")
    published = publish(tmp_path, "block", wide=["0.self_attn.k_proj", "down_proj"])
    assert_close(as_on_a_gpu(published)[0], their_logits(tmp_path)[:20], atol=2e-4, rtol=0)
    assert as_on_a_gpu(published, quantization="int8")[1][0].count(FP8) == 0
    shutil.rmtree(published)
    with pytest.raises(StartupError, match=r"experts\.3 is quantized unlike"):
        as_on_a_gpu(publish(tmp_path, "block", wide=["experts.3."]))


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        (f"{UP}_scale_inv", None, f"{UP} is stored in FP8, but the checkpoint has no {UP}_scale"),
        (f"{UP}_scale_inv", torch.ones(2, 3), r"_scale_inv has the shape \[2, 3\], but config.json implies \[3, 2\]"),
        (f"{UP}_scale_inv", torch.ones(3, 2, dtype=torch.uint8), "_scale_inv is stored as torch.uint8"),
        (UP, torch.ones(80, 48), f"no place for the checkpoint's {UP}_scale_inv"),
        (UP, torch.ones(80, 48).to(torch.float8_e5m2), "stored as torch.float8_e5m2"),
    ],
)
def test_a_scale_that_does_not_fit_its_weight_is_named(tmp_path, name, tensor, reason):
    save_model(tmp_path)
    published = publish(tmp_path, "block")
    edit_tensors(published, lambda old: {key: one for key, one in (old | {name: tensor}).items() if one is not None})
    with pytest.raises(StartupError, match=reason):
        our_logits(published)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (compressed("channel", symmetric=False), "asymmetric"),
        (compressed("token"), "FP8 and strategy 'token'"),
        (compressed("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse"),
        (compressed("block"), "size of FP8 blocks"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "size of FP8 blocks"),
        ({"quant_method": "compressed-tensors", "config_groups": ["group_0"]}, "wrong kind"),
    ],
)
def test_other_formats_are_refused_from_the_config_alone(tiny_model, settings, reason):
    with pytest.raises(StartupError, match=reason):
        Checkpoint(config_for(tiny_model, hf_overrides={"quantization_config": settings}))


def test_the_perplexity_report_describes_the_engine_s_own_weights(tmp_path, capsys):
    save_model(tmp_path, "Glm4Moe", tie_word_embeddings=True)
    save_tokenizer(tmp_path)
    tokens = torch.tensor(PROMPT)
    for quality in list(perplexity.measure(str(tmp_path), tokens, window=100))[:2]:
        logits = our_logits(tmp_path, PROMPT[:-1], ReferenceOps(CPU), quantization=quality.quantization)
        assert quality.perplexity == pytest.approx(float(cross_entropy(logits, tokens[1:]).exp()), rel=1e-5)
    (tmp_path / "text").write_text("A few words to read.")
    perplexity.main([str(tmp_path), "--text", str(tmp_path / "text")])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[-3:]] == ["none", "int8", "fp8"]
