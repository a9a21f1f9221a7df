"""Norms and activations, a row to a task."""

import numpy as np

from ..interface import GELU_CUBIC, GELU_LINEAR
from .compiling import FLOATS, INT, REAL, Pointer, inlined, kernel, summing
from .scalars import advance, exp


@kernel(FLOATS, FLOATS, FLOATS, INT, FLOATS, INT, REAL)
def add_rms_norm(row: int, arguments: Pointer) -> None:
    out, residual, update, has_update, weight, width, eps = arguments[0]
    x = advance(residual, row * width)
    if has_update:
        for index in range(width):
            x[index] += update[row * width + index]
    rms_norm(advance(out, row * width), x, weight, width, eps)


@kernel(FLOATS, FLOATS, INT)
def silu_mul(row: int, arguments: Pointer) -> None:
    out, gate_up, width = arguments[0]
    gate = advance(gate_up, 2 * row * width)
    up = advance(gate_up, (2 * row + 1) * width)
    for index in range(width):
        out[row * width + index] = silu(gate[index]) * up[index]


@kernel(FLOATS, FLOATS, INT)
def gelu_mul(row: int, arguments: Pointer) -> None:
    out, gate_up, width = arguments[0]
    gate = advance(gate_up, 2 * row * width)
    up = advance(gate_up, (2 * row + 1) * width)
    for index in range(width):
        x = gate[index]
        logit = x * (np.float32(GELU_LINEAR) + np.float32(GELU_CUBIC) * x * x)
        out[row * width + index] = x / (np.float32(1) + exp(-logit)) * up[index]


@inlined
def silu(x: np.float32) -> np.float32:
    return x / (np.float32(1) + exp(-x))


@inlined
def rms_norm(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    scale = np.float32(1 / np.sqrt(_sum_of_squares(x, width) / width + eps))
    for index in range(width):
        out[index] = x[index] * scale * weight[index]


@summing
def _sum_of_squares(x: Pointer, count: int) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += x[index] * x[index]
    return total


@summing
def sum_of(x: Pointer, count: int) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += x[index]
    return total
