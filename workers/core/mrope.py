"""Rotary positions on three axes. An image takes up only as many as its longer side, so all that follows is shifted."""

from collections.abc import Sequence

import numpy as np

from .request import Image


def final_shift(images: Sequence[Image]) -> int:
    """From a token's index to its position, after the last of these."""
    return sum(max(image.grid) - len(image.places) for image in images if image.grid)


def grid_positions(images: Sequence[Image], start: int, end: int) -> np.ndarray:
    """int32 [tokens, 3] of time, row and column: from `start`, up to `end` or to where `final_shift` holds."""
    end = min(end, max([image.places[-1] + 1 for image in images if image.grid], default=0))
    indices = np.arange(start, end, dtype=np.int32)
    positions = indices.repeat(3).reshape(-1, 3)
    for at, image in enumerate(images):
        if image.grid:
            offsets = indices - image.places[0]
            inside = (offsets >= 0) & (offsets < len(image.places))
            corner = image.places[0] + final_shift(images[:at])
            positions[inside] = corner + np.stack([0 * offsets, *np.divmod(offsets, image.grid[1])], 1)[inside]
            positions[offsets >= len(image.places)] += final_shift([image])
    return positions
