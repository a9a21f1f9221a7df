"""The table of candidates: adding a level to it, and cutting trees out of it.

Every tile has the largest size that the interface allows, so no shape of tree compiles anything.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import HIGHEST_PROB, Candidates, Frontier
from .ranking import find_best

_MOST_COLUMNS = tl.constexpr(1024)
_MOST_PLACES = tl.constexpr(16)  # of a frontier, and of one node's drafts
_MOST_NODES = tl.constexpr(64)
_DRAFT_TILE = tl.constexpr(128)
_HIGHEST_PROB = tl.constexpr(HIGHEST_PROB)
_BARRED = tl.constexpr(-float("inf"))

_TABLE = ["tokens", "parents", "probs", "table_width"]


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
    table = _table(candidates)
    fields = [tokens.new_empty(trees, width, dtype=dtype) for dtype in (*[torch.int32] * 3, torch.int64)]
    # With no fused multiply-add, a merged prob has the same bits as on the other back ends.
    _add_children[trees, places](
        *table, frontier.columns, tokens, probs, trust, count, first_column, enable_fp_fusion=False
    )
    end = first_column + places * count
    _pick_frontier[(trees,)](*table, frontier.columns, frontier.ancestors, places, end, first_node, width, *fields)
    return Frontier(*fields)


def fill_trees(candidates: Candidates, counts: Tensor, starts: Tensor, size: int) -> Tensor:
    out = counts.new_empty(5, size, dtype=torch.int64)
    _fill_tree[(len(counts),)](*_table(candidates), counts, starts, size, out)
    return out


def _table(candidates: Candidates) -> tuple[Tensor, Tensor, Tensor, int]:
    return candidates.tokens, candidates.parents, candidates.probs, candidates.tokens.shape[1]


@triton.jit(do_not_specialize=[*_TABLE, "frontier", "child_tokens", "child_probs", "trust", "count", "first_column"])
def _add_children(
    tokens: tl.tensor,
    parents: tl.tensor,
    probs: tl.tensor,
    table_width: tl.int32,
    frontier: tl.tensor,
    child_tokens: tl.tensor,
    child_probs: tl.tensor,
    trust: tl.tensor,
    count: tl.int32,
    first_column: tl.int32,
) -> None:
    """One place's children. A draft has one parent, so no two programs write to the same one."""
    tree = tl.program_id(0)
    place = tl.program_id(1)
    row = tree * tl.num_programs(1) + place
    first = tree * table_width
    children = tl.arange(0, _MOST_PLACES)
    exists = children < count
    parent = tl.load(frontier + row)
    token = tl.load(child_tokens + row * count + children, exists, other=-1)
    prob = tl.load(child_probs + row * count + children, exists, other=0.0)
    prob = tl.minimum(tl.load(trust + tree) * prob, _HIGHEST_PROB)

    is_repeat = tl.zeros([_MOST_PLACES], tl.int32)
    for start in range(0, first_column, _DRAFT_TILE):
        earlier = first + start + tl.arange(0, _DRAFT_TILE)
        inside = earlier < first + first_column
        is_sibling = inside & (tl.load(parents + earlier, inside) == parent)
        draft_prob = tl.load(probs + earlier, is_sibling, other=0.0)
        same = (draft_prob > 0)[:, None] & (tl.load(tokens + earlier, inside)[:, None] == token[None, :])
        # Only fillers repeat a token, and their prob is 0. So the highest is the only one that counts.
        child_prob = tl.max(tl.where(same, prob[None, :], -1.0), axis=1)
        is_repeat |= tl.max(same.to(tl.int32), axis=0)
        tl.debug_barrier()  # threads may hold copies of a draft, and all must read it before one writes it
        tl.store(probs + earlier, 1 - (1 - draft_prob) * (1 - child_prob), child_prob >= 0)

    columns = first + first_column + place * count + children
    tl.store(tokens + columns, token, exists)
    tl.store(parents + columns, parent, exists)
    tl.store(probs + columns, tl.where(is_repeat != 0, 0.0, prob), exists)


@triton.jit(do_not_specialize=[*_TABLE, "frontier", "ancestors", "places", "end", "first_node", "width"])
def _pick_frontier(
    tokens: tl.tensor,
    parents: tl.tensor,
    probs: tl.tensor,
    table_width: tl.int32,
    frontier: tl.tensor,
    ancestors: tl.tensor,
    places: tl.int32,
    end: tl.int32,
    first_node: tl.int32,
    width: tl.int32,
    next_columns: tl.tensor,
    next_tokens: tl.tensor,
    next_sources: tl.tensor,
    next_ancestors: tl.tensor,
) -> None:
    tree = tl.program_id(0)
    first = tree * table_width
    every_parent, path_probs = _path_probs(parents + first, probs + first, end)
    source_of = tl.full([_MOST_COLUMNS], -1, tl.int32)
    for source in range(tree * places, (tree + 1) * places):
        source_of = tl.where(every_parent == tl.load(frontier + source), source, source_of)
    _, columns = find_best(tl.where(source_of >= 0, path_probs, _BARRED), width, _MOST_PLACES)

    next_places = tl.arange(0, _MOST_PLACES)
    rows = tree * width + next_places
    exists = next_places < width
    sources = tl.gather(source_of, columns, 0)
    tl.store(next_columns + rows, columns, exists)
    tl.store(next_tokens + rows, tl.load(tokens + first + columns, exists), exists)
    tl.store(next_sources + rows, sources, exists)
    tl.store(next_ancestors + rows, tl.load(ancestors + sources, exists) | _bit(first_node + next_places), exists)


@triton.jit(do_not_specialize=[*_TABLE, "counts", "starts", "size"])
def _fill_tree(
    tokens: tl.tensor,
    parents: tl.tensor,
    probs: tl.tensor,
    table_width: tl.int32,
    counts: tl.tensor,
    starts: tl.tensor,
    size: tl.int32,
    out: tl.tensor,
) -> None:
    tree = tl.program_id(0)
    first = tree * table_width
    count = tl.load(counts + tree)
    _, path_probs = _path_probs(parents + first, probs + first, table_width)
    _, columns = find_best(path_probs, count, _MOST_NODES)

    nodes = tl.arange(0, _MOST_NODES)
    exists = nodes < count
    parent_columns = tl.load(parents + first + columns, exists, other=-1)
    is_parent = (parent_columns[:, None] == columns[None, :]) & (nodes[None, :] < nodes[:, None])
    parent = tl.max(tl.where(is_parent, nodes[None, :], -1), axis=1)
    above = parent
    depth = tl.full([_MOST_NODES], 1, tl.int32)
    lineage = _bit(nodes)
    while tl.max(above) >= 0:
        depth += (above >= 0).to(tl.int32)
        lineage = tl.where(above >= 0, lineage | _bit(above), lineage)
        above = tl.where(above >= 0, tl.gather(parent, tl.maximum(above, 0), 0), -1)

    entries = out + tl.load(starts + tree) + nodes
    tl.store(entries, tl.load(tokens + first + columns, exists), exists)
    tl.store(entries + size, parent, exists)
    tl.store(entries + 2 * size, depth, exists)
    tl.store(entries + 3 * size, lineage, exists)
    tl.store(entries + 4 * size, columns, exists)


@triton.jit
def _path_probs(parents: tl.tensor, probs: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each column's parent and survival, which is -inf from `end` on.

    Each round settles one more level. Doubling would take fewer, but its rounding could lift a node above its parent.
    """
    columns = tl.arange(0, _MOST_COLUMNS)
    parent = tl.load(parents + columns, columns < end, other=-1)
    prob = tl.load(probs + columns, columns < end, other=_BARRED)
    path_probs = prob
    unsettled = 1
    while unsettled != 0:
        lowered = tl.where(parent >= 0, tl.gather(path_probs, tl.maximum(parent, 0), 0) * prob, prob)
        unsettled = tl.max((lowered < path_probs).to(tl.int32))
        path_probs = lowered
    return parent, path_probs


@triton.jit
def _bit(indices: tl.tensor) -> tl.tensor:
    """Lanes that are masked later may hold any index, and a shift out of range is undefined."""
    return tl.full(indices.shape, 1, tl.int64) << (indices & 63).to(tl.int64)
