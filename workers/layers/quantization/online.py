"""Rounds weights to int4, int8 or FP8 as they load, which the setting `quantization` asks for."""

from ....kernels.interface import Weight
from ....kernels.quantizing import EIGHT_BIT_TYPES, quantize, quantize_int4
from ...checkpoint.weights import Weights
from ...core.config import Quantization
from .base import LinearMethod, Shard, fits_fp8_kernels, is_int8_by_row


class OnlineLinearMethod(LinearMethod):
    """8 bits have a scale for each row. It reads through the checkpoint's method, so any format can be rounded."""

    def __init__(self, stored: LinearMethod, quantization: Quantization) -> None:
        super().__init__(stored.ops, stored.dtype)
        self._stored = stored
        self._quantization = quantization

    def read(self, weights: Weights, shard: Shard) -> Weight:
        return self._stored.read(weights, shard)

    def convert(self, weight: Weight) -> Weight:
        if self._quantization == "int4":
            return quantize_int4(weight, self.dtype, self.ops.device)
        if self._quantization == "fp8" and fits_fp8_kernels(weight):
            return weight
        if self._quantization == "int8" and is_int8_by_row(weight):
            return weight
        return quantize(weight, EIGHT_BIT_TYPES[self._quantization], self.dtype, device=self.ops.device)
