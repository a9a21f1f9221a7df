import pytest
import torch

from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.growth import check_deepest_chain, check_growth
from tests.kernels.scenes import ints, sampling_table

SETTINGS = [(0.0, 5, 0.5, 0.5, 1), (1.0, 0, 1.0, 0.0, -(2**63)), (5.0, 3, 1.0, 0.0, 2), (2.0, 0, 0.9, 0.1, 3)]


def check_drafts(ops, reference, logits, req_indices, token_ids, count):
    table, positions = sampling_table(SETTINGS, ops.device), ints(range(9, 9 + len(req_indices)), ops.device)
    arguments = (logits, table, ints(req_indices, ops.device), positions, token_ids, count)
    (tokens, probs), expected = ops.top_drafts(*arguments), reference.top_drafts(*arguments)
    assert tokens.dtype == torch.int32
    assert torch.equal(tokens, expected[0])
    assert_close(probs, expected[1], torch.float32)
    return tokens.tolist()


@pytest.mark.parametrize(
    ("logits_dtype", "vocab", "count", "reduced"),
    [(torch.bfloat16, 4500, 5, True), (torch.float16, 100, 1, False), (torch.float32, 7, 16, False)],
)
def test_every_setting_gives_the_reference_drafts(ops, reference, logits_dtype, vocab, count, reduced):
    padded = (2 * torch.randn(4, vocab + 7)).to(ops.device, logits_dtype)
    padded[:, vocab:] = 100
    token_ids = torch.randperm(150_000)[:vocab].int().to(ops.device) if reduced else None
    check_drafts(ops, reference, padded[:, :vocab], [3, 2, 1, 0], token_ids, count)


def test_the_lower_column_wins_a_tie(ops, reference):
    logits = torch.zeros(1, 9000, device=ops.device)
    logits[0, [4100, 4200, 8500]] = 1
    assert check_drafts(ops, reference, logits, [0], None, 5) == [[4100, 4200, 8500, 0, 1]]


@pytest.mark.parametrize("req_index", [0, 3], ids=["greedy", "filtered"])
def test_rows_with_no_distribution_give_fillers(ops, reference, req_index):
    logits = torch.randn(4, 4200, device=ops.device)
    logits[0, 4150], logits[1, 17], logits[2], logits[3, :-1] = torch.nan, torch.inf, -torch.inf, -torch.inf
    token_ids = ints(range(1, 4201), ops.device)
    assert check_drafts(ops, reference, logits, [req_index] * 4, token_ids, 2) == [[0, 0]] * 3 + [[4200, 0]]


@pytest.mark.parametrize(
    ("trees", "guesses", "levels"),
    [
        (1, 0, [(1, 1), (1, 1)]),
        (2, 12, [(5, 3), (7, 2), (3, 6)]),
        (1, 749, [(16, 16), (16, 16)]),
    ],
    ids=["chain", "forest", "largest"],
)
def test_trees_grow_as_by_brute_force(ops, trees, guesses, levels):
    check_growth(ops, 0, trees, guesses, levels)


@pytest.mark.parametrize("prob", [1 - 2**-24, 0.1])
def test_rounding_never_puts_a_node_before_its_parent(ops, prob):
    check_deepest_chain(ops, prob)
