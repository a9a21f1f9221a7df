"""The device's tables, in which a sequence keeps one row, its seat, while it runs.

The device has the tokens and the lengths before the host does. That lets the host plan a step while the last one runs.
"""

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import SamplingTable
from ..core.draft_tree import MAX_NODES
from ..core.request import Sampling
from ..core.scheduler_output import Admission, StepPlan
from .packed_inputs import upload


class Seats:
    """Padding goes to the `scratch` seat. It always has length 0, and all its blocks are one that no sequence has."""

    def __init__(self, device: torch.device, count: int, max_length: int, block_size: int, scratch_block: int) -> None:
        self.device, self.scratch, self.max_length, self.block_size = device, count, max_length, block_size
        blocks = (max_length + MAX_NODES) // block_size + 1  # side branches take slots past the last position

        def column(dtype: torch.dtype, *width: int) -> Tensor:
            return torch.zeros(count + 1, *width, dtype=dtype, device=device)

        self.tokens, self.blocks = column(torch.int32, blocks * block_size), column(torch.int32, blocks)
        self.lengths = column(torch.int32)  # how many of the tokens have KV
        self.sampling = SamplingTable(*map(column, (torch.float32, torch.int32, *[torch.float32] * 2, torch.int64)))
        self.adapters, self.rope_shifts = column(torch.int32) - 1, column(torch.int32)
        self.adapted: set[int] = set()  # the seats that have an adapter
        self.blocks[self.scratch] = scratch_block
        self.settings: dict[int, Sampling] = {}  # of the seats that want more than that table holds

    @property
    def bytes_per_seat(self) -> int:
        return self.tokens[0].nbytes + self.blocks[0].nbytes

    def update(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._admit(admission)
        if plan.new_blocks:
            seats, places, blocks = upload(np.array(plan.new_blocks, np.int32), self.device).unbind(1)
            self.blocks[seats, places] = blocks

    def slots(self, seats: Tensor, indices: Tensor) -> Tensor:
        return self.blocks[seats, indices // self.block_size] * self.block_size + indices % self.block_size

    def _admit(self, admission: Admission) -> None:
        seat, sampling, table = admission.seat, admission.sampling, self.sampling
        for column, values in ((self.tokens, admission.tokens), (self.blocks, admission.blocks)):
            column[seat, : len(values)] = upload(np.array(values, np.int32), self.device)
        self.lengths[seat].fill_(admission.computed)
        table.temperature[seat].fill_(sampling.temperature)
        table.top_k[seat].fill_(sampling.top_k)
        table.top_p[seat].fill_(sampling.top_p)
        table.min_p[seat].fill_(sampling.min_p)
        table.noise_keys[seat].fill_(sampling.noise_key)
        self.adapters[seat].fill_(admission.adapter.slot if admission.adapter else -1)
        (self.adapted.add if admission.adapter else self.adapted.discard)(seat)
        self.rope_shifts[seat].fill_(admission.rope_shift)
        self.settings.pop(seat, None)
        if sampling.logprobs is not None or sampling.candidates or sampling.penalties:
            self.settings[seat] = sampling
