"""The tables of rotary position embeddings on the device."""

from dataclasses import replace

import torch
from torch import Tensor

from ...kernels.interface import AttentionMetadata
from ..checkpoint.rope import Rope


class RotaryTables:
    """Layers that rotate alike share a table, in the model and in its drafter."""

    def __init__(self) -> None:
        self._tables: dict[tuple[Rope, int], Tensor] = {}
        self._growths: dict[tuple[float, int, int], Tensor] = {}

    def cos_sin(self, rope: Rope, max_length: int, device: torch.device) -> Tensor:
        key = (rope, max_length)
        if key not in self._tables:
            self._tables[key] = torch.from_numpy(rope.table(max_length)).to(device)
        return self._tables[key]

    def growth(self, rate: float, period: int, max_length: int, device: torch.device) -> Tensor:
        """[positions, 1]: 1 + rate * ln(1 + position // period)."""
        key = (rate, period, max_length)
        if key not in self._growths:
            self._growths[key] = (1 + rate * (torch.arange(max_length) // period).log1p())[:, None].to(device)
        return self._growths[key]


def column_axes(rope: Rope, device: torch.device) -> Tensor | None:
    """If a position is a time, a row and a column: which of them each column of the table follows."""
    return torch.tensor(rope.axes * 2, device=device) if rope.axes else None


def shifted_rotations(
    cos_sin: Tensor, axes: Tensor, layout: AttentionMetadata, shifts: Tensor
) -> tuple[Tensor, AttentionMetadata]:
    """A table with an entry for each row, and a layout that points there. `shifts` has each row's on each axis."""
    positions = (layout.positions[:, None] + shifts).clamp_(0, len(cos_sin) - 1)  # those of padding may be anything
    places = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
    return cos_sin.gather(0, positions.index_select(1, axes).long()), replace(layout, positions=places)
