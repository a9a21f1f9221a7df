"""Each format is read to the values that its own writer gives it, and what is unsupported or damaged is refused."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from outrider.kernels.block_quantized import E2M1_DOUBLED, BlockQuantized
from outrider.kernels.quantizing import dequantize
from outrider.kernels.reference import ReferenceOps
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.errors import StartupError
from tests.tiny import config_for, edit_json
from tests.workers.layers.published import (
    CPU,
    STORED,
    copy_of,
    edit_settings,
    edit_tensor,
    edit_tensors,
    matrices_of,
    reader_of,
    sketch,
    sketches_of,
)
from tests.workers.models.test_decoder import our_logits

NAMES = sorted(folder.name for folder in STORED.iterdir())
Q, K, V, OUT = (f"model.layers.0.self_attn.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = (f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down"))
EXPERT = "model.layers.0.mlp.experts.1.up_proj"


def assert_has_its_writer_s_values(folder):
    sketches = {layer: sketch(matrix) for layer, matrix in matrices_of(folder).items()}
    assert len(sketches) >= 6
    assert_close(sketches, sketches_of(folder), atol=3e-6, rtol=3e-7)


def logits(folder):
    return our_logits(folder, [1, 2, 3], ReferenceOps(CPU))


@pytest.mark.parametrize("name", NAMES)
def test_every_matrix_has_its_writer_s_values(name):
    assert_has_its_writer_s_values(STORED / name)


@pytest.mark.parametrize("name", NAMES)
def test_any_rows_or_columns_have_the_values_of_the_whole(name):
    read = reader_of(STORED / name)
    for layer, whole in list(matrices_of(STORED / name).items())[-7:]:
        for part in (range(32), range(48, 64), range(37, 59)):
            for dim in (0, 1):
                cut = read(layer, part, dim)
                assert torch.equal(dequantize(cut, torch.float32), whole.narrow(dim, part.start, len(part)))


@pytest.mark.parametrize(
    ("name", "layer", "bits", "factors"),
    [
        ("awq", DOWN, 4, [(torch.float16, 64), (torch.uint8, 64)]),
        ("gptq_auto_round", DOWN, 4, [(torch.float16, 32)]),
        ("gptq_dynamic", DOWN, 4, [(torch.float16, 128)]),
        ("gptq_dynamic", OUT, 3, [(torch.float16, 32), (torch.uint8, 32)]),
        ("gptq_dynamic", UP, 2, [(torch.float16, 32), (torch.uint8, 32)]),
        ("ct_w4a16", DOWN, 4, [(torch.bfloat16, 64)]),
        ("ct_mixed_integers", GATE, 4, [(torch.bfloat16, 0), (torch.uint8, 0)]),
        ("ct_mixed_integers", K, 8, [(torch.bfloat16, 32)]),
        ("ct_nvfp4", DOWN, 4, [(torch.float32, 0), (torch.float8_e4m3fn, 16)]),
        ("ct_mxfp4", DOWN, 4, [(torch.float32, 0), (torch.float8_e8m0fnu, 32)]),
        ("modelopt_mixed", DOWN, 4, [(torch.float32, 0), (torch.float8_e4m3fn, 16)]),
    ],
)
def test_weights_keep_the_file_s_width_and_types(name, layer, bits, factors):
    weight = reader_of(STORED / name)(layer)
    assert weight.bits == bits
    assert [(factor.dtype, factor.group) for factor in weight.layout.factors] == factors
    assert weight.levels == (E2M1_DOUBLED if name.endswith(("fp4", "opt_mixed")) else None)


def test_gptq_v1_has_zero_points_at_both_ends_of_their_range():
    """So its writer's values show that a 0, which is stored as -1, harms neither itself nor its neighbour."""
    for name, layer, highest in (("gptq_v1_asymmetric", DOWN, 15), ("gptq_dynamic", OUT, 7), ("gptq_dynamic", UP, 3)):
        zeros = reader_of(STORED / name)(layer).zeros.values
        assert (zeros.min(), zeros.max()) == (0, highest)


def test_the_version_of_asymmetric_gptq_matters(tmp_path):
    folder = copy_of("gptq_v2_asymmetric", tmp_path)
    edit_settings(folder, "format", "checkpoint_format")
    with pytest.raises(AssertionError, match="not close"):
        assert_has_its_writer_s_values(folder)


@pytest.mark.parametrize(("version", "word"), [("gptq", 0x88888888 - 2**32), ("gptq_v2", 0x77777777)])
def test_symmetric_gptq_may_be_labelled_with_the_wrong_version(tmp_path, version, word):
    folder = copy_of("gptq_auto_round", tmp_path)
    edit_settings(folder, checkpoint_format=version)
    edit_tensor(folder, f"{DOWN}.qzeros", lambda zeros: zeros.fill_(word))
    assert_has_its_writer_s_values(folder)


def test_old_gptq_has_blank_biases_and_no_g_idx(tmp_path):
    folder = copy_of("gptq_auto_round", tmp_path)
    edit_tensors(folder, lambda tensors: {name: one for name, one in tensors.items() if "g_idx" not in name})
    edit_tensor(folder, f"{DOWN}.bias", lambda _: torch.zeros(64))
    assert torch.equal(logits(folder), logits(STORED / "gptq_auto_round"))


def test_old_awq_has_other_names_for_its_settings(tmp_path):
    folder = copy_of("awq", tmp_path)
    edit_settings(folder, "bits", "group_size", w_bit=4, q_group_size=64, version="GEMM")
    assert_has_its_writer_s_values(folder)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("modelopt")])
def test_modelopt_s_own_settings_file_says_enough(tmp_path, name):
    folder = copy_of(name, tmp_path)
    settings = json.loads((folder / "hf_quant_config.json").read_text())["quantization"]
    edit_json(folder / "config.json", quantization_config=settings)
    assert_has_its_writer_s_values(folder)


def test_zero_points_that_are_all_0_may_be_stored_or_left_out(tmp_path):
    folder = copy_of("ct_w4a16", tmp_path)
    edit_tensor(folder, f"{DOWN}.weight_zero_point", lambda _: torch.zeros(64, 3, dtype=torch.int8))
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    edit_settings(folder, config_groups={"group_0": {"weights": weights}})
    assert torch.equal(logits(folder), logits(STORED / "ct_w4a16"))


def test_zero_points_that_are_not_packed_are_signed(tmp_path):
    folder = copy_of("ct_w4a16_asymmetric_experts", tmp_path)
    unsigned = reader_of(folder)(EXPERT).zeros.values.to(torch.int8)
    edit_tensor(folder, f"{EXPERT}.weight_zero_point", lambda _: unsigned - 8)
    assert_has_its_writer_s_values(folder)
    edit_tensor(folder, f"{EXPERT}.weight_zero_point", lambda _: unsigned)
    with pytest.raises(StartupError, match="weight_zero_point has values that are no signed integers of 4 bits"):
        logits(folder)


def test_int8_may_have_one_scale_for_a_matrix(tmp_path):
    folder = copy_of("ct_w8a8", tmp_path)
    edit_tensor(folder, f"{DOWN}.weight_scale", lambda _: torch.tensor([0.25]))
    assert torch.equal(matrices_of(folder)[DOWN], load_file(folder / "model.safetensors")[f"{DOWN}.weight"] / 4)


def test_a_cut_between_blocks_stays_packed():
    assert isinstance(reader_of(STORED / "ct_w4a16")(DOWN, range(96, 192), 1), BlockQuantized)


def awq(**changes):
    return {"quant_method": "awq", "bits": 4} | changes


def gptq(**changes):
    return {"quant_method": "gptq", "bits": 4} | changes


def compressed(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128} | changes
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


def modelopt(algorithm, **changes):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | changes


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, which is not supported"),
        (awq(version="GEMV"), "awq and version 'gemv'; supported are: gemm"),
        (awq(backend="llm-awq"), "backend 'llm-awq'"),
        (awq(bits=3), "awq and bits 3"),
        (awq(group_size=24), "group_size 24"),
        (gptq(bits=5), "gptq and bits 5; supported are: 2, 3, 4, 8"),
        (gptq(group_size=0), "group_size 0"),
        (gptq(dynamic={"+:.*": {"bits": 7}}), "bits 7"),
        (gptq(dynamic={"+:.*": {"group_size": "many"}}), "group_size 'many'"),
        (gptq(checkpoint_format="gptq_p"), "checkpoint_format 'gptq_p'"),
        (gptq(is_marlin_format=True), "checkpoint_format 'marlin'"),
        (gptq(pack_dtype="int16"), "pack_dtype 'int16'"),
        (gptq(rotation="hadamard"), "a rotation"),
        (compressed(num_bits=7), "integers and num_bits 7"),
        (compressed(strategy="block"), "integers and strategy 'block'"),
        (compressed(type="float", num_bits=6), "floats and num_bits 6"),
        (compressed(type="float"), "FP4 and group_size 128"),
        (compressed() | {"format": "marlin-24"}, "format 'marlin-24'"),
        (compressed() | {"config_groups": {"group_0": {"format": "lut-b"}}}, "format 'lut-b'"),
        (compressed() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transforms"),
        (modelopt("W4A16_AWQ"), "quant_algo 'W4A16_AWQ'"),
        (modelopt("NVFP4", group_size=32), "group_size 32"),
        (modelopt("MIXED_PRECISION", quantized_layers={UP: {"quant_algo": "NVFP4_SVD"}}), "'NVFP4_SVD'"),
    ],
)
def test_what_cannot_run_is_refused_from_the_config_alone(settings, reason):
    with pytest.raises(StartupError, match=reason):
        Checkpoint(config_for(STORED / "awq", hf_overrides={"quantization_config": settings}))


@pytest.mark.parametrize("name", ["awq", "gptq_v1_asymmetric", "ct_w4a16", "ct_w8a8", "ct_nvfp4", "modelopt_nvfp4"])
def test_each_tensor_is_named_if_it_is_missing_or_too_short(tmp_path, name):
    folder = copy_of(name, tmp_path)
    whole = load_file(STORED / name / "model.safetensors")
    for tensor in [tensor for tensor in whole if tensor.startswith(f"{DOWN}.") and "input_" not in tensor]:
        damages = [lambda one: one[:-1], lambda one: one[..., :-1]] if whole[tensor].ndim else []
        if not tensor.endswith(("g_idx", "weight_shape")):  # which writers may leave out
            damages.append(lambda _: None)
        for damage in damages:
            edit_tensors(folder, lambda _: whole)
            edit_tensor(folder, tensor, damage)
            with pytest.raises(StartupError, match=tensor):
                logits(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "edit", "reason"),
    [
        ("gptq_auto_round", "g_idx", lambda groups: groups + 1, "g_idx does not put 32 inputs in each group"),
        ("gptq_auto_round", "bias", lambda _: torch.ones(64), "no place for the checkpoint's .*down_proj.bias"),
        ("gptq_auto_round", "qweight", torch.Tensor.float, "qweight is stored as torch.float32"),
        ("ct_w4a16", "weight_shape", lambda shape: shape - 1, r"is \[63, 191\], but config.json implies \[64, 192\]"),
        ("ct_w4a16", "weight_zero_point", lambda _: torch.zeros(8, 2, dtype=torch.int32), r"implies \[8, 3\]"),
        ("ct_nvfp4", "weight_zero_point", lambda _: torch.ones(1), "floats with a zero point are not supported"),
        ("ct_nvfp4", "weight_scale", lambda scales: scales.view(torch.uint8), "weight_scale is stored as torch.uint8"),
        ("ct_nvfp4", "weight_global_scale", torch.zeros_like, "weight_global_scale must be positive and finite"),
        ("modelopt_nvfp4", "pre_quant_scale", lambda _: torch.ones(192), "no place for .*pre_quant_scale"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, suffix, edit, reason):
    folder = copy_of(name, tmp_path)
    edit_tensor(folder, f"{DOWN}.{suffix}", edit)
    with pytest.raises(StartupError, match=reason):
        logits(folder)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"bits": 8}, r"q_proj.qweight has the shape \[8, 128\], but config.json implies 16 rows"),
        ({"group_size": 64}, r"q_proj.scales has the shape \[2, 128\], but config.json implies 1 rows"),
    ],
)
def test_settings_that_do_not_fit_the_tensors_are_refused(tmp_path, changes, reason):
    folder = copy_of("gptq_auto_round", tmp_path)
    edit_settings(folder, **changes)
    with pytest.raises(StartupError, match=reason):
        logits(folder)


def test_a_shape_that_two_group_sizes_would_give_is_refused(tmp_path):
    folder = copy_of("gptq_dynamic", tmp_path)
    edit_settings(folder, dynamic={"+:.*down_proj": {"group_size": 128}, "+:.*up_proj": {"group_size": 96}})
    with pytest.raises(StartupError, match="fits more than one"):
        reader_of(folder)(DOWN)
