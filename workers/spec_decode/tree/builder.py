"""A step's trees as they grow on the device, and the interface of what feeds them."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from ....kernels.interface import Frontier, Ops
from ...batch.sampling_metadata import SamplingMetadata
from ...core.draft_tree import MAX_NODES
from ...core.scheduler_output import NewRequestData
from ...layers.kv_cache import Pool
from .draft_batch import DraftBatch


class TreeBuilder:
    def __init__(self, ops: Ops, rows: DraftBatch) -> None:
        self._ops = ops
        self._rows = rows
        self._column = rows.form.host_drafts
        zeros = torch.zeros(rows.form.trees, 1, dtype=torch.int32, device=ops.device)
        self.frontier = Frontier(zeros - 1, zeros, zeros, zeros.long())
        self._level = 0
        self._record: list[Tensor] = []

    def add(self, tokens: Tensor, probs: Tensor) -> None:
        """The children of the frontier's nodes, as `top_drafts` gives them."""
        rows = self._rows
        level = self._level
        width = self._rows.form.width
        self._record += [self.frontier.columns.flatten(), tokens.flatten(), probs.view(torch.int32)[:, 0]]
        self.frontier = self._ops.grow_trees(
            rows.candidates, self.frontier, tokens, probs, rows.trust[level], self._column, level * width, width
        )
        self._column = self._column + tokens.numel() // rows.form.trees
        self._level = level + 1

    def finish(self) -> tuple[Tensor, Tensor]:
        """The result of `fill_trees` with room for the largest trees, and the record that a `TreeReport` reads."""
        rows = self._rows
        nodes = self._ops.fill_trees(rows.candidates, rows.counts, rows.starts, rows.form.trees * MAX_NODES)
        return nodes, torch.cat(self._record)


@dataclass(frozen=True, slots=True)
class VerifyOutput:
    """What the target's pass found."""

    slots: Tensor  # of every row, padding included
    features: Tensor | None  # likewise
    rows: SamplingMetadata | None = None
    logits: Tensor | None = None
    taken: Tensor | None = None  # for each sampled row: the one whose KV has moved to its slot, or else its root


class DeviceProposer(Protocol):
    """Drafts that are made on the device."""

    pools: list[Pool]  # what it keeps with the KV pool's blocks

    def admit(self, new_req: NewRequestData) -> None: ...

    def draft(self, rows: DraftBatch, builder: TreeBuilder) -> list[Tensor]:
        """Add a level for each of the trees' depth. Returns each level's logits if they are to be kept.

        It is captured, so it neither reads from the device nor takes anything but `rows.shape` from the host.
        """

    def observe(self, scored: VerifyOutput) -> None: ...
