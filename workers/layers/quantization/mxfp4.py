"""gpt-oss's own format: its experts in MXFP4, and all else in 16 bits."""

import torch

from ....kernels.interface import Ops, Weight
from ...checkpoint.model_config import HFConfig
from ...checkpoint.weights import Weights
from .base import LinearMethod, QuantConfig, Shard
from .fp4 import MX_GROUP, read_mxfp4


class Mxfp4Config(QuantConfig):
    input_multiple = MX_GROUP

    def __init__(self, settings: HFConfig) -> None:
        """Its list of modules left in 16 bits is not read: each one's tensors say that."""

    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        return Mxfp4LinearMethod(ops, dtype)


class Mxfp4LinearMethod(LinearMethod):
    def read(self, weights: Weights, shard: Shard) -> Weight:
        if f"{shard.name}.weight" in weights:
            return shard.take(weights, "weight")
        return read_mxfp4(weights, shard, "weight_packed", self.dtype)
