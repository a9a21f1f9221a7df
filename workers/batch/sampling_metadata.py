"""The rows of a batch that need logits: the last known token and the drafts of each request that samples."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from ...kernels.interface import SamplingTable, Trees
from ..core.draft_tree import DraftTree
from ..core.request import Sampling
from ..core.scheduler_output import TokenFilter
from .packed_inputs import upload


@dataclass(frozen=True, slots=True)
class SamplingMetadata:
    rows: Tensor
    req_indices: Tensor
    positions: Tensor  # of the token being sampled
    roots: Tensor  # of each row's tree, counted among the sampled rows
    trees: Trees
    table: SamplingTable
    ancestors: Tensor  # of all the batch's rows
    known_tokens: Tensor  # of every request
    may_have_drafts: bool
    # On the host, by tree. A graph has none of these.
    tree_starts: np.ndarray = field(default_factory=lambda: np.zeros(1, int))
    most_lengths: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # the known tokens, at most
    settings: dict[int, Sampling] = field(default_factory=dict)  # of those that want more than the table holds
    grammars: dict[int, tuple[TokenFilter, DraftTree]] = field(default_factory=dict)

    def select(self, states: Tensor) -> Tensor:
        """Of the states of all the batch's rows."""
        return states if len(states) == len(self.rows) else states.index_select(0, self.rows)

    def of_trees(self, trees: Iterable[int]) -> Tensor:
        """Their rows, counted among the sampled ones."""
        rows = [np.arange(self.tree_starts[tree], self.tree_starts[tree + 1]) for tree in trees]
        return upload(np.concatenate(rows), self.rows.device)
