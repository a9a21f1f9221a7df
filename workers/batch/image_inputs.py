"""Puts images into a pass: their states, how far their rows see, and their positions in the rotations."""

import numpy as np
import torch
from torch import Tensor

from ...parallel.group import Group
from ..core.scheduler_output import ImageSlice
from ..layers.forward_batch import ImageStates
from .packed_inputs import upload


class ImageInputs:
    """A step that only decodes has none, so a recorded pass takes nothing from here."""

    def __init__(self, image_slices: list[ImageSlice], row_starts: np.ndarray, device: torch.device, tp: Group) -> None:
        self._tp = tp
        self._image_slices = image_slices
        self._starts = row_starts
        self._device = device

    def states_like(self, embedded: Tensor) -> ImageStates | None:
        slices = [image_slice for image_slice in self._image_slices if image_slice.rows]
        if not slices:
            return None
        rows = upload(np.concatenate([self._starts[one.segment] + one.rows for one in slices]), self._device)
        if self._tp.rank:
            states = embedded.new_empty(len(rows), slices[0].width)
        else:
            states = torch.cat([part.flatten(1) for one in slices for part in one.states]).to(embedded.dtype)
        return ImageStates(rows, self._tp.broadcast(states).view(len(rows), -1, embedded.shape[1]))

    def last_keys(self, positions: Tensor) -> Tensor | None:
        """As in `AttentionMetadata`, for the layers in which an image looks ahead."""
        spans = [self._starts[one.segment] + span for one in self._image_slices for span in one.whole_images]
        if not spans:
            return None
        last_keys = positions.clone()
        for first, end in spans:
            last_keys[first:end] = positions[end - 1]
        return last_keys

    def rope_shifts(self, indices: Tensor, shifts: Tensor) -> Tensor:
        """[rows, 3]: from each row's index to its position on each axis. `shifts` are right for rows of text."""
        shifts = shifts[:, None].repeat(1, 3)
        for image_slice in self._image_slices:
            if image_slice.positions:
                positions = upload(np.frombuffer(bytearray(image_slice.positions), np.int32), self._device).view(-1, 3)
                first = self._starts[image_slice.segment]
                rows = slice(first, first + len(positions))
                shifts[rows] = positions - indices[rows, None]
        return shifts
