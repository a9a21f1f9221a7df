from dataclasses import replace

import pytest
import torch

from outrider.kernels.interface import Matrix, Quantized, Routing
from tests.kernels.gpu.quantized import FORMATS, random_stack, random_weight
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import ints, random_choices

pytest.importorskip("triton")

from outrider.kernels.gpu.matmul import plan_reduction
from outrider.kernels.gpu.tuning import HOPPER

WEIGHTS = [(torch.int8, None), (torch.int8, 96), (torch.float8_e4m3fn, 128)]


@pytest.mark.parametrize(("form", "group"), [(None, None), *WEIGHTS], ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(3, 30, 1100), (1, 40, 128)])
def test_products(ops, reference, dtype, form, group, rows, outputs, inputs):
    ops.deterministic = True
    weight = ops.prepare_matrix(random_weight(outputs, inputs, dtype, form, group))
    ops.tuning = replace(ops.tuning, converts_float8=ops.device.type == "cpu" or ops.tuning.converts_float8)
    sizes = 4.0 ** -torch.arange(rows)[:, None]  # FP8 weights round their inputs, each row by a scale of its own
    x = (torch.randn(rows, inputs).to(torch.float8_e4m3fn).float() * sizes).to(ops.device, dtype)
    bias = torch.randn(outputs, device=ops.device) if rows > 1 else None
    assert_close(ops.linear(x, weight, bias), reference.linear(x.float(), weight, bias), dtype)


def test_more_rows_than_a_band(ops, reference):
    weight = ops.prepare_matrix(random_weight(130, 32, torch.float16, torch.int8))
    x = torch.randn(1200, 32).to(ops.device, torch.float16)
    assert_close(ops.linear(x, weight), reference.linear(x.float(), weight), torch.float16)


@pytest.mark.parametrize("form", FORMATS, ids=str)
@pytest.mark.parametrize("converts_float8", [False, True])
def test_every_value_is_read_exactly(ops, dtype, form, converts_float8):
    if converts_float8 and ops.device.type == "cuda" and not ops.tuning.converts_float8:
        pytest.skip("this GPU has no float8 type")
    ops.tuning = replace(ops.tuning, converts_float8=converts_float8)
    bits = torch.arange(256, dtype=torch.uint8).view(16, 16)
    values = bits.masked_fill(bits.view(form).float().isnan(), 0).view(form)
    weight = ops.prepare_matrix(Quantized(values, torch.ones(16, 1), 16, dtype))
    assert torch.equal(ops.embed(ints(range(16), ops.device), weight).cpu().float(), values.float())
    assert torch.equal(ops.linear(torch.eye(16).to(ops.device, dtype), weight).T.cpu().float(), values.float())


@pytest.mark.parametrize(("form", "group"), WEIGHTS, ids=str)
def test_quantized_embeddings(ops, reference, dtype, form, group):
    table = ops.prepare_matrix(random_weight(21, 1030, dtype, form, group))
    tokens = ints([0, 99, 100, 120, 121], ops.device)
    assert torch.equal(ops.embed(tokens, table, 100), reference.embed(tokens, table, 100).to(dtype))


@pytest.mark.parametrize(("form", "group"), WEIGHTS, ids=str)
def test_quantized_experts(ops, reference, dtype, form, group):
    rows = 2 if group else 17  # the narrow tiles and the wide ones
    x, experts = torch.randn(rows, 140).to(ops.device, dtype), random_stack(ops, 2, 140, 50, dtype, form, group)
    choices = random_choices(rows, 2, 2, ops.device)
    assert_close(
        ops.mix_experts(x, *choices, experts, 0), reference.mix_experts(x.float(), *choices, experts, 0), dtype
    )


def test_a_quantized_router_is_refused(ops):
    router = ops.prepare_matrix(random_weight(4, 16, torch.float32, torch.int8))
    with pytest.raises(ValueError, match="router"):
        ops.route(torch.ones(1, 16, device=ops.device), router, None, Routing(1))


@pytest.mark.parametrize("shape", [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192)], ids=str)
def test_one_row_fills_an_h100(shape):
    reduction = plan_reduction(Matrix(torch.empty(0), *shape), torch.bfloat16, HOPPER)
    assert shape[0] // HOPPER.few_rows.outputs * reduction.parts >= HOPPER.processors
