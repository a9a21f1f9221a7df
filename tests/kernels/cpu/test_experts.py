import pytest
import torch
from torch.testing import assert_close

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.interface import Routing
from outrider.kernels.reference import ReferenceOps
from tests.kernels.scenes import ROUTINGS, random_choices, random_experts

ours, reference = NumbaOps(threads=3), ReferenceOps(torch.device("cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def route(ops, x, router, bias, routing):
    return ops.route(x, ops.prepare_matrix(router), bias, routing)


def mix(ops, x, ids, weights, stack, first):
    return ops.mix_experts(x, ids, weights, ops.prepare_experts(len(stack), stack.__getitem__), first)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
def test_routing_matches_the_reference(count, routing, biased):
    x, router = torch.randn(50, 24), (torch.randn(count, 24) / 4).bfloat16()
    x[0] = 0  # every score ties
    arguments = (x, router, torch.randn(count) / 4 - 1 if biased else None, routing)
    assert_close(route(ours, *arguments), route(reference, *arguments))


@pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
@pytest.mark.parametrize(("count", "routing"), ROUTINGS)
def test_a_broken_row_gets_experts_that_exist_and_harms_no_other(ops, count, routing):
    x, router = torch.randn(5, 24), torch.randn(count, 24).bfloat16()
    clean = route(ops, x, router, None, routing)
    x[1], x[2], x[3, 0] = torch.nan, -torch.nan, torch.inf
    ids, weights = route(ops, x, router, None, routing)
    assert all(len(set(row) & set(range(count))) == routing.top_k for row in ids.tolist())
    assert_close((ids[::4], weights[::4]), (clean[0][::4], clean[1][::4]), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("rows", "hidden", "inner"), [(1, 64, 32), (9, 37, 1), (150, 2100, 45), (70, 50, 1100)])
def test_mixing_matches_the_reference(dtype, rows, hidden, inner):
    arguments = (torch.randn(rows, hidden), *random_choices(rows, 3, 7), random_experts(4, hidden, inner, dtype), 2)
    may_round = dtype == torch.bfloat16 and hidden % 32 == 0  # see paired_tile.py
    assert_close(mix(ours, *arguments), mix(reference, *arguments), atol=1e-2 if may_round else 1e-4, rtol=1e-4)


@pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
def test_rows_with_no_expert_here_are_zeros(ops):
    x, weights = torch.full((2, 20), torch.nan), torch.full((2, 2), torch.nan)
    ids = torch.tensor([[-1, -1], [1, 5]], dtype=torch.int32)
    assert torch.equal(mix(ops, x, ids, weights, random_experts(3, 20, 9, torch.bfloat16), 2), torch.zeros(2, 20))


def test_a_row_gets_the_same_bits_in_any_batch_with_any_threads():
    x, bias, routing = torch.randn(90, 2100), torch.randn(6) / 9, Routing(3, sigmoid=True, groups=3, top_groups=2)
    router = ours.prepare_matrix((torch.randn(6, 2100) / 40).bfloat16())
    experts = ours.prepare_experts(4, random_experts(4, 2100, 45, torch.bfloat16).__getitem__)

    def layer(ops, x):
        return ops.mix_experts(x, *ops.route(x, router, bias, routing), experts, 1)

    whole, order, alone = layer(ours, x), torch.randperm(90)[:40], NumbaOps(threads=1)
    assert whole.any(dim=1).all()
    assert torch.equal(layer(alone, x), whole)
    assert torch.equal(torch.cat([layer(ours, row[None].clone()) for row in x]), whole)
    assert torch.equal(layer(ours, torch.cat([torch.full((7, 2100), torch.nan), x[order]]))[7:], whole[order])


def test_an_expert_of_another_shape_is_refused():
    stack = random_experts(1, 20, 9, torch.bfloat16) + random_experts(1, 20, 40, torch.bfloat16)
    with pytest.raises(ValueError, match="expert 1"):
        ours.prepare_experts(2, stack.__getitem__)
