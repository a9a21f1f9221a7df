"""Weights that are kept in the model's dtype."""

from ....kernels.interface import Weight
from ...checkpoint.weights import Weights
from .base import LinearMethod, Shard


class UnquantizedLinearMethod(LinearMethod):
    def read(self, weights: Weights, shard: Shard) -> Weight:
        return weights.take(f"{shard.name}.weight", shard.shape, shard.part, shard.dim)


class DequantizingLinearMethod(LinearMethod):
    """For a layer that must not be quantized, however it is stored."""

    def __init__(self, stored: LinearMethod) -> None:
        super().__init__(stored.ops, stored.dtype)
        self._stored = stored

    def read(self, weights: Weights, shard: Shard) -> Weight:
        return self._stored.read(weights, shard)
