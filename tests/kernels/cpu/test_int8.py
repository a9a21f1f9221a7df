"""The quantizer, and the CPU's kernels on what it gives."""

import pytest
import torch
from torch.testing import assert_close

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.quantizing import dequantize, quantize
from outrider.kernels.reference import ReferenceOps
from tests.kernels.scenes import ints, random_choices, random_experts

ours, reference = NumbaOps(threads=3), ReferenceOps(torch.device("cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def int8(weight, group=0):
    return quantize(weight, torch.int8, torch.bfloat16, group)


@pytest.mark.parametrize("group", [0, 32])
@pytest.mark.parametrize("stored", [torch.int8, torch.float8_e4m3fn])
def test_rounding_is_to_the_nearest_whatever_a_row_s_size(stored, group):
    weight = torch.randn(300, 1000) * torch.logspace(-20, 20, 300)[:, None]
    weight[7] = 0
    before, rounded = weight.clone(), quantize(weight, stored, torch.float32, group)
    steps = rounded.scales.repeat_interleave(rounded.group, 1)[:, :1000]
    bound = steps * 0.5001 if stored == torch.int8 else torch.maximum(weight.abs() / 16, steps / 1000)
    assert ((dequantize(rounded, torch.float32) - weight).abs() <= bound).all()
    assert rounded.values.float().abs().amax(1).unique().tolist() == [0, 127 if stored == torch.int8 else 448]
    assert torch.equal(weight, before)


@pytest.mark.parametrize("group", [0, 16, 128])
@pytest.mark.parametrize(("outputs", "inputs"), [(64, 48), (37, 19), (160, 960), (48, 3000)])
def test_linear_matches_the_reference_with_the_same_bits_in_any_batch(outputs, inputs, group):
    x, weight, bias = torch.randn(101, inputs), int8(torch.randn(outputs, inputs), group), torch.randn(outputs)
    matrix = ours.prepare_matrix(weight)
    out = ours.linear(x, matrix, bias)
    assert_close(out, reference.linear(x, reference.prepare_matrix(weight), bias), atol=1e-3, rtol=1e-4)
    for rows in range(1, 14):
        assert torch.equal(ours.linear(x[rows : 2 * rows], matrix, bias), out[rows : 2 * rows])
    tokens = ints([outputs + 99, 100, 117, 99, outputs + 100])
    assert torch.equal(ours.embed(tokens, matrix, 100), reference.embed(tokens, reference.prepare_matrix(weight), 100))


@pytest.mark.parametrize("group", [0, 32])
@pytest.mark.parametrize(("rows", "hidden", "inner"), [(1, 64, 32), (9, 37, 1), (150, 2100, 45), (70, 50, 1100)])
def test_mixing_matches_the_reference_with_the_same_bits_in_any_batch(rows, hidden, inner, group):
    stack = [(int8(up, group), int8(down, group)) for up, down in random_experts(4, hidden, inner, torch.float32)]
    mine, theirs = (ops.prepare_experts(4, stack.__getitem__) for ops in (ours, reference))
    batch = (torch.randn(rows, hidden), *random_choices(rows, 3, 7))
    out = ours.mix_experts(*batch, mine, 2)
    assert_close(out, reference.mix_experts(*batch, theirs, 2), atol=1e-4, rtol=1e-4)
    alone = [ours.mix_experts(*(one[row : row + 1] for one in batch), mine, 2) for row in range(rows)]
    assert torch.equal(torch.cat(alone), out)


def test_what_the_kernels_would_misread_is_refused():
    [(gate_up, down)] = random_experts(1, 64, 32, torch.bfloat16)
    with pytest.raises(ValueError, match="float8"):
        ours.prepare_matrix(quantize(down, torch.float8_e4m3fn, torch.bfloat16))
    for stack in ([(int8(gate_up), down)], [(int8(gate_up), int8(down)), (int8(gate_up, 16), int8(down))]):
        with pytest.raises(ValueError, match="not stored like"):
            ours.prepare_experts(len(stack), stack.__getitem__)
