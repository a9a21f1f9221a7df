"""The target's hidden states, kept under its block ids.

So they follow their blocks through prefix hits, preemption and hand-offs, and a drafter that has rested can catch up.
"""

import torch
from torch import Tensor

from ...layers.kv_cache import ModelCache, Pool
from ..device_proposer import VerifyOutput


class HiddenStatePool:
    def __init__(
        self, planes: int, width: int, cache: ModelCache, block_size: int, device: torch.device, has_axes: bool = False
    ) -> None:
        """The first plane is the target's. If positions have axes, it keeps `VerifyOutput.rope_shifts` too."""
        num_slots = cache.num_blocks * block_size
        self.states = torch.empty(planes, num_slots, width, dtype=cache.dtype, device=device)
        self.pools = [Pool(self.states.view(planes, cache.num_blocks, 1, -1))]
        self.rope_shifts: Tensor | None = None
        if has_axes:
            self.rope_shifts = torch.zeros(num_slots, 3, dtype=torch.int32, device=device)
            self.pools.append(Pool(self.rope_shifts.view(1, cache.num_blocks, 1, -1)))

    def observe(self, verified: VerifyOutput) -> None:
        """The states go where the target's KV went, accepted nodes included."""
        if verified.hidden_states is None:
            return
        slots = verified.slots.long()
        states = verified.hidden_states.to(self.states.dtype)
        sampled = verified.sampled
        if sampled is not None and verified.accepted_rows is not None and sampled.may_have_drafts:
            states[sampled.rows] = states[sampled.rows[verified.accepted_rows]]
        self.states[0].index_copy_(0, slots, states)
        if self.rope_shifts is not None and verified.rope_shifts is not None:  # the same for all nodes of a tree
            self.rope_shifts.index_copy_(0, slots, verified.rope_shifts)
