"""The passes of a model drafter that takes one for each level.

Its KV lives in a second pool under the target's block ids, or else in the target's own cache.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import Frontier, Ops
from ...batch.request_states import RequestStates
from ...core.scheduler_output import NewRequestData
from ...layers.forward_batch import ForwardBatch
from ...layers.kv_cache import ModelCache
from ...layers.rotary import shifted_rotations
from ..device_proposer import ProposerFactory, VerifyOutput
from ..drafter import Drafter
from ..proposer_spec import ProposerSpec
from .builder import TreeBuilder
from .draft_batch import DraftBatch, Level, idle_rows
from .state_pool import HiddenStatePool

OWN_NOISE = 1 << 30  # added to a position, it gives noise that the target never uses


def autoregressive_factory(
    drafter: Drafter, ops: Ops, block_size: int, max_num_tokens: int, keep_logits: bool
) -> ProposerFactory:
    spec = ProposerSpec(
        max_length=drafter.max_length,
        block_size=block_size,
        max_num_tokens=max_num_tokens,
        num_state_readers=len(drafter.modules) if drafter.tap else 0,
        reads_context=drafter.allocate_cache is not None,
        borrows_slots=drafter.allocate_cache is None,
    )
    create = partial(AutoregressiveProposer, drafter, ops, keep_logits)
    return ProposerFactory(drafter.name, spec, create, drafter.tap, drafter.token_ids)


class AutoregressiveProposer:
    def __init__(
        self, drafter: Drafter, ops: Ops, keep_logits: bool, req_states: RequestStates, target_cache: ModelCache
    ) -> None:
        self._drafter = drafter
        self._ops = ops
        self._req_states = req_states
        self._keep_logits = keep_logits
        self._idle = idle_rows(req_states)
        self._cache = target_cache
        self._window_blocks = req_states.window_blocks
        self.pools = []
        if drafter.allocate_cache:
            self._cache = drafter.allocate_cache(target_cache.num_blocks, req_states.block_size)
            self._window_blocks = None
            self.pools += self._cache.pools
        # What each module reads for known tokens: the target's states, or those of the module before it.
        self._inputs = None
        if drafter.tap:
            sizes = len(drafter.modules), drafter.tap.width, self._cache, req_states.block_size
            self._inputs = HiddenStatePool(*sizes, ops.device, has_axes=drafter.rope_with_axes is not None)
            self.pools += self._inputs.pools

    def add_request(self, new_req: NewRequestData) -> None:
        """All that it keeps goes with the blocks."""

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        drafter = self._drafter
        group_rows = batch.shape.group_rows
        first = batch.first_level()
        kept = []
        states = self._catch_up(batch, first, 0, group_rows[0])
        for depth, level in enumerate([first, *batch.deeper_levels()] if batch.form.depth else []):
            if depth:
                states = self._read_level(depth, tree.frontier, states, level, group_rows[depth])
            module = self._modules_at(depth).start
            logits = drafter.modules[module].logits(states[module])
            positions = level.positions + OWN_NOISE if self._keep_logits else level.positions
            table = self._req_states.sampling
            count = batch.form.choices
            tree.add(*self._ops.top_drafts(logits, table, level.req_indices, positions, drafter.token_ids, count))
            kept += [logits] if self._keep_logits else []
        for depth in range(max(1, batch.form.depth), len(group_rows)):  # other DP ranks need this one's experts
            self._catch_up(self._idle, self._idle.first_level(), depth, group_rows[depth])
        return kept

    def observe(self, verified: VerifyOutput) -> None:
        if self._inputs:
            self._inputs.observe(verified)

    def _catch_up(self, batch: DraftBatch, level: Level, depth: int, group_rows: int) -> dict[int, Tensor]:
        """Runs the modules of a depth over known tokens, and returns each one's states at the trees' roots."""
        if self._inputs is None:
            return {0: self._forward(0, None, self._batch_of(level, batch.tokens, group_rows))[batch.last_rows]}
        inputs = self._inputs.states
        slots_before = batch.slots_before()
        shifts = None if self._inputs.rope_shifts is None else self._inputs.rope_shifts[slots_before]
        forward_batch = self._batch_of(level, batch.tokens, group_rows, shifts)
        roots = {}
        for index in self._modules_at(depth):
            states = self._forward(index, inputs[index][slots_before], forward_batch)
            if index + 1 < len(inputs):
                inputs[index + 1].index_copy_(0, level.layout.slots.long(), states.to(inputs.dtype))
            roots[index] = states[batch.last_rows]
        return roots

    def _read_level(
        self, depth: int, frontier: Frontier, parents: dict[int, Tensor], level: Level, group_rows: int
    ) -> dict[int, Tensor]:
        """Later modules read the level too: they will look back at it from theirs."""
        level = replace(level, layout=replace(level.layout, ancestors=frontier.ancestors.flatten()))
        forward_batch = self._batch_of(level, frontier.tokens.flatten(), group_rows)
        states = {}
        for index in self._modules_at(depth):
            fed_by = index - 1 if depth < len(self._drafter.modules) else index
            before = parents[fed_by][frontier.sources.flatten().long()] if self._inputs else None
            states[index] = self._forward(index, before, forward_batch)
        return states

    def _modules_at(self, depth: int) -> range:
        return range(min(depth, len(self._drafter.modules) - 1), len(self._drafter.modules))

    def _batch_of(self, level: Level, tokens: Tensor, group_rows: int, shifts: Tensor | None = None) -> ForwardBatch:
        """`shifts` are as in `VerifyOutput`, for rows that may lie before the prompt's end."""
        req_states = self._req_states
        layout = level.layout
        window_layout = None
        if self._window_blocks is not None:
            slots = req_states.slots(level.row_req_indices, level.kv_indices, self._window_blocks)
            window_layout = replace(layout, slots=slots, block_tables=self._window_blocks)
        rotations = None
        if self._drafter.rope_with_axes:
            if shifts is None:
                shifts = req_states.rope_shifts[level.row_req_indices, None].expand(-1, 3)
            rotations = shifted_rotations(*self._drafter.rope_with_axes, layout, shifts)
        return ForwardBatch(
            layout, self._cache, group_rows, rotations=rotations, window_layout=window_layout, tokens=tokens
        )

    def _forward(self, index: int, before: Tensor | None, batch: ForwardBatch) -> Tensor:
        layout = batch.layout
        assert batch.tokens is not None and layout.first_keys is not None
        embedded = self._drafter.embedding.embed(batch.tokens)
        if index:  # each module's first state is one position later
            first_keys = torch.minimum(layout.first_keys + index, layout.tree_starts)
            batch = replace(batch, layout=replace(layout, first_keys=first_keys))
        return self._drafter.modules[index].forward(
            embedded, embedded if before is None else before.to(embedded), batch
        )
