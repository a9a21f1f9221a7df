"""Puts images into a pass: their states over the placeholders' embeddings, and their positions into the rotations."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import AttentionMetadata
from ..core.scheduler_output import ImageSlice
from .packed_inputs import upload


class ImageInputs:
    """A step that only decodes has none, so a recorded pass takes nothing from here."""

    def __init__(self, image_slices: list[ImageSlice], row_starts: np.ndarray, device: torch.device) -> None:
        self._image_slices = image_slices
        self._starts = row_starts
        self._device = device

    def cover(self, embedded: Tensor) -> Tensor:
        for one in self._image_slices:
            if one.rows:
                states = self._upload(one.states, np.float32).view(len(one.rows), -1)
                embedded[upload(self._starts[one.segment] + one.rows, self._device)] = states.to(embedded.dtype)
        return embedded

    def rotations(
        self, cos_sin: Tensor, axes: Tensor, layout: AttentionMetadata, shifts: Tensor
    ) -> tuple[Tensor, AttentionMetadata]:
        """A table with an entry for each row, and a layout that points there. `axes` has that of each column."""
        positions = (layout.positions + shifts)[:, None].repeat(1, 3)
        for one in self._image_slices:
            if one.positions:
                own = self._upload(one.positions, np.int32).view(-1, 3)
                first = self._starts[one.segment]
                positions[first : first + len(own)] = own
        places = torch.arange(len(positions), dtype=torch.int32, device=self._device)
        return cos_sin.gather(0, positions.index_select(1, axes).long()), replace(layout, positions=places)

    def _upload(self, data: bytes, dtype: type) -> Tensor:
        return upload(np.frombuffer(bytearray(data), dtype), self._device)
