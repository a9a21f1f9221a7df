"""A 4-bit format with a product of its own: two codes to a byte in `qweight`, and a step for each row in `steps`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outrider.workers.core.errors import StartupError
from outrider.workers.layers.quantization.base import LinearMethod, QuantConfig
from outrider.workers.layers.quantization.unquantized import UnquantizedLinearMethod


class NibbleConfig(QuantConfig):
    def __init__(self, settings):
        if settings.get("bits") != 4:
            raise StartupError(f"nibble weights have 4 bits, not {settings.get('bits')}")
        self._ignored = tuple(settings.get("ignore", ()))

    def method_for(self, name, ops, dtype):
        if name.endswith(self._ignored):
            return UnquantizedLinearMethod(ops, dtype)
        return NibbleLinearMethod(ops, dtype)


class NibbleMatrix(NamedTuple):
    codes: Tensor  # [outputs, inputs / 2] uint8, with the even input in the low half
    steps: Tensor  # [outputs, 1]

    def unpack(self):
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        return (codes.float() - 8) * self.steps


class NibbleLinearMethod(LinearMethod):
    """Dense layers and the head stay packed. Experts take the default, and are dequantized as they load."""

    def read(self, weights, shard):
        return self._take(weights, shard).unpack()

    def load(self, weights, shards, padding=0):
        parts = [self._take(weights, shard) for shard in shards]
        codes = torch.cat([part.codes for part in parts])
        steps = torch.cat([part.steps for part in parts])
        padded = (functional.pad(tensor, (0, 0, 0, padding)) for tensor in (codes, steps))
        return NibbleMatrix(*(tensor.to(self.ops.device) for tensor in padded))

    def apply(self, x, matrix, bias):
        weight = matrix.unpack()
        out = torch.stack([(weight * row).sum(-1) for row in x])  # row by row, so that the batch changes no bit
        return out if bias is None else out + bias

    def _take(self, weights, shard):
        num_outputs, num_inputs = shard.shape
        columns = shard.columns
        if columns.start % 2 or columns.stop % 2:
            raise StartupError(f"{shard.name} cannot be split inside a byte")
        codes = weights.take(f"{shard.name}.qweight", (num_outputs, num_inputs // 2), shard.rows, dtypes=(torch.uint8,))
        steps = weights.take(f"{shard.name}.steps", (num_outputs, 1), shard.rows)
        return NibbleMatrix(codes[:, columns.start // 2 : columns.stop // 2], steps)
