"""The few highest values of a tile, as a function for kernels to call."""

import triton
import triton.language as tl

_TAKEN = tl.constexpr(-float("inf"))


@triton.jit
def find_best(values: tl.tensor, count: tl.tensor, PLACES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The `count` highest values and their indices, best first. The lower index wins a tie.

    A place past `count`, or past the last value above -inf, holds -inf and an index that means nothing.
    """
    indices = tl.arange(0, values.shape[0])
    places = tl.arange(0, PLACES)
    best_values = tl.full([PLACES], _TAKEN, tl.float32)
    best_indices = tl.zeros([PLACES], tl.int32)
    for place in range(count):
        value, index = tl.max(values, axis=0, return_indices=True, return_indices_tie_break_left=True)
        best_values = tl.where(places == place, value, best_values)
        best_indices = tl.where(places == place, index, best_indices)
        values = tl.where(indices == index, _TAKEN, values)
    return best_values, best_indices
