"""Token recycling: drafts from a table of the target's own latest favourites after each token.

Every scored row teaches the table, rejected drafts included, and reading a level is one gather. So it can fill the
rows that a GPU verifies for nothing.
"""

import torch
from torch import Tensor

from ...kernels.interface import Ops, SamplingTable
from ..batch.request_states import RequestStates
from ..core.draft_tree import MAX_WIDTH
from ..core.scheduler_output import NewRequestData
from ..layers.kv_cache import Pool
from .device_proposer import ProposerFactory, VerifyOutput
from .proposer_spec import ProposerSpec
from .tree.builder import TreeBuilder
from .tree.draft_batch import DraftBatch

_TAUGHT_ROWS = 64  # of a step. A larger one has no rows to spare, and should not pay for a pass over all its logits.
# An entry is one word, so that writes which race cannot give one owner's token to another.
_PROB_BITS = 8
_TOKEN_BITS = 24
_OWNER_BITS = 31
_WHOLE_PROB = (1 << _PROB_BITS) - 1


def recycling_factory(
    ops: Ops, vocab_size: int, max_length: int, block_size: int, max_num_tokens: int
) -> ProposerFactory:
    spec = ProposerSpec(
        max_length=max_length, block_size=block_size, max_num_tokens=max_num_tokens, reads_context=False
    )
    return ProposerFactory(
        "token recycling", spec, lambda req_states, _: RecyclingProposer(ops, vocab_size, req_states)
    )


class RecyclingProposer:
    """Each memory has its rows at an offset of its own, and sees only the entries that it wrote."""

    def __init__(self, ops: Ops, vocab_size: int, req_states: RequestStates) -> None:
        self._ops = ops
        self._size = vocab_size
        self._successors = torch.zeros(self._size + 1, MAX_WIDTH, dtype=torch.int64, device=ops.device)
        self._owners = torch.zeros_like(req_states.lengths, dtype=torch.int64)  # 0 writes to the spare last row
        floats = torch.zeros_like(req_states.sampling.temperature)
        ints = torch.zeros_like(req_states.sampling.top_k)
        self._greedy = SamplingTable(floats, ints, floats + 1, floats, ints.long())
        self.pools: list[Pool] = []

    def add_request(self, new_req: NewRequestData) -> None:
        self._owners[new_req.req_index].fill_(new_req.recycling_key % (1 << _OWNER_BITS))

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        owners = self._owners[batch.req_indices][:, None]
        count = batch.form.choices
        for depth in range(batch.form.depth):
            parents = tree.frontier.tokens if depth else batch.tokens[batch.last_rows][:, None]
            entries = self._successors[:, :count][(parents + owners) % self._size]
            entries = (entries * (entries >> (_TOKEN_BITS + _PROB_BITS) == owners[..., None])).view(-1, count)
            tokens = (entries >> _PROB_BITS) & ((1 << _TOKEN_BITS) - 1)
            tree.add(tokens.int(), (entries & _WHOLE_PROB) / _WHOLE_PROB)
        return []

    def observe(self, verified: VerifyOutput) -> None:
        if verified.sampled is None or verified.logits is None:
            return
        logits, req_indices, parents = (
            tensor[:_TAUGHT_ROWS]
            for tensor in (verified.logits, verified.sampled.req_indices, verified.sampled.trees.tokens)
        )
        tokens, probs = self._ops.top_drafts(logits, self._greedy, req_indices, req_indices, None, MAX_WIDTH)
        owners = self._owners[req_indices]
        entries = (owners[:, None] << _TOKEN_BITS | tokens) << _PROB_BITS | (probs * _WHOLE_PROB).ceil().long()
        self._successors[torch.where(owners > 0, (parents + owners) % self._size, self._size)] = entries
