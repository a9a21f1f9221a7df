"""Newer checkpoints keep all of a layer's experts in two tensors. This finds each expert's matrices in them."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

from torch import Tensor

from ..core.errors import StartupError

# What follows a stack's name, and what follows that of a matrix stored alone.
_SUFFIXES = {
    "": "weight",
    ".weight": "weight",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}
_STACK = re.compile(rf"(.+\.experts)\.(gate_up|down)_proj({'|'.join(map(re.escape, _SUFFIXES))})")
_DIMENSIONS = {"bias": 2, "weight_packed": 4}  # of a stack, if not 3
_MAX_EXPERTS = 4096


class ExpertView(NamedTuple):
    """One expert's matrix, bias or scales."""

    expert: int
    rows: slice
    shape: tuple[int, ...]
    is_transposed: bool  # in the file

    def read(self, stack: Any) -> Tensor:
        """`stack` is a tensor, or a slice of a safetensors file."""
        whole = stack[self.expert].T if self.is_transposed else stack[self.expert]
        return whole[self.rows].reshape(self.shape)


def is_stack(name: str) -> bool:
    return _STACK.fullmatch(name) is not None


def unstack(
    names: list[str], shape_of: Callable[[str], tuple[int, ...]], alternating: bool
) -> Iterator[tuple[str, str, ExpertView]]:
    """The name that each tensor would have alone, the name of its stack, and where it lies there.

    The gate's rows come before the up projection's, or with `alternating` in turn with them.
    """
    stacks = {
        (match[1], match[2], _SUFFIXES[match[3]]): match.string for match in map(_STACK.fullmatch, names) if match
    }
    shapes = {key: shape_of(name) for key, name in stacks.items()}
    for (experts, kind, suffix), shape in shapes.items():
        name = stacks[experts, kind, suffix]
        if len(shape) != _DIMENSIONS.get(suffix, 3) or shape[0] > _MAX_EXPERTS:
            raise StartupError(f"{name} has the shape {list(shape)}, which is no stack of experts")
        # [2 * inner, hidden] beside [hidden, inner], or both the other way round. No sizes fit both.
        gate_up = shapes.get((experts, "gate_up", "weight"), ())
        down = shapes.get((experts, "down", "weight"), ())
        is_transposed = len(shape) == len(down) == 3 and gate_up[1:] == (down[2], 2 * down[1])
        outputs, *inputs = reversed(shape[1:]) if is_transposed else shape[1:]
        projections = kind.split("_")
        size = outputs // len(projections)
        own_shape = (size, math.prod(inputs)) if inputs else (size,)
        for expert, (place, projection) in product(range(shape[0]), enumerate(projections)):
            rows = slice(place, None, len(projections)) if alternating else slice(place * size, (place + 1) * size)
            yield (
                f"{experts}.{expert}.{projection}_proj.{suffix}",
                name,
                ExpertView(expert, rows, own_shape, is_transposed),
            )
