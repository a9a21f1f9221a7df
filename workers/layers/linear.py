"""One product for the projections that share an input, and what each row's LoRA adapter adds to it."""

from collections.abc import Mapping
from itertools import accumulate

import torch
from torch import Tensor

from ...kernels.interface import LOW_RANK_MULTIPLE, LoRAStack, Matrix, Ops
from ..checkpoint.peft_format import LoRAWeights


class Linear:
    def __init__(self, ops: Ops, matrix: Matrix, bias: Tensor | None, outputs: dict[str, range], inputs: range) -> None:
        """`outputs` has this rank's rows of each named weight, and `inputs` its columns of them all."""
        self._ops = ops
        self._matrix = matrix
        self._bias = bias
        self._outputs = outputs
        self._inputs = inputs
        self._bounds = [0, *accumulate(map(len, outputs.values()))]

    def __call__(self, x: Tensor, adapters: Tensor | None) -> Tensor:
        out = self._ops.linear(x, self._matrix, self._bias)
        if adapters is not None:
            self._ops.add_low_rank(out, x, self._stack, adapters)
        return out

    def make_slots(self, count: int, max_rank: int, dtype: torch.dtype) -> None:
        parts = len(self._outputs)
        width = max_rank + -max_rank % LOW_RANK_MULTIPLE
        device = self._ops.device
        self._stack = LoRAStack(
            down=torch.zeros(count, parts, width, len(self._inputs), dtype=dtype, device=device),
            up=torch.zeros(count, width, self._bounds[-1], dtype=dtype, device=device),
            ranks=torch.zeros(count, parts, dtype=torch.int32, device=device),
            scales=torch.zeros(count, parts, dtype=torch.float32, device=device),
            bounds=torch.tensor(self._bounds, dtype=torch.int32, device=device),
        )

    def fill_slot(self, slot: int, adapter: Mapping[str, LoRAWeights]) -> None:
        """In place, so recorded graphs see it. With split inputs, the ranks' updates add up as their products do."""
        stack = self._stack
        inputs = self._inputs
        for tensor in (stack.down, stack.up, stack.ranks):
            tensor[slot].zero_()
        for part, (name, own) in enumerate(self._outputs.items()):
            if name in adapter:
                down, up, scale = adapter[name]
                stack.down[slot, part, : len(down)] = down[:, inputs.start : inputs.stop]
                stack.up[slot, : len(down), self._bounds[part] : self._bounds[part + 1]] = up[own.start : own.stop].T
                stack.ranks[slot, part] = len(down)
                stack.scales[slot, part] = scale
