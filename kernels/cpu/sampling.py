"""Sampling on keyed Gumbel noise and the walk that accepts drafts, a row or a tree to a task."""

import math

import numpy as np

from ..interface import NO_TOKEN
from ..noise import LARGEST_UNIFORM, MIX_1, MIX_2, POSITION_OFFSET
from .compiling import FLOATS, INT, INTS, LONGS, Pointer, inlined, kernel, summing
from .elementwise import sum_of
from .scalars import advance, bits_of, exp, largest, rank_of, start_of, value_of

_WORD = 0xFFFFFFFF


@kernel(INTS, FLOATS, INT, INTS, INTS, FLOATS, INTS, FLOATS, FLOATS, LONGS)
def sample(row: int, arguments: Pointer) -> None:
    out, logits, size, seats, positions, temperatures, top_ks, top_ps, min_ps, noise_keys = arguments[0]
    logits, seat = advance(logits, row * size), seats[row]
    top = largest(logits, size)
    if not np.isfinite(top) or _has_nan(logits, size):
        out[row] = NO_TOKEN
        return
    if temperatures[seat] == 0:
        token = 0
        while logits[token] != top:
            token += 1
        out[row] = token
        return

    scratch = np.empty(2 * size, np.float32)
    scores = start_of(scratch)
    weights = advance(scores, size)
    for token in range(size):
        scores[token] = (logits[token] - top) / temperatures[seat]
    cutoff = np.float32(-np.inf)
    if 0 < top_ks[seat] < size:
        for token in range(size):
            weights[token] = 1
        cutoff = _cutoff(scores, weights, size, np.float32(top_ks[seat]))
    if top_ps[seat] < 1:
        for token in range(size):
            weights[token] = exp(scores[token]) if scores[token] >= cutoff else np.float32(0)
        cutoff = max(cutoff, _cutoff(scores, weights, size, top_ps[seat] * sum_of(weights, size)))
    if min_ps[seat] > 0:
        cutoff = max(cutoff, np.log(min_ps[seat]))
    out[row] = _noisy_argmax(scores, size, cutoff, noise_keys[seat], positions[row])
    scratch[0] = 0  # Numba frees an array after its last use, which a pointer is not


@kernel(FLOATS, FLOATS, INT)
def log_normalizer(row: int, arguments: Pointer) -> None:
    out, logits, size = arguments[0]
    logits = advance(logits, row * size)
    top = largest(logits, size)
    weights = np.empty(size, np.float32)
    for token in range(size):
        weights[token] = exp(logits[token] - top)
    weights[0] = sum_of(start_of(weights), size)
    out[row] = top + np.log(weights[0])


@kernel(INTS, INTS, INTS, INTS, INTS)
def accept(tree: int, arguments: Pointer) -> None:
    paths, starts, tokens, parents, sampled = arguments[0]
    root, end = starts[tree], starts[tree + 1]
    for row in range(root, end):
        paths[row] = -1
    paths[root] = node = depth = 0
    for row in range(root + 1, end):  # a child comes after its parent, so one pass finds the whole path
        if parents[row] == node and tokens[row] == sampled[root + node]:
            node, depth = row - root, depth + 1
            paths[root + depth] = node


@inlined
def _has_nan(values: Pointer, count: int) -> bool:
    found = False
    for index in range(count):
        found |= values[index] != values[index]
    return found


@inlined
def _cutoff(scores: Pointer, weights: Pointer, size: int, needed: np.float32) -> np.float32:
    """The highest score such that those at or above it weigh at least `needed`, found by bisection, not a sort."""
    low, high = np.int64(rank_of(np.float32(-np.inf))), np.int64(rank_of(np.float32(0))) + 1
    while high - low > 1:
        middle = (low + high) >> 1
        enough = _weight_from(scores, weights, size, value_of(middle)) >= needed
        low, high = (middle, high) if enough else (low, middle)
    return value_of(low)


@summing
def _weight_from(scores: Pointer, weights: Pointer, size: int, cutoff: np.float32) -> np.float32:
    total = np.float32(0)
    for token in range(size):
        weight = weights[token]
        total += weight if scores[token] >= cutoff else np.float32(0)
    return total


@inlined
def _noisy_argmax(scores: Pointer, size: int, cutoff: np.float32, key: int, position: int) -> int:
    first = _mix(key ^ _mix(position + POSITION_OFFSET))
    second = _mix((key >> 32) + first)
    winner, best = 0, -math.inf
    for token in range(size):
        if scores[token] < cutoff:
            continue
        uniform = (_mix(_mix(token ^ first) + second) + 0.5) / 2**32
        # The noise is below -log(u), which u's exponent bounds: that rules out most tokens with no logarithm.
        if scores[token] + (127 - (bits_of(np.float32(uniform)) >> 23)) * 0.7 + 1e-3 < best:
            continue
        noisy = scores[token] - math.log(-math.log1p(-min(uniform, LARGEST_UNIFORM)))
        if noisy > best:
            winner, best = token, noisy
    return winner


@inlined
def _mix(x: int) -> int:
    x &= _WORD
    x = (x ^ x >> 16) * MIX_1 & _WORD
    x = (x ^ x >> 15) * MIX_2 & _WORD
    return x ^ x >> 16
