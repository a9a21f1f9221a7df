"""The quantizer, and the CPU's integer kernels."""

import pytest
import torch
from llvmlite import binding
from torch.nn import functional
from torch.testing import assert_close

from outrider.kernels.checks.block_layouts import REAL_LAYOUTS, random_blocks
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.cpu.block_tile import write_module
from outrider.kernels.cpu.integer_dots import HOST_FEATURES, Avx2Dots, AvxVnniDots, PlainDots, dots_for
from outrider.kernels.cpu.pool import ThreadPool
from outrider.kernels.cpu.products import Products
from outrider.kernels.quantizing import dequantize, quantize
from tests.kernels.scenes import ints, random_choices, random_experts

ours = NumbaOps(threads=3)
FEATURES = set(HOST_FEATURES.split(","))
OTHER_DOTS = [PlainDots]
if "+avx2" in FEATURES:
    OTHER_DOTS.append(Avx2Dots)
if "+avxvnni" in FEATURES or {"+avx512vnni", "+avx512vl"} <= FEATURES:
    OTHER_DOTS.append(AvxVnniDots)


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


def random_weight(name, outputs, inputs):
    return random_blocks(REAL_LAYOUTS[name], outputs, inputs, torch.bfloat16)


def rounded(x):
    blocks = functional.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    largest = blocks.abs().amax(-1, keepdim=True)
    codes = (blocks * (torch.tensor(127.0) / largest)).nan_to_num().round()
    return (codes.double() * largest / 127).flatten(1)[:, : x.shape[1]]


def product(x, weight):
    return (rounded(x) @ dequantize(weight, torch.float32).double().T).float()


def assert_near(actual, expected, share=1e-5):
    assert_close(actual, expected, atol=share * expected.abs().max().item(), rtol=0)


def check_linear(weight):
    outputs, inputs = weight.shape
    x, bias = torch.randn(101, inputs) * torch.rand(inputs) ** 4, torch.randn(outputs)
    x[50, :32] = 0
    matrix = ours.prepare_matrix(weight)
    out = ours.linear(x, matrix, bias)
    assert_near(out, product(x, weight) + bias)
    for rows in range(1, 14):
        assert torch.equal(ours.linear(x[rows : 2 * rows], matrix, bias), out[rows : 2 * rows])
    embedded = ours.embed(ints([outputs + 99, 100, 117, 99, outputs + 100]), matrix, 100)
    assert torch.equal(embedded[:3], dequantize(weight, torch.float32)[[-1, 0, 17]])
    assert not embedded[3:].any()


@pytest.mark.parametrize("name", REAL_LAYOUTS)
def test_each_layout_multiplies_its_exact_values_with_the_same_bits_in_any_batch(name):
    for shape in (64, 512), (37, 19), (70, 3000):
        check_linear(random_weight(name, *shape))


@pytest.mark.parametrize("group", [0, 48])
def test_so_does_int8(group):
    check_linear(int8(torch.randn(160, 970), group))


@pytest.mark.parametrize("name", REAL_LAYOUTS)
def test_packing_adds_nothing_to_a_weight_s_size(name):
    weight = random_weight(name, 64, 1024)
    matrix = ours.prepare_matrix(weight)
    assert weight.nbytes <= sum(part.nbytes for part in (matrix.data, *matrix.scales.data)) <= 1.01 * weight.nbytes


@pytest.mark.parametrize("dots", OTHER_DOTS)
@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "Q8_0", "IQ4_NL", "NVFP4"])
def test_every_instruction_set_gives_the_same_bits_even_at_the_extremes(name, dots):
    weight = random_weight(name, 40, 300)
    weight.codes[:8], weight.codes[8:16] = 0, 2**weight.bits - 1
    weight.codes[16:24] = 7
    x = torch.randn(7, 300)
    x[0], x[1] = 1, -1
    other = Products(ThreadPool(1), dots())
    theirs, mine = other.prepare_matrix(weight), ours.prepare_matrix(weight)
    assert_near(other.linear(x, theirs), product(x, weight))
    if "+fma" in FEATURES:  # or else the compiler decides which multiply-adds round twice
        assert torch.equal(other.linear(x, theirs), ours.linear(x, mine))
    assert torch.equal(other.embed(ints([39, 3]), theirs), ours.embed(ints([39, 3]), mine))


@pytest.mark.parametrize(
    ("triple", "features", "instruction"),
    [("aarch64-linux-gnu", "+dotprod", "sdot"), ("x86_64-linux-gnu", "+avx2,+f16c,+fma,+avxvnni", "{vex}\tvpdpbusd")],
)
def test_other_processors_get_their_own_instruction(triple, features, instruction):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    try:
        machine = binding.Target.from_triple(triple).create_target_machine(features=features)
    except RuntimeError:
        pytest.skip(f"this build of LLVM cannot compile for {triple}")
    module = binding.parse_assembly(str(write_module(REAL_LAYOUTS["IQ4_NL"], dots_for(features))))
    assert instruction in machine.emit_assembly(module)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_broken_input_spoils_its_row_and_no_other(fault):
    matrix, x = ours.prepare_matrix(random_weight("Q4_0", 40, 70)), torch.randn(3, 70)
    clean = ours.linear(x, matrix)
    x[1, 66] = fault
    out = ours.linear(x, matrix)
    assert not out[1].isfinite().any()
    assert torch.equal(out[::2], clean[::2])


@pytest.mark.parametrize(("rows", "hidden", "inner"), [(1, 64, 32), (9, 37, 1), (150, 2100, 45), (70, 50, 1100)])
def test_experts_of_two_layouts_mix_with_the_same_bits_in_any_batch(rows, hidden, inner):
    stack = [(random_weight("Q4_K", 2 * inner, hidden), random_weight("Q6_K", hidden, inner)) for _ in range(4)]
    experts = ours.prepare_experts(4, stack.__getitem__)
    x, ids, weights = batch = (torch.randn(rows, hidden), *random_choices(rows, 3, 7))
    expected = torch.zeros(rows, hidden)
    for index, (gate_up, down) in enumerate(stack):
        gate, up = product(x, gate_up).chunk(2, 1)
        expected += (weights * (ids == index + 2)).sum(1, keepdim=True) * product(functional.silu(gate) * up, down)
    out = ours.mix_experts(*batch, experts, 2)
    assert_near(out, expected, 5e-3)  # a last bit may tip the second rounding
    alone = [ours.mix_experts(*(one[row : row + 1] for one in batch), experts, 2) for row in range(rows)]
    assert torch.equal(torch.cat(alone), out)


def test_what_the_kernels_would_misread_is_refused():
    [(gate_up, down)] = random_experts(1, 64, 32, torch.bfloat16)
    with pytest.raises(ValueError, match="float8"):
        ours.prepare_matrix(quantize(down, torch.float8_e4m3fn, torch.bfloat16))
    for stack in ([(int8(gate_up), down)], [(int8(gate_up), int8(down)), (int8(gate_up, 16), int8(down))]):
        with pytest.raises(ValueError, match="not stored like"):
            ours.prepare_experts(len(stack), stack.__getitem__)
