"""Top-k, top-p and min-p, as the lowest score that they keep.

There is no sort. A cheap bound leaves a shortlist of the vocabulary, and bisection finds the edge in that.
"""

import numpy as np

from .compiling import Pointer, called, inlined, summing
from .elementwise import sum_of
from .ranking import find_from
from .scalars import advance, exp, largest, rank_of, start_of, value_of

_KEEPS_ALL = np.float32(-np.inf)


@inlined
def peak_of(logits: Pointer, size: int) -> np.float32:
    """The maximum, which is finite only if the row has a distribution."""
    has_nan = False
    for index in range(size):
        has_nan |= logits[index] != logits[index]
    return np.float32(np.nan) if has_nan else largest(logits, size)


@called
def lowest_kept(scores: Pointer, size: int, top_k: int, top_p: np.float32, min_p: np.float32) -> np.float32:
    """`scores` are logits / temperature, with their maximum at 0."""
    if top_p >= 1 and not 0 < top_k < size:
        return np.log(min_p)
    scratch = np.empty(2 * size, np.float32)
    shortlist = start_of(scratch)
    weights = advance(start_of(scratch), size)
    if 0 < top_k < size:
        length = _copy_from(shortlist, scores, size, _bound_on_kth(scores, size, top_k, shortlist, weights))
        cutoff = _kth(shortlist, weights, length, top_k)
        if top_p < 1:
            mass = _weigh(shortlist, weights, length, cutoff)
            cutoff = max(cutoff, _edge(shortlist, weights, length, top_p * mass))
    else:
        mass = _weigh(scores, weights, size, _KEEPS_ALL)
        # The tokens below this bound weigh less, all together, than half of what top-p leaves out.
        length = _copy_from(shortlist, scores, size, np.float32(np.log((1 - top_p) * mass / (2 * size))))
        _weigh(shortlist, weights, length, _KEEPS_ALL)
        cutoff = _edge(shortlist, weights, length, top_p * mass)
    scratch[0] = 0  # Numba frees an array after its last use, which a pointer is not
    return max(cutoff, np.log(min_p))


@called
def _copy_from(out: Pointer, scores: Pointer, size: int, bound: np.float32) -> int:
    indices = np.empty(size, np.int32)
    length = find_from(start_of(indices), bound, scores, size)
    for place in range(length):
        out[place] = scores[indices[place]]
    indices[0] = 0
    return length


@inlined
def _bound_on_kth(scores: Pointer, size: int, k: int, maxima: Pointer, weights: Pointer) -> np.float32:
    """Deal the scores into groups. The k-th highest of the groups' maxima is at most the k-th highest score."""
    groups = min(size, max(256, 4 * k))
    for group in range(groups):
        maxima[group] = scores[group]
    for first in range(groups, size, groups):
        dealt = advance(scores, first)
        for group in range(min(groups, size - first)):
            maxima[group] = max(maxima[group], dealt[group])
    return _kth(maxima, weights, groups, k)


@inlined
def _kth(scores: Pointer, weights: Pointer, size: int, k: int) -> np.float32:
    for index in range(size):
        weights[index] = 1
    return _edge(scores, weights, size, np.float32(k))


@called
def _weigh(scores: Pointer, weights: Pointer, size: int, cutoff: np.float32) -> np.float32:
    for index in range(size):
        weights[index] = exp(scores[index]) if scores[index] >= cutoff else np.float32(0)
    return sum_of(weights, size)


@called
def _edge(scores: Pointer, weights: Pointer, size: int, needed: np.float32) -> np.float32:
    """The highest score such that those at or above it weigh at least `needed`."""
    low = np.int64(rank_of(np.float32(-np.inf)))
    high = np.int64(rank_of(np.float32(0))) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _weight_from(scores, weights, size, value_of(middle)) >= needed
        low, high = (middle, high) if enough else (low, middle)
    return value_of(low)


@summing
def _weight_from(scores: Pointer, weights: Pointer, size: int, cutoff: np.float32) -> np.float32:
    total = np.float32(0)
    for index in range(size):
        weight = weights[index]
        total += weight if scores[index] >= cutoff else np.float32(0)
    return total
