"""Finding the few high values among many. A span's maximum vectorises, and spares most spans a closer look."""

import numpy as np

from .compiling import Pointer, called
from .scalars import advance, largest

_SPAN = 128


@called
def find_best(best: Pointer, count: int, values: Pointer, size: int) -> int:
    """Write the indices of up to `count` >= 1 highest values above -inf, best first, and return their number.

    The lower index wins a tie.
    """
    found = 0
    bar = np.float32(-np.inf)
    for first in range(0, size, _SPAN):
        end = min(size, first + _SPAN)
        if largest(advance(values, first), end - first) <= bar:
            continue
        for index in range(first, end):
            if values[index] > bar:
                found = min(found + 1, count)
                place = found - 1
                while place and values[best[place - 1]] < values[index]:
                    best[place] = best[place - 1]
                    place -= 1
                best[place] = index
                if found == count:
                    bar = values[best[count - 1]]
    return found


@called
def find_from(found: Pointer, bound: np.float32, values: Pointer, size: int) -> int:
    """Write the indices of the values from `bound` up, in order, and return their number. There is room for all."""
    length = 0
    for first in range(0, size, _SPAN):
        end = min(size, first + _SPAN)
        if largest(advance(values, first), end - first) >= bound:
            for index in range(first, end):
                found[length] = index
                length += values[index] >= bound
    return length
