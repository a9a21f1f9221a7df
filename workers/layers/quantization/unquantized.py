"""Weights that are kept in the model's dtype."""

from ....kernels.interface import Weight
from ....kernels.quantizing import dequantize
from ...checkpoint.weights import Weights
from .base import LinearMethod, Shard


class UnquantizedLinearMethod(LinearMethod):
    def read(self, weights: Weights, shard: Shard) -> Weight:
        return shard.take(weights, "weight")


class AsStoredLinearMethod(LinearMethod):
    """For a layer that gains no speed from quantization. It stays packed only if the checkpoint has it so."""

    def __init__(self, stored: LinearMethod) -> None:
        super().__init__(stored.ops, stored.dtype)
        self._stored = stored

    def read(self, weights: Weights, shard: Shard) -> Weight:
        return self._stored.read(weights, shard)


class DequantizingLinearMethod(AsStoredLinearMethod):
    """For a layer that must not be quantized, however it is stored."""

    def convert(self, weight: Weight) -> Weight:
        return dequantize(weight, self.dtype)
