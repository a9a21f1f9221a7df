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
        for image_slice in self._image_slices:
            if image_slice.rows:
                states = self._upload(image_slice.states, np.float32).view(len(image_slice.rows), -1)
                embedded[upload(self._starts[image_slice.segment] + image_slice.rows, self._device)] = states.to(
                    embedded.dtype
                )
        return embedded

    def rotations(
        self, cos_sin: Tensor, axes: Tensor, layout: AttentionMetadata, shifts: Tensor
    ) -> tuple[Tensor, AttentionMetadata]:
        """A table with an entry for each row, and a layout that points there. `axes` has that of each column."""
        positions = (layout.positions + shifts)[:, None].repeat(1, 3)
        for image_slice in self._image_slices:
            if image_slice.positions:
                image_positions = self._upload(image_slice.positions, np.int32).view(-1, 3)
                first = self._starts[image_slice.segment]
                positions[first : first + len(image_positions)] = image_positions
        places = torch.arange(len(positions), dtype=torch.int32, device=self._device)
        return cos_sin.gather(0, positions.index_select(1, axes).long()), replace(layout, positions=places)

    def _upload(self, data: bytes, dtype: type) -> Tensor:
        return upload(np.frombuffer(bytearray(data), dtype), self._device)
