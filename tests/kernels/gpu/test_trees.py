import random

import pytest
import torch

from outrider.kernels.interface import NO_TOKEN, KVCache, KVShape
from tests.kernels.scenes import Piece, ints, layout_of, random_parents, shuffled_tables, trees_of, twin_trees

SHAPES = [(), (0,), (0, 0, 2, 3, 4), tuple(range(63)), random_parents(63, seed=0), random_parents(9, seed=1)]


def forest(device):
    pieces = [Piece(req_index, start=req_index, known=2, parents=parents) for req_index, parents in enumerate(SHAPES)]
    return trees_of(pieces, layout_of(pieces, shuffled_tables(len(pieces), 10), 8, device), device)


def samples(seed, miss_rate, device):
    """At each row, the token of a random child, or one that no child holds."""
    rng = random.Random(seed)
    tokens = []
    for parents in SHAPES:
        for row in range(1 + len(parents)):
            children = [node + 1 for node, parent in enumerate(parents) if parent == row]
            hit = children and rng.random() >= miss_rate
            tokens.append(rng.choice(children if hit else [NO_TOKEN, 0, row]))
    return ints(tokens, device)


@pytest.mark.parametrize(("seed", "miss_rate"), [(0, 0), (1, 0.1), (2, 0.4), (3, 1)])
def test_accept(ops, reference, seed, miss_rate):
    trees, sampled = forest(ops.device), samples(seed, miss_rate, ops.device)
    assert torch.equal(ops.accept(trees, sampled), reference.accept(trees, sampled))


def test_accept_follows_the_first_of_equal_siblings(ops):
    trees, sampled, path = twin_trees(ops.device)
    assert ops.accept(trees, sampled).tolist() == path


@pytest.mark.parametrize(("layers", "heads", "head_dim"), [(2, 3, 6), (1, 9, 128)])
def test_compact_kv_moves_overlapping_paths(ops, reference, layers, heads, head_dim):
    trees = forest(ops.device)
    paths = reference.accept(trees, samples(0, 0, ops.device))
    assert paths[3:8].tolist() == [0, 2, 3, 4, 5]  # each move overwrites the source of the one before
    cache = ops.allocate_kv(KVShape(layers, heads, head_dim, 8, torch.bfloat16), 10 * len(SHAPES))
    expected = KVCache(cache.data.normal_().clone(), cache.shape)
    reference.compact_kv(expected, trees, paths)
    ops.compact_kv(cache, trees, paths)
    assert torch.equal(cache.data, expected.data)
