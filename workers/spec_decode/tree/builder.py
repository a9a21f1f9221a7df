"""A step's trees as they grow on the device."""

import torch
from torch import Tensor

from ....kernels.interface import Frontier, Ops
from ...core.draft_tree import MAX_NODES
from .draft_batch import DraftBatch


class TreeBuilder:
    def __init__(self, ops: Ops, batch: DraftBatch) -> None:
        self._ops = ops
        self._batch = batch
        self._column = batch.form.host_drafts
        zeros = torch.zeros(batch.form.trees, 1, dtype=torch.int32, device=ops.device)
        self.frontier = Frontier(zeros - 1, zeros, zeros, zeros.long())
        self._level = 0
        self._record: list[Tensor] = []

    def add(self, tokens: Tensor, probs: Tensor, will_read: bool = True) -> None:
        """The children of the frontier's nodes, as `top_drafts` gives them.

        Unless the drafter `will_read` the next frontier, its `ancestors` mean nothing, and the tree may have any depth.
        """
        batch = self._batch
        level = self._level
        width = self._batch.form.width
        self._record += [self.frontier.columns.flatten(), tokens.flatten(), probs.view(torch.int32)[:, 0]]
        first_node = level * width if will_read else 0
        self.frontier = self._ops.grow_trees(
            batch.candidates, self.frontier, tokens, probs, batch.trust[level], self._column, first_node, width
        )
        self._column = self._column + tokens.numel() // batch.form.trees
        self._level = level + 1

    def finish(self) -> tuple[Tensor, Tensor]:
        """The result of `fill_trees` with room for the largest trees, and the record that a `TreeReport` reads."""
        batch = self._batch
        nodes = self._ops.fill_trees(batch.candidates, batch.counts, batch.starts, batch.form.trees * MAX_NODES)
        return nodes, torch.cat(self._record)
