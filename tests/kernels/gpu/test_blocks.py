"""Block-quantized weights, packed for the Triton kernels."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.block_quantized import FactorLayout
from outrider.kernels.checks.block_layouts import random_blocks
from outrider.kernels.checks.comparing import require_close
from outrider.kernels.checks.findings import check_block_kernels
from outrider.kernels.inventory import ExpertsKind, MatrixKind
from outrider.parallel.mesh import lone_mesh
from outrider.workers.core.errors import StartupError
from outrider.workers.engine.safety import require_sound_block_kernels
from tests.kernels.gpu.interpreter import multiply_like_tensor_cores
from tests.kernels.gpu.quantized import LAYOUTS
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import ints, random_choices
from tests.kernels.test_checks import SHAPE

pytest.importorskip("triton")

import triton
import triton.language as tl

from outrider.kernels.gpu.block_packing import packing_of
from outrider.kernels.gpu.block_tiles import unpack_tile

WIDTHS = (380, 320, 280)  # in tiles of 128, 64 and 32


def half_types(ops):
    return [torch.float16, torch.bfloat16] if ops.device.type == "cuda" else [torch.float16]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_is_read_exactly_and_multiplied(ops, name):
    """The layouts take turns at the depths of tile and, on a GPU, at the 16-bit types."""
    turn, dtypes = list(LAYOUTS).index(name), half_types(ops)
    inputs, dtype = WIDTHS[turn % len(WIDTHS)], dtypes[turn % len(dtypes)]
    weight = random_blocks(LAYOUTS[name], 5, inputs, dtype)
    matrix, wide = ops.prepare_matrix(weight), weight.widened().to(ops.device)
    assert torch.equal(ops.embed(ints([4], ops.device), matrix), wide[4:].to(dtype))
    x = torch.randn(3, inputs).to(ops.device, dtype)
    assert_close(ops.linear(x, matrix), x.float() @ wide.T, dtype)


@triton.jit
def _store_tile(words, out, PACKING: tl.constexpr):
    outputs = tl.arange(0, PACKING.outputs)
    weights = unpack_tile(words, outputs, tl.program_id(0), PACKING, out.dtype.element_ty)
    tl.store(out + outputs[:, None] * PACKING.depth + tl.arange(0, PACKING.depth)[None, :], weights)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "MXFP4"])
def test_unpacking_in_16_bits_keeps_every_level(ops, name, dtype):
    """With no product, so that the interpreter can run bfloat16 too."""
    weight = random_blocks(LAYOUTS[name], 2, 128, dtype)
    powers = 2.0 ** -torch.arange(8).view(2, 4)
    scales = [replace(one, values=powers[:, : one.values.shape[1]].to(one.values.dtype)) for one in weight.scales]
    codes = (torch.arange(256) % 2**weight.bits).to(torch.uint8).view(2, 128)
    weight = replace(weight, codes=codes, scales=tuple(scales))
    matrix, out = ops.prepare_matrix(weight), torch.empty(2, 128, dtype=dtype, device=ops.device)
    _store_tile[(1,)](matrix.data, out, packing_of(matrix.scales, 2, 128))
    assert torch.equal(out.float().cpu(), weight.widened())


@pytest.mark.parametrize("inputs", [576, 736, 960, 2880, 4096])
def test_packing_takes_little_more_than_the_file(ops, inputs):
    for name, layout in LAYOUTS.items():
        weight = random_blocks(layout, 8, inputs, torch.float16)
        matrix = ops.prepare_matrix(weight)
        assert matrix.data.nbytes + sum(tensor.nbytes for tensor in matrix.scales.data) <= 1.1 * weight.nbytes, name


def test_parts_a_bias_and_a_weight_packed_in_chunks(ops, reference, dtype, monkeypatch):
    monkeypatch.setattr("outrider.kernels.gpu.block_packing._CHUNK", 10_000)
    weight = random_blocks(LAYOUTS["Q4_0"], 30, 1150, dtype)
    x, bias = torch.randn(2, 1150).to(ops.device, dtype), torch.randn(30, device=ops.device)
    expected = reference.linear(x.float(), reference.prepare_matrix(weight), bias)
    assert_close(ops.linear(x, ops.prepare_matrix(weight), bias), expected, dtype)


def test_tokens_outside_a_shard_are_zeros(ops, reference):
    weight, tokens = random_blocks(LAYOUTS["Q6_K"], 21, 48, torch.float32), ints([99, 100, 120, 121], ops.device)
    actual, expected = (one.embed(tokens, one.prepare_matrix(weight), 100) for one in (ops, reference))
    assert torch.equal(actual, expected)


def test_a_rows_bits_do_not_depend_on_its_batch(ops, monkeypatch):
    if ops.device.type == "cpu":
        multiply_like_tensor_cores(monkeypatch)
        ops.tuning = replace(ops.tuning, processors=2)  # so that only the small batches cut the inputs among programs
    dtype = half_types(ops)[-1]
    rows, outputs = (4000, 1000) if ops.device.type == "cuda" else (130, 24)
    matrix = ops.prepare_matrix(random_blocks(LAYOUTS["AWQ"], outputs, 1024, dtype))
    x = torch.randn(rows, 1024).to(ops.device, dtype)
    whole = ops.linear(x, matrix)
    for count in (1, 20, 40):
        assert torch.equal(ops.linear(x[-count:].clone(), matrix), whole[-count:])


def test_experts_in_two_layouts(ops, reference, dtype, monkeypatch):
    shapes = (("Q4_K", 80, 128), ("Q5_0", 128, 40))
    experts = [[random_blocks(LAYOUTS[name], *shape, dtype) for name, *shape in shapes] for _ in range(2)]
    packed, plain = (one.prepare_experts(2, experts.__getitem__) for one in (ops, reference))
    x, choices = torch.randn(17, 128).to(ops.device, dtype), random_choices(17, 1, 2, ops.device)
    if ops.device.type == "cpu":
        multiply_like_tensor_cores(monkeypatch)
    whole = ops.mix_experts(x, *choices, packed, 0)
    few = ops.mix_experts(x[:3].clone(), *(tensor[:3].clone() for tensor in choices), packed, 0)
    require_close("17 rows", whole, reference.mix_experts(x.float(), *choices, plain, 0), dtype)
    assert torch.equal(few, whole[:3])


def test_an_unknown_type_of_scale_is_refused(ops):
    layout = LAYOUTS["Q4_0"]._replace(scales=(FactorLayout(torch.float64, 32, False),))
    with pytest.raises(ValueError, match=r"no scales in torch\.float64"):
        ops.prepare_matrix(random_blocks(layout, 1, 32, torch.float16))


def test_the_start_up_check_covers_what_was_loaded(ops, monkeypatch):
    shape = replace(SHAPE, dtype=torch.float16)
    kinds = MatrixKind(LAYOUTS["Q4_0"], 32, 64), MatrixKind(LAYOUTS["Q8_0"], 64, 16)
    gate_up, down = (random_blocks(*kind, shape.dtype) for kind in kinds)
    for weight in (gate_up, torch.zeros(4, 64), down, gate_up):
        ops.prepare_matrix(weight)
    ops.prepare_experts(1, lambda _: (gate_up, down))
    assert (ops.inventory.matrices, ops.inventory.experts) == (list(kinds), [ExpertsKind(1, *kinds)])
    assert [result.ok for result in check_block_kernels(ops, ops.inventory, shape)] == [True] * 3

    right = ops.linear
    monkeypatch.setattr(
        ops, "linear", lambda x, weight: right(x, weight) * (1 if weight.scales.layout.bits == 4 else 2)
    )
    ops.inventory.experts.clear()
    with pytest.raises(StartupError, match="linear, block-quantized: 64 by 16 in 8 bits"):
        require_sound_block_kernels(ops, [shape], lone_mesh(ops.device))
