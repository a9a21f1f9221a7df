"""Token recycling: drafts from a table of the target's own latest favourites after each token.

Every scored row teaches the table, rejected drafts included, and reading a level is one gather. So it can fill the
rows that a GPU verifies for nothing.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import Ops, SamplingTable
from ..batch.request_states import RequestStates
from ..core.draft_tree import MAX_WIDTH
from ..core.scheduler_output import NewRequestData
from ..layers.kv_cache import Pool
from .tree.builder import TreeBuilder, VerifyOutput
from .tree.draft_batch import DraftBatch

_TAUGHT_ROWS = 64  # of a step. A larger one has no rows to spare, and should not pay for a pass over all its logits.
# An entry is one word, so that writes which race cannot give one owner's token to another.
_PROB_BITS = 8
_TOKEN_BITS = 24
_OWNER_BITS = 31
_WHOLE_PROB = (1 << _PROB_BITS) - 1


@dataclass(frozen=True)
class Recycling:
    vocab_size: int
    max_length: int
    tap = None
    name = "token recycling"


class Recycler:
    """Each memory has its rows at an offset of its own, and sees only the entries that it wrote."""

    def __init__(self, settings: Recycling, ops: Ops, req_states: RequestStates) -> None:
        self._ops = ops
        self._size = settings.vocab_size
        self._successors = torch.zeros(self._size + 1, MAX_WIDTH, dtype=torch.int64, device=ops.device)
        self._owners = torch.zeros_like(req_states.lengths, dtype=torch.int64)  # 0 writes to the spare last row
        floats = torch.zeros_like(req_states.sampling.temperature)
        ints = torch.zeros_like(req_states.sampling.top_k)
        self._greedy = SamplingTable(floats, ints, floats + 1, floats, ints.long())
        self.pools: list[Pool] = []

    def admit(self, new_req: NewRequestData) -> None:
        self._owners[new_req.req_index].fill_(new_req.memory % (1 << _OWNER_BITS))

    def draft(self, rows: DraftBatch, builder: TreeBuilder) -> list[Tensor]:
        owners = self._owners[rows.req_indices][:, None]
        count = rows.form.choices
        for depth in range(rows.form.depth):
            parents = builder.frontier.tokens if depth else rows.tokens[rows.last_rows][:, None]
            entries = self._successors[:, :count][(parents + owners) % self._size]
            entries = (entries * (entries >> (_TOKEN_BITS + _PROB_BITS) == owners[..., None])).view(-1, count)
            tokens = (entries >> _PROB_BITS) & ((1 << _TOKEN_BITS) - 1)
            builder.add(tokens.int(), (entries & _WHOLE_PROB) / _WHOLE_PROB)
        return []

    def observe(self, scored: VerifyOutput) -> None:
        if scored.rows is None or scored.logits is None:
            return
        logits, req_indices, parents = (
            one[:_TAUGHT_ROWS] for one in (scored.logits, scored.rows.req_indices, scored.rows.trees.tokens)
        )
        tokens, probs = self._ops.top_drafts(logits, self._greedy, req_indices, req_indices, None, MAX_WIDTH)
        owners = self._owners[req_indices]
        entries = (owners[:, None] << _TOKEN_BITS | tokens) << _PROB_BITS | (probs * _WHOLE_PROB).ceil().long()
        self._successors[torch.where(owners > 0, (parents + owners) % self._size, self._size)] = entries
