"""A drafter's best tokens and their probs, a row to a task.

Every column gets a cheap upper bound on its score. Only those whose bound comes near the best get their noise in full.
"""

import math
from typing import NamedTuple

import numpy as np

from ..interface import DRAFT_SHARPNESS, DRAFT_TAIL
from .compiling import FLOATS, INT, INTS, LONGS, Pointer, called, inlined, kernel
from .elementwise import sum_of
from .filters import lowest_kept, peak_of
from .gumbel import RowKeys, noise, noise_bound, row_keys
from .ranking import find_best, find_from
from .scalars import advance, exp, start_of

_DROPPED = np.float32(-np.inf)
_REACH = np.float32(-math.log(DRAFT_TAIL) / DRAFT_SHARPNESS)  # how far below the best a score still counts


class _Row(NamedTuple):
    logits: Pointer
    top: np.float32
    temperature: np.float32
    keys: RowKeys
    token_ids: Pointer
    has_ids: int


@kernel(INTS, FLOATS, FLOATS, INTS, INTS, FLOATS, INTS, FLOATS, FLOATS, LONGS, INTS, INT, INT, INT)
def top_drafts(task: int, arguments: Pointer) -> None:
    (
        tokens,
        probs,
        logits,
        req_indices,
        positions,
        temperatures,
        top_ks,
        top_ps,
        min_ps,
        noise_keys,
        token_ids,
        has_ids,
        size,
        count,
    ) = arguments[0]
    tokens = advance(tokens, task * count)
    probs = advance(probs, task * count)
    for place in range(count):
        tokens[place] = probs[place] = 0
    logits = advance(logits, task * size)
    req_index = req_indices[task]
    top = peak_of(logits, size)
    temperature = temperatures[req_index]
    if not np.isfinite(top):
        return
    row = _Row(logits, top, temperature, row_keys(noise_keys[req_index], positions[task]), token_ids, has_ids)

    floats = np.empty(size, np.float32)
    shortlist = np.empty(size, np.int32)
    scores = start_of(floats)
    if temperature == 0:
        for column in range(size):
            scores[column] = logits[column] - top
    else:
        for column in range(size):
            scores[column] = (logits[column] - top) / temperature
        _bound_scores(
            scores, size, lowest_kept(scores, size, top_ks[req_index], top_ps[req_index], min_ps[req_index]), row
        )
    length = find_from(start_of(shortlist), _lowest_needed(scores, size, tokens, count, row), scores, size)

    for index in range(length):
        scores[index] = _score(row, shortlist[index])
    found = find_best(tokens, count, scores, length)
    best = scores[tokens[0]]
    for index in range(length):
        scores[index] = exp((scores[index] - best) * np.float32(DRAFT_SHARPNESS))
    total = sum_of(scores, length)
    for place in range(found):
        tokens[place], probs[place] = _token(row, shortlist[tokens[place]]), scores[tokens[place]] / total
    floats[0] = shortlist[0] = 0  # Numba frees an array after its last use, which a pointer is not


@called
def _bound_scores(scores: Pointer, size: int, cutoff: np.float32, row: _Row) -> None:
    """Replace the scores that the filters read."""
    for column in range(size):
        bound = row.logits[column] - row.top + row.temperature * noise_bound(_token(row, column), row.keys)
        scores[column] = bound if scores[column] >= cutoff else _DROPPED


@inlined
def _lowest_needed(bounds: Pointer, size: int, leaders: Pointer, count: int, row: _Row) -> np.float32:
    """No column with a bound below this is among the `count` best or within reach of the best. It is finite."""
    worst = np.float32(np.inf)
    best = _DROPPED
    for place in range(find_best(leaders, count, bounds, size)):
        score = _score(row, leaders[place])
        worst = min(worst, score)
        best = max(best, score)
    return min(worst, best - _REACH)


@inlined
def _score(row: _Row, column: int) -> np.float32:
    score = row.logits[column] - row.top
    return score + row.temperature * np.float32(noise(_token(row, column), row.keys)) if row.temperature else score


@inlined
def _token(row: _Row, column: int) -> np.int32:
    return np.int32(row.token_ids[column] if row.has_ids else column)
