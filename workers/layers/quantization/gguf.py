"""GGUF, in which each tensor has a type of its own: a float, or one of GGML's kinds of block."""

from typing import Any

import torch
from torch import Tensor

from ....kernels.interface import Ops, Weight
from ....kernels.quantizing import dequantize
from ....kernels.weight_rows import form_of
from ...checkpoint.gguf.weights import GGUFWeights
from ...checkpoint.weights import Weights
from .base import LinearMethod, QuantConfig, Shard


class GGUFConfig(QuantConfig):
    def __init__(self, settings: dict[str, Any]) -> None:
        self.input_multiple = settings["input_multiple"]
        self._float32_modules = frozenset(settings["float32_modules"])

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        if ops.device.type != "cpu":
            return GGUFLinearMethod(ops, dtype)
        # Routers and embeddings are converted by a wrapper, to the dtype of this method.
        return UnroundedGGUFLinearMethod(ops, torch.float32 if name in self._float32_modules else dtype)


class GGUFLinearMethod(LinearMethod):
    def read(self, weights: Weights, shard: Shard) -> Weight:
        assert isinstance(weights, GGUFWeights)
        return weights.take_matrix(f"{shard.name}.weight", shard.shape, shard.rows, shard.columns, self.dtype)


class UnroundedGGUFLinearMethod(GGUFLinearMethod):
    """For a CPU, whose kernels take a matrix of any float type."""

    def convert(self, weight: Weight) -> Weight:
        return weight

    def _stackable(self, inward: list[Weight], down: Weight) -> tuple[Weight, Weight]:
        floats = [part for part in (*inward, down) if isinstance(part, Tensor)]
        if not floats:
            return super()._stackable(inward, down)
        dtype = floats[0].dtype if all(form_of(part) == form_of(down) for part in inward) else torch.float32
        return torch.cat([dequantize(part, dtype) for part in inward]), dequantize(down, dtype)
