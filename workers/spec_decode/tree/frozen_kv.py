"""The passes of a drafter that reads the target's KV and has none of its own, so it never has to catch up."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ....kernels.interface import AttentionMetadata, Ops
from ...batch.hidden_states import HiddenStateTap
from ...batch.request_states import RequestStates
from ...core.scheduler_output import NewRequestData
from ...layers.forward_batch import ForwardBatch
from ...layers.kv_cache import ModelCache, Pool
from ..assistant import Assistant, AssistantModel
from ..device_proposer import ProposerFactory, VerifyOutput
from ..proposer_spec import ProposerSpec
from .autoregressive import OWN_NOISE
from .builder import TreeBuilder
from .draft_batch import DraftBatch


def assistant_factory(
    assistant: Assistant, ops: Ops, block_size: int, max_num_tokens: int, keep_logits: bool
) -> ProposerFactory:
    spec = ProposerSpec(
        max_length=assistant.max_length, block_size=block_size, max_num_tokens=max_num_tokens, reads_context=False
    )
    create = partial(FrozenKVProposer, assistant.model, ops, keep_logits)
    return ProposerFactory(assistant.name, spec, create, HiddenStateTap(assistant.model.state_size))


class FrozenKVProposer:
    def __init__(
        self, model: AssistantModel, ops: Ops, keep_logits: bool, req_states: RequestStates, target_cache: ModelCache
    ) -> None:
        self._model = model
        self._ops = ops
        self._keep_logits = keep_logits
        self._req_states = req_states
        self._cache = target_cache
        # For each request, the target's state that its newest token came from.
        self._states = torch.zeros(len(req_states.lengths), model.state_size, device=ops.device)
        self.pools: list[Pool] = []

    def add_request(self, new_req: NewRequestData) -> None:
        self._states[new_req.req_index].zero_()

    def propose(self, batch: DraftBatch, tree: TreeBuilder) -> list[Tensor]:
        if not batch.form.depth:
            return []
        first = batch.first_level()
        tokens = batch.tokens[batch.last_rows]
        states = self._states[batch.req_indices]
        at_roots, at_levels = (self._batch_of(batch, first.positions, width) for width in (1, batch.form.width))
        kept = []
        for depth, level in enumerate([first, *batch.deeper_levels()]):
            if depth:
                tokens = tree.frontier.tokens.flatten()
                states = states[tree.frontier.sources.flatten().long()]
            logits, states = self._model.forward(tokens, states, at_levels if depth else at_roots)
            positions = level.positions + OWN_NOISE if self._keep_logits else level.positions
            table = self._req_states.sampling
            tree.add(*self._ops.top_drafts(logits, table, level.req_indices, positions, None, batch.form.choices))
            kept += [logits] if self._keep_logits else []
        return kept

    def observe(self, verified: VerifyOutput) -> None:
        sampled = verified.sampled
        if sampled is None or verified.hidden_states is None or verified.accepted_rows is None:
            return
        req_indices = sampled.req_indices.long()
        accepted = verified.accepted_rows.long()
        last = accepted.new_zeros(len(self._states)).scatter_reduce(0, req_indices, accepted, "amax")
        self._states[req_indices] = verified.hidden_states[sampled.rows[last[req_indices]]].float()

    def _batch_of(self, batch: DraftBatch, lengths: Tensor, width: int) -> ForwardBatch:
        """`width` rows for each tree. All stand at its newest token, and see the tokens before it."""
        newest = (lengths - 1).clamp(min=1)
        positions = newest[:, None].expand(-1, width).contiguous().flatten()
        layout = AttentionMetadata(
            positions=positions,
            slots=torch.zeros_like(positions),
            ancestors=torch.zeros_like(positions, dtype=torch.int64),
            row_starts=torch.arange(0, len(positions) + 1, width, dtype=torch.int32, device=positions.device),
            kv_starts=newest - width,
            tree_starts=newest,
            req_indices=batch.req_indices,
            block_tables=self._req_states.blocks,
            max_segment_rows=width,
            max_kv_length=batch.shape.context,
            last_keys=positions - 1,
        )
        window_blocks = self._req_states.window_blocks
        window_layout = None if window_blocks is None else replace(layout, block_tables=window_blocks)
        return ForwardBatch(layout, self._cache, len(positions), window_layout=window_layout)
