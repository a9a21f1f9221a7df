"""LoRA's two small products, a row to a task. An adapter's factors stay in the cache from one row to the next."""

import numpy as np

from .compiling import FLOATS, INT, INTS, STORED, Pointer, inlined, kernel, summing
from .scalars import advance, fma, load

_AT_ONCE = 4  # ranks that share a pass over the row


@kernel(FLOATS, FLOATS, INTS, STORED, STORED, INTS, FLOATS, INTS, INT, INT, INT)
def add_low_rank(row: int, arguments: Pointer) -> None:
    out, x, slots, down, up, ranks, scales, bounds, parts, max_rank, inputs = arguments[0]
    slot = np.int64(slots[row])
    outputs = np.int64(bounds[parts])
    for part in range(parts if slot >= 0 else 0):
        entry = slot * parts + part
        first = bounds[part]
        for rank in range(0, ranks[entry], _AT_ONCE):
            sums = _project(advance(x, row * inputs), advance(down, (entry * max_rank + rank) * inputs), inputs)
            factors = advance(up, (slot * max_rank + rank) * outputs + first)
            _expand(
                advance(out, row * outputs + first), sums, scales[entry], factors, outputs, bounds[part + 1] - first
            )


@summing
def _project(x: Pointer, factors: Pointer, inputs: int) -> tuple[np.float32, ...]:
    a = b = c = d = np.float32(0)
    for index in range(inputs):
        a += x[index] * load(factors, index)
        b += x[index] * load(factors, inputs + index)
        c += x[index] * load(factors, 2 * inputs + index)
        d += x[index] * load(factors, 3 * inputs + index)
    return a, b, c, d


@inlined
def _expand(
    out: Pointer, sums: tuple[np.float32, ...], scale: np.float32, factors: Pointer, stride: int, count: int
) -> None:
    a = sums[0] * scale
    b = sums[1] * scale
    c = sums[2] * scale
    d = sums[3] * scale
    for index in range(count):
        total = fma(b, load(factors, stride + index), fma(a, load(factors, index), out[index]))
        out[index] = fma(d, load(factors, 3 * stride + index), fma(c, load(factors, 2 * stride + index), total))
