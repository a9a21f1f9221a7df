"""Grows random trees on a back end, and holds every step to a brute force in plain Python."""

import random
from itertools import accumulate

import numpy as np
import torch

from outrider.kernels.interface import Candidates, Frontier
from tests.kernels.scenes import ints

# Few tokens and chances, so that guesses are met and survivals tie. The smallest chance soon underflows.
TOKENS = 20
PROBS = [0, 0, 1e-20, 0.25, 0.5, 0.5, 0.7, 0.999, 1, 1]
ONE = np.float32(1)


class PlainTree:
    def __init__(self, rng, guesses, columns):
        self.tokens, self.parents, self.probs = [0] * columns, [-1] * columns, [np.float32(0)] * columns
        for column in range(rng.randint(0, guesses)):
            parent = rng.randint(-1, min(column - 1, 5))
            self.tokens[column], self.parents[column] = rng.randrange(TOKENS), parent
            self.probs[column] = np.float32(rng.choice(PROBS))
        self.frontier = {-1: 0}  # from a column to its ancestors, in the order of the places

    def path(self, column):
        return [] if column < 0 else [*self.path(self.parents[column]), column]

    def best(self, columns, count):
        def path_prob(column):
            product = ONE
            for step in self.path(column):
                product *= self.probs[step]
            return product

        return sorted(columns, key=lambda column: (-path_prob(column), column))[:count]

    def grow(self, drafts, trust, first_column, first_node, width):
        """Returns the column, token, parent's place and ancestors of each place of the next frontier."""
        column = first_column
        for parent, children in zip(self.frontier, drafts, strict=True):
            for token, prob in children:
                trusted = min(np.float32(trust) * np.float32(prob), np.float32(0.99))
                self.tokens[column], self.parents[column], self.probs[column] = token, parent, trusted
                for guess in range(first_column):
                    if (self.parents[guess], self.tokens[guess]) == (parent, token) and self.probs[guess] > 0:
                        self.probs[guess] = ONE - (ONE - self.probs[guess]) * (ONE - trusted)
                        self.probs[column] = np.float32(0)
                column += 1
        picked = self.best([child for child in range(column) if self.parents[child] in self.frontier], width)
        previous = self.frontier
        self.frontier = {c: previous[self.parents[c]] | 1 << first_node + place for place, c in enumerate(picked)}
        return [(c, self.tokens[c], list(previous).index(self.parents[c]), self.frontier[c]) for c in picked]

    def fill(self, count):
        picked = self.best(range(len(self.tokens)), count)
        paths = [[picked.index(step) for step in self.path(column)] for column in picked]
        return [
            [self.tokens[column], [-1, *path][-2], len(path), sum(1 << node for node in path), column]
            for column, path in zip(picked, paths, strict=True)
        ]


def random_drafts(rng, count):
    """As `top_drafts` gives them: distinct tokens, and then fillers."""
    real = rng.choice([count, count, rng.randint(0, count)])
    return [(token, rng.choice(PROBS)) for token in rng.sample(range(TOKENS), real)] + [(0, 0)] * (count - real)


def table_of(plain, device):
    return Candidates(
        ints((tree.tokens for tree in plain), device),
        ints((tree.parents for tree in plain), device),
        torch.tensor(np.array([tree.probs for tree in plain]), device=device),
    )


def check_growth(ops, seed, trees, guesses, levels, spare_columns=3):
    """`levels` holds a count and a width for each level. The table has one row more than there are trees."""
    rng, device = random.Random(seed), ops.device
    widths = [1, *(width for _, width in levels)]
    first_columns = list(
        accumulate((widths[level] * count for level, (count, _) in enumerate(levels)), initial=guesses)
    )
    columns = first_columns[-1] + spare_columns
    plain = [PlainTree(rng, guesses, columns) for _ in range(trees + 1)]
    candidates, trust = table_of(plain, device), [rng.choice([0.5, 1, 2]) for _ in plain]
    zeros = ints([[0]] * trees, device)
    frontier = Frontier(zeros - 1, zeros, zeros, zeros.long())

    for level, (count, width) in enumerate(levels):
        drafts = [[random_drafts(rng, count) for _ in range(widths[level])] for _ in range(trees)]
        tokens, probs = torch.tensor(drafts, dtype=torch.float32, device=device).view(-1, count, 2).unbind(2)
        step = (first_columns[level], sum(widths[1 : level + 1]), width)
        trusts = torch.tensor(trust, dtype=torch.float32, device=device)
        frontier = ops.grow_trees(candidates, frontier, tokens.int(), probs.contiguous(), trusts, *step)
        expected = torch.tensor([plain[tree].grow(drafts[tree], trust[tree], *step) for tree in range(trees)])
        expected[..., 2] += widths[level] * torch.arange(trees)[:, None]
        fields = (frontier.columns, frontier.tokens, frontier.sources, frontier.ancestors)
        assert [field.dtype for field in fields] == [torch.int32] * 3 + [torch.int64]
        assert all(field.is_contiguous() for field in fields)
        assert torch.stack(fields, dim=2).tolist() == expected.tolist()
    for name in ("tokens", "parents", "probs"):
        assert torch.equal(getattr(candidates, name), getattr(table_of(plain, device), name))

    counts = [min(columns, 63), *(rng.choice([0, rng.randint(0, min(columns, 63))]) for _ in range(trees - 1))]
    *starts, size = accumulate(counts, initial=0)
    filled = ops.fill_trees(candidates, ints(counts, device), ints(starts, device), size)
    assert filled.dtype == torch.int64
    assert filled.T.tolist() == [node for tree in range(trees) for node in plain[tree].fill(counts[tree])]


def check_deepest_chain(ops, prob):
    """63 nodes in a line, among the most columns. Their survivals are all equal, or fall by an ulp, or underflow."""
    line = list(range(1023 - 62 * 16, 1024, 16))
    plain = PlainTree(random.Random(0), 0, 1024)
    for parent, column in zip([-1, *line[:-1]], line, strict=True):
        plain.tokens[column], plain.parents[column], plain.probs[column] = column, parent, np.float32(prob)
    filled = ops.fill_trees(table_of([plain], ops.device), ints([63], ops.device), ints([0], ops.device), 63)
    assert filled.T.tolist() == plain.fill(63)
