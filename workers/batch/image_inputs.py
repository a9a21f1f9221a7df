"""Puts images into a pass: their states over the placeholders' embeddings, and their positions into the rotations."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import RowLayout
from ..core.scheduler_output import Overlay
from .packed_inputs import upload


class Overlays:
    """A step that only decodes has none, so a recorded pass takes nothing from here."""

    def __init__(self, overlays: list[Overlay], row_starts: np.ndarray, device: torch.device) -> None:
        self._overlays, self._starts, self._device = overlays, row_starts, device

    def cover(self, embedded: Tensor) -> Tensor:
        for one in self._overlays:
            if one.rows:
                states = self._upload(one.states, np.float32).view(len(one.rows), -1)
                embedded[upload(self._starts[one.segment] + one.rows, self._device)] = states.to(embedded.dtype)
        return embedded

    def rotations(self, cos_sin: Tensor, axes: Tensor, layout: RowLayout, shifts: Tensor) -> tuple[Tensor, RowLayout]:
        """A table with an entry for each row, and a layout that points there. `axes` has that of each column."""
        positions = (layout.positions + shifts)[:, None].repeat(1, 3)
        for one in self._overlays:
            if one.positions:
                own, first = self._upload(one.positions, np.int32).view(-1, 3), self._starts[one.segment]
                positions[first : first + len(own)] = own
        places = torch.arange(len(positions), dtype=torch.int32, device=self._device)
        return cos_sin.gather(0, positions.index_select(1, axes).long()), replace(layout, positions=places)

    def _upload(self, data: bytes, dtype: type) -> Tensor:
        return upload(np.frombuffer(bytearray(data), dtype), self._device)
