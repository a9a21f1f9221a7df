"""The tables of rotary position embeddings on the device."""

import torch
from torch import Tensor

from ..checkpoint.rope import Rope


class RotaryTables:
    """Layers that rotate alike share a table, in the model and in its drafter."""

    def __init__(self) -> None:
        self._tables: dict[tuple[Rope, int], Tensor] = {}

    def cos_sin(self, rope: Rope, max_length: int, device: torch.device) -> Tensor:
        key = (rope, max_length)
        if key not in self._tables:
            self._tables[key] = torch.from_numpy(rope.table(max_length)).to(device)
        return self._tables[key]


def column_axes(rope: Rope, device: torch.device) -> Tensor | None:
    """If a position is a time, a row and a column: which of them each column of the table follows."""
    return torch.tensor(rope.axes * 2, device=device) if rope.axes else None
