"""From a router's logits to the chosen experts and their weights, a row to a task."""

import numpy as np

from ..interface import SCORE_SUM_EPS
from .compiling import FLOATS, INT, INTS, REAL, Pointer, inlined, kernel
from .elementwise import sum_of
from .scalars import advance, exp, largest, start_of

_BARRED = np.float32(-np.inf)
_WORST = np.float32(-1e30)  # stands for NaN: it can still be chosen, and the sum of two is finite


@kernel(INTS, FLOATS, FLOATS, INT, FLOATS, INT, INT, INT, INT, INT, REAL, INT, INT, INT)
def choose_experts(row: int, arguments: Pointer) -> None:
    (
        ids,
        weights,
        logits,
        stride,
        bias,
        has_bias,
        experts,
        top_k,
        sigmoid,
        normalize,
        scale,
        groups,
        top_groups,
        biases_logits,
    ) = arguments[0]
    ids = advance(ids, row * top_k)
    weights = advance(weights, row * top_k)
    scores = advance(logits, row * stride)
    if has_bias and biases_logits:
        for expert in range(experts):
            scores[expert] += bias[expert]
    _score(scores, experts, sigmoid)
    scratch = np.empty(experts + groups, np.float32)
    merits = start_of(scratch)
    for expert in range(experts):
        merit = scores[expert] + bias[expert] if has_bias and not biases_logits else scores[expert]
        merits[expert] = merit if merit > _WORST else _WORST
    if top_groups < groups:
        _bar_groups(merits, advance(merits, experts), groups, experts // groups, top_groups)
    for choice in range(top_k):
        ids[choice] = expert = _take_best(merits, experts)
        weights[choice] = scores[expert]
    total = sum_of(weights, top_k) + np.float32(SCORE_SUM_EPS) if normalize else np.float32(1)
    for choice in range(top_k):
        weights[choice] = weights[choice] / total * np.float32(scale)
    scratch[0] = 0  # Numba frees an array after its last use, which a pointer is not


@inlined
def _score(logits: Pointer, count: int, sigmoid: int) -> None:
    if sigmoid:
        for index in range(count):
            logits[index] = np.float32(1) / (np.float32(1) + exp(-logits[index]))
        return
    top = largest(logits, count)
    for index in range(count):
        logits[index] = exp(logits[index] - top)
    total = sum_of(logits, count)
    for index in range(count):
        logits[index] /= total


@inlined
def _bar_groups(merits: Pointer, worths: Pointer, groups: int, size: int, kept: int) -> None:
    for group in range(groups):
        best = second = _BARRED
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        worths[group] = best + second if size > 1 else best
    for _ in range(kept):
        _take_best(worths, groups)
    for group in range(groups):
        if worths[group] != _BARRED:  # not taken
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = _BARRED


@inlined
def _take_best(values: Pointer, count: int) -> int:
    """The first index of the maximum, which it then bars."""
    top = largest(values, count)
    index = 0
    while values[index] != top:
        index += 1
    values[index] = _BARRED
    return index
