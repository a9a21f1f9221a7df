"""The device's tables, in which a sequence keeps one row, its `req_index`, while it runs.

The device has the tokens and the lengths before the host does. That lets the host plan a step while the last one runs.
"""

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import SamplingTable, SequenceTables
from ...kernels.sequences import slots_of
from ...kernels.states import NO_SLOT, StateTables
from ..core.draft_tree import MAX_NODES
from ..core.request import Sampling
from ..core.scheduler_output import NewRequestData, SchedulerOutput
from .packed_inputs import upload


class RequestStates:
    """Padding goes to the `scratch` row. It always has length 0, and all its blocks are one that no sequence has."""

    def __init__(
        self,
        device: torch.device,
        count: int,
        max_length: int,
        block_size: int,
        scratch_block: int,
        window_scratch_block: int | None = None,
        has_states: bool = False,
    ) -> None:
        self.device = device
        self.scratch = count
        self.max_length = max_length
        self.block_size = block_size
        blocks = (max_length + MAX_NODES) // block_size + 1  # side branches take slots past the last position

        def column(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.zeros(count + 1, *width, dtype=dtype, device=device)

        self.tokens = column(torch.int32, blocks * block_size)
        self.blocks = column(torch.int32, blocks)
        self.lengths = column(torch.int32)  # how many of the tokens have KV
        self.tables = SequenceTables(self.tokens, self.blocks, self.lengths, block_size)
        self.sampling = SamplingTable(*map(column, (torch.float32, torch.int32, *[torch.float32] * 2, torch.int64)))
        self.adapters = column(torch.int32) - 1
        self.rope_shifts = column(torch.int32)
        self.adapted: set[int] = set()  # the rows that have an adapter
        self._need_hidden_states = {self.scratch: False}
        self.blocks[self.scratch] = scratch_block
        self.window_blocks: Tensor | None = None  # of the sliding-window layers, if they have a pool of their own
        if window_scratch_block is not None:
            self.window_blocks = column(torch.int32, blocks)
            self.window_blocks[self.scratch] = window_scratch_block
        self.state_tables: StateTables | None = None  # of recurrent layers
        if has_states:
            checkpoints = column(torch.int32, blocks).fill_(NO_SLOT)
            self.state_tables = StateTables(column(torch.int32).fill_(NO_SLOT), checkpoints, block_size)
        self.settings: dict[int, Sampling] = {}  # of the rows that want more than that table holds

    @property
    def bytes_per_request(self) -> int:
        return self.tokens[0].nbytes + self.blocks[0].nbytes

    def any_need_hidden_states(self, scheduled: SchedulerOutput) -> bool:
        """Of a step that has not come to `update` yet."""
        needs = self._need_hidden_states
        if scheduled.new_reqs:
            needs = needs | {new_req.req_index: new_req.need_hidden_states for new_req in scheduled.new_reqs}
        return any(needs[request.req_index] for request in scheduled.scheduled_reqs)

    def update(self, scheduled: SchedulerOutput) -> None:
        for new_req in scheduled.new_reqs:
            self._admit(new_req)
        if scheduled.new_blocks:
            self._write_blocks(self.blocks, scheduled.new_blocks)
        if self.window_blocks is not None and scheduled.new_window_blocks:
            self._write_blocks(self.window_blocks, scheduled.new_window_blocks)
        if self.state_tables and scheduled.new_checkpoints:
            self._write_blocks(self.state_tables.checkpoints, scheduled.new_checkpoints)

    def slots(self, req_indices: Tensor, indices: Tensor, table: Tensor | None = None) -> Tensor:
        """By the main block table, unless another is given."""
        return slots_of(self.blocks if table is None else table, self.block_size, req_indices, indices)

    def _write_blocks(self, table: Tensor, entries: list[tuple[int, int, int]]) -> None:
        req_indices, places, blocks = upload(np.array(entries, np.int32), self.device).unbind(1)
        table[req_indices, places] = blocks

    def _admit(self, new_req: NewRequestData) -> None:
        req_index = new_req.req_index
        sampling = new_req.sampling
        table = self.sampling
        for column, values in ((self.tokens, new_req.tokens), (self.blocks, new_req.blocks)):
            column[req_index, : len(values)] = upload(np.array(values, np.int32), self.device)
        self.lengths[req_index].fill_(new_req.num_computed_tokens)
        table.temperature[req_index].fill_(sampling.temperature)
        table.top_k[req_index].fill_(sampling.top_k)
        table.top_p[req_index].fill_(sampling.top_p)
        table.min_p[req_index].fill_(sampling.min_p)
        table.noise_keys[req_index].fill_(sampling.noise_key)
        self.adapters[req_index].fill_(new_req.adapter.slot if new_req.adapter else -1)
        (self.adapted.add if new_req.adapter else self.adapted.discard)(req_index)
        self.rope_shifts[req_index].fill_(new_req.rope_shift)
        if self.state_tables:
            self.state_tables.slots[req_index].fill_(new_req.state_slot)
            self.state_tables.checkpoints[req_index].fill_(NO_SLOT)
        self._need_hidden_states[req_index] = new_req.need_hidden_states
        self.settings.pop(req_index, None)
        if sampling.logprobs is not None or sampling.candidates or sampling.penalties:
            self.settings[req_index] = sampling
