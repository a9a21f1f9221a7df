"""Checks of the operations that choose tokens and build trees. A near tie may go either way."""

from dataclasses import astuple

import torch
from torch import Tensor

from ..interface import NO_TOKEN, Candidates, Frontier, Ops, SamplingTable, Trees
from .comparing import Mismatch, require_close, require_equal
from .specimens import TREE, Specimens

# Temperature, top-k, top-p and min-p. Each filter cuts well between two contenders, whatever the rounding.
_SETTINGS = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 3, 1, 0), (1, 0, 0.45, 0), (2, 0, 1, 0.8), (0.7, 12, 0.85, 0.05)]
_ROWS_FOR_EACH_SETTING = 4
_CONTENDERS = 24
_CONTENDER_GAP = 0.125
_HOPELESS = -60
_NEAR_TIE = 1e-3  # between two logits
_DRAFTS = 4
_PROB_TOLERANCE = 0.01  # more than the tail that a softmax may leave out


def sample(given: Specimens, reference: Ops) -> None:
    logits, table, req_indices, positions = _sampled_rows(given)
    logits[-1, -1] = torch.nan
    tokens = given.ops.sample(logits, table, req_indices, positions)
    # A token is right if the reference picks it too, once it gets the benefit of a near tie.
    favour = _NEAR_TIE * (tokens[:, None] == torch.arange(logits.shape[1], device=given.device))
    require_equal("the tokens", tokens, reference.sample(logits.float() + favour, table, req_indices, positions))


def log_normalizers(given: Specimens, reference: Ops) -> None:
    logits = given.activations(3, given.shape.vocab_size)
    logits[0, -1] = logits[1, 0] = 12
    actual = given.ops.log_normalizers(logits)
    expected = reference.log_normalizers(logits)
    require_close("3 rows", actual.exp()[:, None], expected.exp()[:, None], torch.float32)


def top_drafts(given: Specimens, reference: Ops) -> None:
    logits, table, req_indices, positions = _sampled_rows(given, rows_for_each_setting=1)
    for token_ids in (None, given.shuffled(logits.shape[1])):
        tokens, probs = given.ops.top_drafts(logits, table, req_indices, positions, token_ids, _DRAFTS)
        ranked_tokens, ranked_probs = reference.top_drafts(
            logits, table, req_indices, positions, token_ids, 2 * _DRAFTS
        )
        # Near ties may swap places, so a token need only have the prob that its place should have.
        probs_of_tokens = (ranked_probs[:, None] * (tokens[:, :, None] == ranked_tokens[:, None])).sum(2)
        expected = ranked_probs[:, :_DRAFTS]
        for name, actual in (("probs", probs), ("tokens", probs_of_tokens * (expected > 0))):
            if not torch.allclose(actual, expected, rtol=_PROB_TOLERANCE, atol=1e-6):
                raise Mismatch(f"the drafts' {name} differ")


def grow_trees(given: Specimens, reference: Ops) -> None:
    candidates, frontier = _grown(given, given.ops)
    expected = _grown(given, reference)
    for name, ours, theirs in (
        ("the candidates", astuple(candidates), astuple(expected[0])),
        ("the frontier", astuple(frontier), astuple(expected[1])),
    ):
        require_equal(name, torch.stack(ours), torch.stack(theirs))


def fill_trees(given: Specimens, reference: Ops) -> None:
    arguments = (_grown(given, reference)[0], given.ints([9, 4]), given.ints([0, 9]), 13)
    require_equal("the nodes", given.ops.fill_trees(*arguments), reference.fill_trees(*arguments))


def accept(given: Specimens, reference: Ops) -> None:
    size = 1 + len(TREE)
    tokens = given.ints([*range(size)] * 2 + [0])
    parents = given.ints([-1, *TREE] * 2 + [-1])
    trees = Trees(given.ints([0, size, 2 * size, 2 * size + 1]), tokens, parents, given.ints(range(len(tokens))))
    sampled = given.ints([2, 3, 5, 7, 0, 6, 9, 9, 1, 3, 4, NO_TOKEN, 0, 6, 9, 9, 5])
    require_equal("the paths", given.ops.accept(trees, sampled), reference.accept(trees, sampled))


def _sampled_rows(
    given: Specimens, rows_for_each_setting: int = _ROWS_FOR_EACH_SETTING
) -> tuple[Tensor, SamplingTable, Tensor, Tensor]:
    """The arguments of a draw. A few contenders, on steps that any dtype holds, lie all over each row."""
    vocab = given.shape.vocab_size
    rows = len(_SETTINGS) * rows_for_each_setting
    logits = given.activations(rows, vocab) + _HOPELESS
    count = min(_CONTENDERS, vocab)
    steps = (-_CONTENDER_GAP * torch.arange(count, device=given.device)).to(logits.dtype)
    for row in range(rows):
        logits[row, torch.linspace(0, vocab - 1, count).long().to(given.device)] = steps[given.shuffled(count)]
    req_indices = given.ints(row % len(_SETTINGS) for row in range(rows))
    return logits, given.sampling_table(_SETTINGS), req_indices, given.ints(range(9, 9 + rows))


def _grown(given: Specimens, ops: Ops) -> tuple[Candidates, Frontier]:
    """Two trees of two drafts and two levels. Probs are sixteenths, so that their products are exact."""

    def table(*rows: list[int]) -> Tensor:
        return given.ints(value for row in rows for value in row).view(len(rows), -1)

    spare = [0] * 10
    candidates = Candidates(
        tokens=table([5, 6, *spare], [7, 8, *spare]),
        parents=table([-1, 0, *[-1] * 10], [-1] * 12),
        probs=table([8, 4, *spare], [2, 1, *spare]) / 16,
    )
    root = Frontier(table([-1], [-1]), table([0], [0]), table([0], [1]), table([0], [0]).long())
    trust = given.ints([2, 1]) / 2
    tokens = table([4, 5, 9], [1, 2, 3])
    probs = table([9, 4, 2], [12, 3, 1]) / 16
    frontier = ops.grow_trees(candidates, root, tokens, probs, trust, 2, 0, 2)
    tokens = table([6, 1, 2], [3, 4, 5], [1, 2, 3], [7, 8, 9])
    probs = table([7, 5, 1], [13, 2, 1], [6, 5, 3], [15, 1, 0]) / 16
    return candidates, ops.grow_trees(candidates, frontier, tokens, probs, trust, 5, 2, 2)
