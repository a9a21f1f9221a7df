"""Sampling on keyed Gumbel noise and the walk that accepts drafts, a row or a tree to a task."""

import math

import numpy as np

from ..interface import NO_TOKEN
from .compiling import FLOATS, INT, INTS, LONGS, Pointer, inlined, kernel
from .elementwise import sum_of
from .filters import lowest_kept, peak_of
from .gumbel import noise, noise_bound, row_keys
from .scalars import advance, exp, largest, start_of


@kernel(INTS, FLOATS, INT, INTS, INTS, FLOATS, INTS, FLOATS, FLOATS, LONGS)
def sample(row: int, arguments: Pointer) -> None:
    out, logits, size, req_indices, positions, temperatures, top_ks, top_ps, min_ps, noise_keys = arguments[0]
    logits = advance(logits, row * size)
    req_index = req_indices[row]
    top = peak_of(logits, size)
    if not np.isfinite(top):
        out[row] = NO_TOKEN
        return
    if temperatures[req_index] == 0:
        token = 0
        while logits[token] != top:
            token += 1
        out[row] = token
        return

    scratch = np.empty(size, np.float32)
    scores = start_of(scratch)
    for token in range(size):
        scores[token] = (logits[token] - top) / temperatures[req_index]
    cutoff = lowest_kept(scores, size, top_ks[req_index], top_ps[req_index], min_ps[req_index])
    out[row] = _noisy_argmax(scores, size, cutoff, noise_keys[req_index], positions[row])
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
    root = starts[tree]
    end = starts[tree + 1]
    if root == end:
        return
    for row in range(root, end):
        paths[row] = -1
    paths[root] = node = depth = 0
    for row in range(root + 1, end):  # a child comes after its parent, so one pass finds the whole path
        if parents[row] == node and tokens[row] == sampled[root + node]:
            node = row - root
            depth = depth + 1
            paths[root + depth] = node


@inlined
def _noisy_argmax(scores: Pointer, size: int, cutoff: np.float32, key: int, position: int) -> int:
    keys = row_keys(key, position)
    winner = 0
    best = -math.inf
    for token in range(size):
        # The bound rules out most tokens with no logarithm.
        if scores[token] < cutoff or np.float64(scores[token]) + noise_bound(token, keys) < best:
            continue
        noisy = scores[token] + noise(token, keys)
        if noisy > best:
            winner = token
            best = noisy
    return winner
