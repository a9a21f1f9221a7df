"""Norms and activations, a row to a task."""

import numpy as np

from ..interface import GELU_CUBIC, GELU_LINEAR
from .compiling import FLOATS, INT, REAL, Pointer, inlined, kernel, summing
from .scalars import advance, exp

RUN = 8192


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
        out[row * width + index] = gelu(gate[index]) * up[index]


@kernel(FLOATS, FLOATS, INT)
def relu2(row: int, arguments: Pointer) -> None:
    out, x, width = arguments[0]
    for index in range(row * width, (row + 1) * width):
        out[index] = squared_relu(x[index])


@kernel(FLOATS, FLOATS, INT, INT, INT, INT)
def mul_gates(row: int, arguments: Pointer) -> None:
    x, gates, width, gate_stride, num_gates, is_gelu = arguments[0]
    x = advance(x, row * width)
    gates = advance(gates, row * gate_stride)
    if num_gates < width:
        factor = gelu(gates[0]) if is_gelu else sigmoid(gates[0])
        for index in range(width):
            x[index] *= factor
    elif is_gelu:
        for index in range(width):
            x[index] *= gelu(gates[index])
    else:
        for index in range(width):
            x[index] *= sigmoid(gates[index])


@kernel(FLOATS, FLOATS, INT, INT, REAL, REAL)
def add_and_scale(task: int, arguments: Pointer) -> None:
    """A task for each run of elements, since one row of logits is long."""
    x, addend, has_addend, size, factor, cap = arguments[0]
    x = advance(x, task * RUN)
    count = min(RUN, size - task * RUN)
    if has_addend:
        for index in range(count):
            x[index] += addend[task * RUN + index]
    for index in range(count):
        x[index] *= np.float32(factor)
    if cap:
        for index in range(count):
            x[index] = np.float32(cap) * _tanh(x[index] / np.float32(cap))


@kernel(FLOATS, FLOATS, INT, INT, REAL)
def sum_squares(row: int, arguments: Pointer) -> None:
    out, x, stride, width, factor = arguments[0]
    out[row] = dot(advance(x, row * stride), advance(x, row * stride), width) * factor


@kernel(FLOATS, FLOATS, FLOATS, INT, INT, INT, REAL)
def norm_by(task: int, arguments: Pointer) -> None:
    """One part of a row, of `width`."""
    x, mean_squares, weight, stride, parts, width, eps = arguments[0]
    row, part = divmod(task, parts)
    x = advance(x, row * stride + part * width)
    weight = advance(weight, part * width)
    scale = np.float32(1 / np.sqrt(mean_squares[task] + eps))
    for index in range(width):
        x[index] *= scale * weight[index]


@inlined
def _tanh(x: np.float32) -> np.float32:
    """Its error is as small beside 1 as float32 allows, though not beside a tiny x."""
    return np.float32(2) * sigmoid(np.float32(2) * x) - np.float32(1)


@inlined
def gelu(x: np.float32) -> np.float32:
    logit = x * (np.float32(GELU_LINEAR) + np.float32(GELU_CUBIC) * x * x)
    return x / (np.float32(1) + exp(-logit))


@inlined
def squared_relu(x: np.float32) -> np.float32:
    return np.float32(0) if x < 0 else x * x


@inlined
def sigmoid(x: np.float32) -> np.float32:
    return np.float32(1) / (np.float32(1) + exp(-x))


@inlined
def silu(x: np.float32) -> np.float32:
    return x / (np.float32(1) + exp(-x))


@inlined
def rms_norm(out: Pointer, x: Pointer, weight: Pointer, width: int, eps: float) -> None:
    scale = np.float32(1 / np.sqrt(dot(x, x, width) / width + eps))
    for index in range(width):
        out[index] = x[index] * scale * weight[index]


@summing
def dot(x: Pointer, y: Pointer, count: int) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += x[index] * y[index]
    return total


@summing
def sum_of(x: Pointer, count: int) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += x[index]
    return total
