"""The reference's operations on the table of candidates."""

import torch
from torch import Tensor

from .interface import HIGHEST_PROB, Candidates, Frontier


def grow_trees(
    candidates: Candidates,
    frontier: Frontier,
    tokens: Tensor,
    probs: Tensor,
    trust: Tensor,
    first_column: int,
    first_node: int,
    width: int,
) -> Frontier:
    trees, places = frontier.columns.shape
    count = tokens.shape[1]
    end = first_column + places * count
    old = (slice(trees), slice(first_column))
    new = (slice(trees), slice(first_column, end))
    candidates.tokens[new] = tokens.view(trees, places * count)
    candidates.parents[new] = frontier.columns.repeat_interleave(count, dim=1)
    candidates.probs[new] = (trust[:trees, None] * probs.view(trees, places * count)).clamp(max=HIGHEST_PROB)

    old_probs = candidates.probs[old]
    same = _equal_pairs(candidates.tokens[old], candidates.tokens[new]) & (old_probs > 0)[:, :, None]
    same &= _equal_pairs(candidates.parents[old], candidates.parents[new])
    misses = (1 - candidates.probs[new][:, None] * same).prod(2)
    candidates.probs[old] = torch.where(same.any(2), 1 - (1 - old_probs) * misses, old_probs)
    candidates.probs[new] *= ~same.any(1)

    parents = candidates.parents[:trees, :end]
    is_child = _equal_pairs(parents, frontier.columns)
    columns = _ranked(_path_probs(parents, candidates.probs[:trees, :end]).masked_fill(~is_child.any(2), -1))
    columns = columns[:, :width]
    parent_places = is_child.int().argmax(2).gather(1, columns)
    sources = parent_places + places * torch.arange(trees, device=tokens.device)[:, None]
    node_bits = 1 << torch.arange(first_node, first_node + width, device=tokens.device)
    ancestors = frontier.ancestors.gather(1, parent_places) | node_bits
    return Frontier(columns.int(), candidates.tokens.gather(1, columns), sources.int(), ancestors)


def fill_trees(candidates: Candidates, counts: Tensor, starts: Tensor, size: int) -> Tensor:
    out = counts.new_empty(5, size, dtype=torch.int64)
    ranked = _ranked(_path_probs(candidates.parents[: len(counts)], candidates.probs[: len(counts)]))
    for tree, (count, start) in enumerate(zip(counts.tolist(), starts.tolist(), strict=True)):
        placed = {-1: (-1, 0)}  # each column's node and ancestors
        for node, column in enumerate(ranked[tree, :count].tolist()):
            parent, ancestors = placed[int(candidates.parents[tree, column])]
            ancestors |= 1 << node
            placed[column] = node, ancestors
            token = int(candidates.tokens[tree, column])
            out[:, start + node] = torch.tensor([token, parent, ancestors.bit_count(), ancestors, column])
    return out


def _equal_pairs(left: Tensor, right: Tensor) -> Tensor:
    return left[:, :, None] == right[:, None, :]


def _path_probs(parents: Tensor, probs: Tensor) -> Tensor:
    """Each round settles one more level."""
    path_probs = probs
    while True:
        lowered = path_probs.gather(1, parents.long().clamp(min=0)).masked_fill(parents < 0, 1) * probs
        if not (lowered < path_probs).any():
            return lowered
        path_probs = lowered


def _ranked(path_probs: Tensor) -> Tensor:
    return path_probs.sort(descending=True, stable=True).indices
