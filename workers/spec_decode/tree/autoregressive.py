"""A model drafter's passes.

The drafter's KV lives in a second pool under the target's block ids. For a head, so do the target's hidden states.
So both follow their blocks through prefix hits and preemption, and a drafter that has rested can always catch up.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import AttentionMetadata, Frontier, Ops
from ...batch.request_states import RequestStates
from ...core.scheduler_output import NewRequestData
from ...layers.forward_batch import ForwardBatch
from ...layers.kv_cache import Pool
from ..device_proposer import ProposerFactory, VerifyOutput
from ..drafter import Drafter
from ..proposer_spec import ProposerSpec
from .builder import TreeBuilder
from .draft_batch import DraftBatch, idle_rows

_OWN_NOISE = 1 << 30  # added to a position, it gives noise that the target never uses


def autoregressive_factory(
    drafter: Drafter, ops: Ops, block_size: int, max_num_tokens: int, keep_logits: bool
) -> ProposerFactory:
    spec = ProposerSpec(
        max_length=drafter.max_length,
        block_size=block_size,
        max_num_tokens=max_num_tokens,
        num_state_readers=len(drafter.modules) if drafter.tap else 0,
    )
    create = partial(AutoregressiveProposer, drafter, ops, keep_logits)
    return ProposerFactory(drafter.name, spec, create, drafter.tap, drafter.token_ids)


class AutoregressiveProposer:
    def __init__(self, drafter: Drafter, ops: Ops, keep_logits: bool, req_states: RequestStates, blocks: int) -> None:
        self._drafter = drafter
        self._ops = ops
        self._table = req_states.sampling
        self._keep_logits = keep_logits
        self._idle = idle_rows(req_states)
        tap = drafter.tap
        self._cache = drafter.allocate_cache(blocks, req_states.block_size)
        # What each module reads for known tokens: the target's states, or those of the module before it.
        size = (len(drafter.modules), blocks * req_states.block_size, tap.width) if tap else (0, 0, 0)
        self._states = torch.empty(size, dtype=self._cache.dtype, device=ops.device)
        self.pools = list(self._cache.pools)
        if tap:
            self.pools.append(Pool(self._states.view(len(drafter.modules), blocks, 1, -1)))

    def add_request(self, new_req: NewRequestData) -> None:
        """All that it keeps goes with the blocks."""

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        drafter = self._drafter
        group_rows = batch.shape.group_rows
        first = batch.first_level()
        kept = []
        states = self._catch_up(batch, first.layout, 0, group_rows[0])
        for depth, level in enumerate([first, *batch.deeper_levels()] if batch.form.depth else []):
            if depth:
                layout = replace(level.layout, ancestors=tree.frontier.ancestors.flatten())
                states = self._read_level(depth, tree.frontier, states, layout, group_rows[depth])
            module = self._modules_at(depth).start
            logits = drafter.modules[module].logits(states[module])
            positions = level.positions + _OWN_NOISE if self._keep_logits else level.positions
            count = batch.form.choices
            tree.add(*self._ops.top_drafts(logits, self._table, level.req_indices, positions, drafter.token_ids, count))
            kept += [logits] if self._keep_logits else []
        for depth in range(max(1, batch.form.depth), len(group_rows)):  # other DP ranks need this one's experts
            self._catch_up(self._idle, self._idle.first_level().layout, depth, group_rows[depth])
        return kept

    def observe(self, verified: VerifyOutput) -> None:
        """The target's states go where its KV went, accepted nodes included."""
        if verified.hidden_states is not None:
            states = verified.hidden_states.to(self._states.dtype)
            if verified.sampled is not None and verified.accepted_rows is not None:
                states[verified.sampled.rows] = states[verified.sampled.rows[verified.accepted_rows]]
            self._states[0].index_copy_(0, verified.slots.long(), states)

    def _catch_up(self, batch: DraftBatch, layout: AttentionMetadata, level: int, group_rows: int) -> dict[int, Tensor]:
        """Runs the modules of a level over known tokens, and returns each one's states at the trees' roots."""
        slots_before = batch.slots_before() if len(self._states) else None
        roots = {}
        for index in self._modules_at(level):
            before = None if slots_before is None else self._states[index][slots_before]
            states = self._forward(index, batch.tokens, before, layout, group_rows)
            if index + 1 < len(self._states):
                self._states[index + 1].index_copy_(0, layout.slots.long(), states.to(self._states.dtype))
            roots[index] = states[batch.last_rows]
        return roots

    def _read_level(
        self, level: int, frontier: Frontier, parents: dict[int, Tensor], layout: AttentionMetadata, group_rows: int
    ) -> dict[int, Tensor]:
        """Later modules read the level too: they will look back at it from theirs."""
        sources = frontier.sources.flatten().long()
        states = {}
        for index in self._modules_at(level):
            fed_by = index - 1 if level < len(self._drafter.modules) else index
            before = parents[fed_by][sources] if len(self._states) else None
            states[index] = self._forward(index, frontier.tokens.flatten(), before, layout, group_rows)
        return states

    def _modules_at(self, level: int) -> range:
        return range(min(level, len(self._drafter.modules) - 1), len(self._drafter.modules))

    def _forward(
        self, index: int, tokens: Tensor, before: Tensor | None, layout: AttentionMetadata, group_rows: int
    ) -> Tensor:
        if index and layout.first_keys is not None:  # each module's first state is one position later
            layout = replace(layout, first_keys=torch.minimum(layout.first_keys + index, layout.tree_starts))
        embedded = self._drafter.embedding.embed(tokens)
        inputs = ForwardBatch(layout, self._cache, group_rows)
        return self._drafter.modules[index].forward(
            embedded, embedded if before is None else before.to(embedded), inputs
        )
