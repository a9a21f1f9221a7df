"""What every layer is built from: a checkpoint's weights, and the rank, kernels and precision to load them for."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...kernels.interface import Ops
from ...kernels.quantizing import INT4_GROUP, dequantize
from ...parallel.layout import shard_in_units
from ...parallel.mesh import Mesh
from ..checkpoint.weights import Weights
from ..core.config import Quantization
from ..core.errors import StartupError
from .quantization.base import LinearMethod, QuantConfig, Shard
from .quantization.online import OnlineLinearMethod
from .quantization.unquantized import AsStoredLinearMethod, DequantizingLinearMethod, UnquantizedLinearMethod
from .rotary import RotaryTables


@dataclass(frozen=True)
class Partition:
    """A rank's part of a dimension."""

    size: int  # of the whole
    part: range
    order: Tensor | None = None  # of outputs, as in `Shard`


@dataclass(frozen=True)
class WeightLoader:
    weights: Weights
    ops: Ops
    mesh: Mesh
    dtype: torch.dtype
    max_length: int
    quantization: Quantization = "none"  # what the user asked for, whatever the checkpoint holds
    kv_dtype: torch.dtype | None = None  # the 8-bit type of the KV cache, if it has one
    rotary_tables: RotaryTables = field(default_factory=RotaryTables)

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def reading(self, weights: Weights) -> "WeightLoader":
        """A loader like this one for another checkpoint, such as a drafter's."""
        return replace(self, weights=weights)

    def tp_partition(self, size: int) -> Partition:
        unit = input_multiple(self.weights.quant_config, self.quantization)
        return Partition(size, shard_in_units(size, unit, self.mesh.tp.rank, self.mesh.tp.size))

    def vector(self, name: str, size: int, part: range | None = None) -> Tensor:
        """A norm's weight or a bias, in float32."""
        self.mesh.heartbeat.beat()  # every layer has one, so a long load shows progress
        return self.weights.take(name, (size,), part).to(self.ops.device, torch.float32, copy=True)

    def matrix(self, shard: Shard) -> Tensor:
        """A layer's values in the model's dtype, however they are stored."""
        return dequantize(self._stored_method(shard.name).read(self.weights, shard), self.dtype)

    def method_for(self, *names: str) -> LinearMethod:
        """The method of the layers `names`, which are merged into one."""
        stored = self._stored_method(names[0])
        for name in names[1:]:
            if type(self._stored_method(name)) is not type(stored):
                raise StartupError(f"{name} is quantized unlike {names[0]}, and the two run as one layer")
        return stored if self.quantization == "none" else OnlineLinearMethod(stored, self.quantization)

    def head_method_for(self, name: str) -> LinearMethod:
        """At 4 bits, a head would lose more than any other layer."""
        if self.quantization == "int4":
            return OnlineLinearMethod(self._stored_method(name), "int8")
        return self.method_for(name)

    def embedding_method_for(self, name: str) -> LinearMethod:
        return AsStoredLinearMethod(self._stored_method(name))

    def unquantized_method_for(self, name: str) -> LinearMethod:
        return DequantizingLinearMethod(self._stored_method(name))

    def _stored_method(self, name: str) -> LinearMethod:
        return stored_method(self.weights, name, self.ops, self.dtype)


def input_multiple(quant_config: QuantConfig | None, quantization: Quantization) -> int:
    """Where TP may cut an MLP."""
    if quantization == "int4":
        return INT4_GROUP
    return quant_config.input_multiple if quant_config else 1


def stored_method(weights: Weights, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
    """The method that the checkpoint gives the layer `name`."""
    if weights.quant_config is None:
        return UnquantizedLinearMethod(ops, dtype)
    return weights.quant_config.method_for(name, ops, dtype)
