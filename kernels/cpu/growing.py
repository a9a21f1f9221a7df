"""The table of candidates: adding a level to it, and cutting trees out of it, a tree to a task."""

import numpy as np

from ..interface import HIGHEST_PROB
from .compiling import FLOATS, INT, INTS, LONGS, Pointer, inlined, kernel
from .ranking import find_best
from .scalars import advance, start_of

_ONE = np.float32(1)


@kernel(INTS, INTS, INTS, LONGS, INTS, INTS, FLOATS, INTS, LONGS, INTS, FLOATS, FLOATS, *[INT] * 6)
def grow(tree: int, arguments: Pointer) -> None:
    (
        next_columns,
        next_tokens,
        next_sources,
        next_ancestors,
        tokens,
        parents,
        probs,
        frontier,
        ancestors,
        child_tokens,
        child_probs,
        trust,
        columns,
        places,
        count,
        first_column,
        first_node,
        width,
    ) = arguments[0]
    tokens = advance(tokens, tree * columns)
    parents = advance(parents, tree * columns)
    probs = advance(probs, tree * columns)
    frontier = advance(frontier, tree * places)
    children = places * count
    for child in range(children):
        column = first_column + child
        drafted = tree * children + child
        parent = frontier[child // count]
        prob = min(trust[tree] * child_probs[drafted], np.float32(HIGHEST_PROB))
        tokens[column] = child_tokens[drafted]
        parents[column] = parent
        probs[column] = prob
        for earlier in range(first_column):
            if parents[earlier] == parent and tokens[earlier] == tokens[column] and probs[earlier] > 0:
                probs[earlier] = _ONE - (_ONE - probs[earlier]) * (_ONE - prob)
                probs[column] = 0

    path_probs = _path_probs(parents, probs, first_column + children)
    for column in range(first_column):
        if _index_of(parents[column], frontier, places) < 0:
            path_probs[column] = -np.inf
    find_best(advance(next_columns, tree * width), width, start_of(path_probs), len(path_probs))
    for place in range(width):
        row = tree * width + place
        source = tree * places + _index_of(parents[next_columns[row]], frontier, places)
        next_tokens[row] = tokens[next_columns[row]]
        next_sources[row] = source
        next_ancestors[row] = ancestors[source] | 1 << (first_node + place)
    path_probs[0] = 0  # Numba frees an array after its last use, which a pointer is not


@kernel(LONGS, INTS, INTS, FLOATS, INTS, INTS, INT, INT)
def fill(tree: int, arguments: Pointer) -> None:
    out, tokens, parents, probs, counts, starts, columns, size = arguments[0]
    if counts[tree] == 0:
        return
    tokens = advance(tokens, tree * columns)
    parents = advance(parents, tree * columns)
    out = advance(out, starts[tree])
    depths = advance(out, 2 * size)
    ancestors = advance(out, 3 * size)
    picked = advance(out, 4 * size)
    path_probs = _path_probs(parents, advance(probs, tree * columns), columns)
    for node in range(find_best(picked, counts[tree], start_of(path_probs), columns)):
        parent = _index_of(parents[picked[node]], picked, node)
        out[node] = tokens[picked[node]]
        out[size + node] = parent
        depths[node] = 1 + (depths[parent] if parent >= 0 else 0)
        ancestors[node] = 1 << node | (ancestors[parent] if parent >= 0 else 0)
    path_probs[0] = 0  # Numba frees an array after its last use, which a pointer is not


@inlined
def _path_probs(parents: Pointer, probs: Pointer, columns: int) -> np.ndarray:
    path_probs = np.empty(columns, np.float32)
    for column in range(columns):
        path_probs[column] = probs[column] * (path_probs[parents[column]] if parents[column] >= 0 else _ONE)
    return path_probs


@inlined
def _index_of(value: int, values: Pointer, count: int) -> int:
    for index in range(count):
        if values[index] == value:
            return index
    return -1
