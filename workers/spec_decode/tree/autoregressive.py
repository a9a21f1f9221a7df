"""A model drafter's passes.

The drafter's KV lives in a second pool under the target's block ids. For a head, so do the target's hidden states.
So both follow their blocks through prefix hits and preemption, and a drafter that has rested can always catch up.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ....kernels.interface import AttentionMetadata, Frontier, Ops
from ...batch.request_states import RequestStates
from ...core.scheduler_output import NewRequestData
from ...layers.decoder_layer import ForwardBatch
from ...layers.kv_cache import Pool
from ..drafter import Drafter
from .builder import TreeBuilder, VerifyOutput
from .draft_batch import DraftBatch, idle_rows

_OWN_NOISE = 1 << 30  # added to a position, it gives noise that the target never uses


class AutoregressiveProposer:
    def __init__(self, drafter: Drafter, ops: Ops, req_states: RequestStates, blocks: int, keep_logits: bool) -> None:
        self._drafter = drafter
        self._ops = ops
        self._table = req_states.sampling
        self._keep_logits = keep_logits
        self._idle = idle_rows(req_states)
        features = drafter.tap
        self._cache = drafter.allocate_cache(blocks, req_states.block_size)
        # What each module reads for known tokens: the target's states, or those of the module before it.
        size = (len(drafter.modules), blocks * req_states.block_size, features.width) if features else (0, 0, 0)
        self._states = torch.empty(size, dtype=self._cache.dtype, device=ops.device)
        self.pools = list(self._cache.pools)
        if features:
            self.pools.append(Pool(self._states.view(len(drafter.modules), blocks, 1, -1)))

    def admit(self, new_req: NewRequestData) -> None:
        """All that it keeps goes with the blocks."""

    def draft(self, rows: DraftBatch, builder: TreeBuilder) -> list[Tensor]:
        drafter = self._drafter
        group_rows = rows.shape.group_rows
        first = rows.first_level()
        kept = []
        states = self._catch_up(rows, first.layout, 0, group_rows[0])
        for depth, level in enumerate([first, *rows.deeper_levels()] if rows.form.depth else []):
            if depth:
                layout = replace(level.layout, ancestors=builder.frontier.ancestors.flatten())
                states = self._read_level(depth, builder.frontier, states, layout, group_rows[depth])
            module = self._modules_at(depth).start
            logits = drafter.modules[module].logits(states[module])
            positions = level.positions + _OWN_NOISE if self._keep_logits else level.positions
            count = rows.form.choices
            builder.add(
                *self._ops.top_drafts(logits, self._table, level.req_indices, positions, drafter.token_ids, count)
            )
            kept += [logits] if self._keep_logits else []
        for depth in range(max(1, rows.form.depth), len(group_rows)):  # other DP ranks need this one's experts
            self._catch_up(self._idle, self._idle.first_level().layout, depth, group_rows[depth])
        return kept

    def observe(self, scored: VerifyOutput) -> None:
        """The target's states go where its KV went, accepted nodes included."""
        if scored.features is not None:
            states = scored.features.to(self._states.dtype)
            if scored.rows is not None and scored.taken is not None:
                states[scored.rows.rows] = states[scored.rows.rows[scored.taken]]
            self._states[0].index_copy_(0, scored.slots.long(), states)

    def _catch_up(self, rows: DraftBatch, layout: AttentionMetadata, level: int, group_rows: int) -> dict[int, Tensor]:
        """Runs the modules of a level over known tokens, and returns each one's states at the trees' roots."""
        slots_before = rows.slots_before() if len(self._states) else None
        roots = {}
        for index in self._modules_at(level):
            before = None if slots_before is None else self._states[index][slots_before]
            states = self._forward(index, rows.tokens, before, layout, group_rows)
            if index + 1 < len(self._states):
                self._states[index + 1].index_copy_(0, layout.slots.long(), states.to(self._states.dtype))
            roots[index] = states[rows.last_rows]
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
