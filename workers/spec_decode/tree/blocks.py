"""The one pass of a block drafter.

As a head does, it keeps the KV of a token's state one position later. So a block starts just behind the known tokens.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import AttentionMetadata, Ops
from ...batch.request_states import RequestStates
from ...core.scheduler_output import NewRequestData
from ...layers.forward_batch import ForwardBatch
from ...layers.kv_cache import ModelCache
from ..block.config import BlockMask
from ..block.model import BlockDrafter, DFlashModel
from ..block.rescoring import Rescorer, for_each_place
from ..device_proposer import ProposerFactory, VerifyOutput
from ..proposer_spec import ProposerSpec
from .autoregressive import OWN_NOISE
from .builder import TreeBuilder
from .draft_batch import DraftBatch
from .state_pool import HiddenStatePool

_DEEPEST = 15  # more levels of the widest frontier would overflow `Candidates`


def block_factory(
    drafter: BlockDrafter, ops: Ops, block_size: int, max_num_tokens: int, keep_logits: bool
) -> ProposerFactory:
    model = drafter.model
    spec = ProposerSpec(
        max_length=model.max_length,
        block_size=block_size,
        max_num_tokens=max_num_tokens,
        max_depth=min(_DEEPEST, model.config.block_size - model.config.first_draft_row),
        num_state_readers=1,
        block_rows=model.config.block_size,
    )
    return ProposerFactory(
        drafter.name, spec, partial(BlockProposer, model, ops, keep_logits), model.tap, model.token_ids
    )


class BlockProposer:
    def __init__(
        self, model: DFlashModel, ops: Ops, keep_logits: bool, req_states: RequestStates, target_cache: ModelCache
    ) -> None:
        self._model = model
        self._ops = ops
        self._keep_logits = keep_logits
        self._table = req_states.sampling
        self._cache = model.allocate_cache(target_cache.num_blocks, req_states.block_size)
        self._context = HiddenStatePool(1, model.tap.width, self._cache, req_states.block_size, ops.device)
        self.pools = [*self._cache.pools, *self._context.pools]

    def add_request(self, new_req: NewRequestData) -> None:
        """All that it keeps goes with the blocks."""

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        model = self._model
        config = model.config
        trees, depth, *_ = batch.form
        roots = batch.first_level()
        anchors = batch.tokens[batch.last_rows]
        blocks = batch.blocks(config.block_size)
        batches = {mask: self._batch_of(mask, roots.layout, blocks) for mask in dict.fromkeys(config.masks)}
        states = model.forward(anchors, self._context.states[0][batch.slots_before()], batches)
        if not depth:
            return []
        states = states[:, config.first_draft_row :][:, :depth].transpose(0, 1).contiguous()
        logits = model.head.logits(states.flatten(0, 1)).view(depth, trees, -1)
        positions = roots.positions + torch.arange(depth, dtype=torch.int32, device=self._ops.device)[:, None]
        if self._keep_logits:
            positions = positions + OWN_NOISE
        if model.rescorer:
            kept = self._grow_by_parent(model.rescorer, batch, tree, anchors, states, logits, positions)
        else:
            kept = self._grow_by_level(batch, tree, logits, positions)
        return kept if self._keep_logits else []

    def observe(self, verified: VerifyOutput) -> None:
        self._context.observe(verified)

    def _grow_by_level(self, batch: DraftBatch, tree: TreeBuilder, logits: Tensor, positions: Tensor) -> list[Tensor]:
        """The noise does not depend on the path, so all the nodes of a level have the same children."""
        req_indices = batch.req_indices.repeat(len(logits))
        tokens, probs = self._top_drafts(batch, logits.flatten(0, 1), req_indices, positions.flatten())
        for children in zip(tokens.chunk(len(logits)), probs.chunk(len(logits)), strict=True):
            level_tokens, level_probs = (for_each_place(part, tree.frontier.tokens) for part in children)
            tree.add(level_tokens, level_probs, will_read=False)
        return list(logits)

    def _grow_by_parent(
        self,
        rescorer: Rescorer,
        batch: DraftBatch,
        tree: TreeBuilder,
        anchors: Tensor,
        states: Tensor,
        logits: Tensor,
        positions: Tensor,
    ) -> list[Tensor]:
        parents = anchors[:, None]
        memory = None
        kept = []
        for level in range(len(logits)):
            rescored, memory = rescorer.rescore(logits[level], states[level], parents, memory)
            rows = for_each_place(batch.req_indices, parents), for_each_place(positions[level], parents)
            tree.add(*self._top_drafts(batch, rescored, *rows), will_read=False)
            kept += [rescored] if self._keep_logits else []
            parents = tree.frontier.tokens
            if memory is not None:
                memory = memory[tree.frontier.sources.flatten().long()]
        return kept

    def _top_drafts(
        self, batch: DraftBatch, logits: Tensor, req_indices: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        token_ids = self._model.token_ids
        return self._ops.top_drafts(logits, self._table, req_indices, positions, token_ids, batch.form.choices)

    def _batch_of(self, mask: BlockMask, context: AttentionMetadata, blocks: AttentionMetadata) -> ForwardBatch:
        assert blocks.first_keys is not None
        if mask.window:
            blocks = replace(blocks, first_keys=torch.maximum(blocks.first_keys, blocks.kv_starts - mask.window))
        if not mask.is_causal:
            last_keys = for_each_place(blocks.tree_starts - 1, blocks.positions.view(len(blocks.tree_starts), -1))
            blocks = replace(blocks, last_keys=last_keys)
        positions = torch.cat([context.positions, blocks.positions])
        stored = replace(blocks, positions=positions, slots=torch.cat([context.slots, blocks.slots]))
        return ForwardBatch(
            blocks,
            self._cache,
            len(blocks.positions),
            rotations=(self._model.cos_sin, stored),
            num_context_rows=len(context.positions),
        )
