"""A drafter's operations, in the reference and in Numba."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.interface import DRAFT_SHARPNESS, DRAFT_TAIL, Candidates, Frontier
from outrider.kernels.reference import ReferenceOps, gumbel_noise
from tests.kernels.growth import check_deepest_chain, check_growth
from tests.kernels.scenes import ints, sampling_table

ours, reference = NumbaOps(threads=3), ReferenceOps(torch.device("cpu"))
on_both = pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
with_every_setting = pytest.mark.parametrize(
    "setting",
    [
        (0, 3, 0.1, 0.5),
        (1, 0, 1, 0),
        (0.01, 0, 1, 0),
        (2.5, 7, 1, 0),
        (0.7, 0, 0.8, 0),
        (3, 0, 1, 0.2),
        (9, 400, 0.6, 0),
    ],
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows_of(logits, setting):
    rows = range(len(logits))
    table = sampling_table([(*setting, key) for key in (0, -(2**63), 12345)])
    return logits, table, ints(row % 3 for row in rows), ints(rows)


@on_both
@with_every_setting
def test_the_first_draft_is_the_sampled_token(ops, setting):
    arguments = rows_of((3 * torch.randn(40, 1003)).bfloat16().float(), setting)  # coarse, so that there are ties
    assert torch.equal(ops.top_drafts(*arguments, None, 3)[0][:, 0], reference.sample(*arguments))


@on_both
@pytest.mark.parametrize("temperature", [0, 0.5, 2])
def test_drafts_follow_their_definition(ops, temperature):
    logits, ids = [0.5, 2, -1, 1, -math.inf, 0, 1.5], [70_000, 3, 12, 0, 5, 999, 41]
    noise = gumbel_noise(77, 9, torch.arange(70_001))
    passing = [column for column, logit in enumerate(logits) if logit >= (0.5 if temperature else -1)]  # top-k is 4
    weights = {ids[j]: math.exp(DRAFT_SHARPNESS * (logits[j] + temperature * noise[ids[j]])) for j in passing}
    best, fillers = sorted(weights, key=weights.get, reverse=True), [0] * (8 - len(passing))

    table = sampling_table([(temperature, 4, 1, 0, 77)])
    tokens, probs = ops.top_drafts(torch.tensor([logits]), table, ints([0]), ints([9]), ints(ids), 8)
    assert_close(tokens, ints([best + fillers]))
    assert_close(probs, torch.tensor([[weights[token] / sum(weights.values()) for token in best] + fillers]))


@with_every_setting
@pytest.mark.parametrize(("size", "count", "reduced"), [(5, 16, False), (3001, 1, False), (3001, 16, True)])
def test_numba_drafts_match_the_reference(setting, size, count, reduced):
    arguments = rows_of((3 * torch.randn(12, size)).bfloat16().float(), setting)
    ids = torch.randperm(150_000)[:size].int() if reduced else None
    tokens, probs = ours.top_drafts(*arguments, ids, count)
    assert torch.equal(tokens, reference.top_drafts(*arguments, ids, count)[0])

    every = reference.top_drafts(*arguments, ids, max(size, count))[1]
    counted = (every * (every > 1.01 * DRAFT_TAIL * every[:, :1])).sum(1, keepdim=True)
    assert (probs >= every[:, :count] * (1 - 1e-4) - 1e-20).all()
    assert (probs <= every[:, :count] / counted * (1 + 1e-4)).all()


@on_both
@pytest.mark.parametrize("setting", [(0, 0, 1, 0), (1, 0, 1, 0), (1, 5, 0.9, 0.1)])
def test_a_row_with_no_distribution_gives_fillers(ops, setting):
    logits = torch.randn(5, 300)
    logits[0, 7], logits[1, 299], logits[2, 3], logits[3:] = torch.nan, -torch.nan, torch.inf, -torch.inf
    logits[4, 242] = -5
    tokens, probs = ops.top_drafts(*rows_of(logits, setting), ints(range(100, 400)), 2)
    assert tokens.tolist() == [[0, 0]] * 4 + [[342, 0]]
    assert probs.tolist() == [[0, 0]] * 4 + [[1, 0]]


@st.composite
def levels(draw):
    shapes, width = [], 1
    for count in draw(st.lists(st.integers(1, 16), min_size=1, max_size=5)):
        width = draw(st.integers(1, min(12, width * count)))
        shapes.append((count, width))
    return shapes


@on_both
@given(seed=st.integers(0, 1000), trees=st.integers(1, 3), guesses=st.integers(0, 30), levels=levels())
def test_trees_grow_as_by_brute_force(ops, seed, trees, guesses, levels):
    check_growth(ops, seed, trees, guesses, levels)


@on_both
def test_the_largest_table(ops):
    check_growth(ops, 0, 2, 240, [(16, 16), (16, 16), (16, 16), (16, 15)], spare_columns=0)


@on_both
@pytest.mark.parametrize("prob", [1, 1 - 2**-24, 0.1])
def test_rounding_never_puts_a_node_before_its_parent(ops, prob):
    check_deepest_chain(ops, prob)


@pytest.mark.parametrize(("first_column", "width"), [(3, 1), (0, 3)])
def test_numba_refuses_a_level_that_does_not_fit(first_column, width):
    candidates = Candidates(ints([[0] * 4]), ints([[-1] * 4]), torch.zeros(1, 4))
    root = Frontier(ints([[-1]]), ints([[0]]), ints([[0]]), ints([[0]]).long())
    with pytest.raises(ValueError, match="cannot keep"):
        ours.grow_trees(candidates, root, ints([[1, 2]]), torch.ones(1, 2), torch.ones(1), first_column, 0, width)
