"""Gives a linear layer slots for adapters. Their updates join its output, so its quant method plays no part."""

from collections.abc import Mapping
from itertools import accumulate

import torch

from ...kernels.interface import LOW_RANK_MULTIPLE, LoRAStack
from ..checkpoint.peft_format import LoRAWeights
from ..layers.linear import Linear


class LoRALinear:
    def __init__(self, base: Linear, num_slots: int, max_rank: int, dtype: torch.dtype, device: torch.device) -> None:
        self._shards = base.shards
        self._bounds = [0, *accumulate(shard.num_outputs for shard in base.shards)]
        num_parts = len(base.shards)
        num_inputs = len(base.shards[0].columns)
        padded_rank = max_rank + -max_rank % LOW_RANK_MULTIPLE
        self._stack = base.lora = LoRAStack(
            down=torch.zeros(num_slots, num_parts, padded_rank, num_inputs, dtype=dtype, device=device),
            up=torch.zeros(num_slots, padded_rank, self._bounds[-1], dtype=dtype, device=device),
            ranks=torch.zeros(num_slots, num_parts, dtype=torch.int32, device=device),
            scales=torch.zeros(num_slots, num_parts, dtype=torch.float32, device=device),
            bounds=torch.tensor(self._bounds, dtype=torch.int32, device=device),
        )

    def fill_slot(self, slot: int, adapter: Mapping[str, LoRAWeights]) -> None:
        """In place, so recorded graphs see it. With split inputs, the ranks' updates add up as their products do."""
        stack = self._stack
        for tensor in (stack.down, stack.up, stack.ranks):
            tensor[slot].zero_()
        for part, shard in enumerate(self._shards):
            if shard.name not in adapter:
                continue
            down, up, scale = adapter[shard.name]
            rank = len(down)
            outputs = slice(self._bounds[part], self._bounds[part + 1])
            stack.down[slot, part, :rank] = down[:, shard.columns.start : shard.columns.stop]
            stack.up[slot, :rank, outputs] = shard.in_order(up[shard.rows.start : shard.rows.stop]).T
            stack.ranks[slot, part] = rank
            stack.scales[slot, part] = scale
