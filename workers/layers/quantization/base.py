"""The two halves of a weight format: a checkpoint's settings, and the method of each linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....kernels.interface import Ops, Quantized, Weight
from ....kernels.quantizing import dequantize
from ...checkpoint.weights import Weights
from ...core.config import Quantization
from ...core.errors import StartupError


@dataclass(frozen=True)
class Shard:
    """A rank's part of a linear layer's weight."""

    name: str  # of the layer, which its tensors' names start with
    shape: tuple[int, int]  # the outputs and inputs of the whole
    part: range | None = None  # None is all of it
    dim: int = 0  # that `part` runs along

    @property
    def rows(self) -> range:
        return self.part if self.part is not None and self.dim == 0 else range(self.shape[0])

    @property
    def columns(self) -> range:
        return self.part if self.part is not None and self.dim == 1 else range(self.shape[1])


@dataclass(frozen=True)
class ExpertShards:
    name: str
    gate: Shard
    up: Shard
    down: Shard


class LinearMethod(ABC):
    """How a layer's weight is read, kept and multiplied.

    A method that has only `read` is dequantized as it loads. One with kernels for its packed form also overrides
    `load` and `apply`, and `load_experts` and `apply_experts` for experts. If a tied head uses it, then `embed` too.
    """

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self.ops = ops
        self.dtype = dtype  # of the model

    @abstractmethod
    def read(self, weights: Weights, shard: Shard) -> Weight:
        """Takes the shard's tensors, and gives its values with nothing rounded."""

    def load(self, weights: Weights, shards: Sequence[Shard], padding: int = 0) -> Any:
        """One matrix on the device: the shards' rows in order, and then `padding` rows of zeros."""
        return self.ops.prepare_matrix(_pad(self._merge(weights, shards), padding))

    def load_experts(self, weights: Weights, experts: Sequence[ExpertShards]) -> Any:
        layouts = set()

        def load_expert(index: int) -> tuple[Weight, Weight]:
            expert = experts[index]
            gate_up = self._merge(weights, [expert.gate, expert.up])
            down = self._merge(weights, [expert.down])
            if isinstance(gate_up, Quantized) and isinstance(down, Quantized):
                layouts.add((gate_up.group, down.group))
            else:  # a stack is in 8 bits whole, or not at all
                gate_up = dequantize(gate_up, self.dtype)
                down = dequantize(down, self.dtype)
                layouts.add((0, 0))
            if len(layouts) > 1:
                raise StartupError(f"{expert.name} is quantized unlike the experts before it; set quantization to int8")
            return gate_up, down

        return self.ops.prepare_experts(len(experts), load_expert)

    @property
    def apply(self) -> Callable[[Tensor, Any, Tensor | None], Tensor]:
        """`apply(x, matrix, bias)`, which a subclass may define as a plain method. Here it is the kernel itself.

        A row's bits must not depend on the other rows, or speculation would change tokens.
        """
        return self.ops.linear

    def apply_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Any, first: int) -> Tensor:
        """As `Ops.mix_experts`."""
        return self.ops.mix_experts(x, ids, weights, experts, first)

    def embed(self, tokens: Tensor, matrix: Any, first: int) -> Tensor:
        """As `Ops.embed`."""
        return self.ops.embed(tokens, matrix, first)

    def convert(self, weight: Weight) -> Weight:
        """What `read` gave, in the form that the default `load` keeps."""
        return dequantize(weight, self.dtype)

    def _merge(self, weights: Weights, shards: Sequence[Shard]) -> Weight:
        parts = [self.convert(self.read(weights, shard)) for shard in shards]
        if len(parts) == 1:
            return parts[0]
        quantized = [part for part in parts if isinstance(part, Quantized)]
        if len(quantized) == len(parts) and len({part.group for part in quantized}) == 1:
            values = torch.cat([part.values for part in quantized])
            scales = torch.cat([part.scales for part in quantized])
            return Quantized(values, scales, quantized[0].group, self.dtype)
        # A checkpoint may have left only some of the parts unquantized.
        return self.convert(torch.cat([dequantize(part, self.dtype) for part in parts]))


class QuantConfig(ABC):
    """A checkpoint's `quantization_config`. It is built from that dict, and refuses there what it cannot run."""

    unused_suffixes: tuple[str, ...] = ()  # of tensors that the format stores and we do not read
    kept_as: Quantization = "none"  # the 8-bit type that its weights reach the kernels in, for their start-up check
    scale_group: int = 0  # inputs that then share a scale; 0 is all

    @abstractmethod
    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        """The method of the layer `name`, such as model.layers.0.mlp.up_proj or lm_head."""

    def warning(self, ops: Ops, dtype: torch.dtype) -> str | None:
        """What a user should know about running it on these kernels as it is stored."""
        return None


def _pad(weight: Weight, num_rows: int) -> Weight:
    if not num_rows:
        return weight
    if isinstance(weight, Quantized):
        return replace(weight, values=_with_zeros(weight.values, num_rows), scales=_with_zeros(weight.scales, num_rows))
    return _with_zeros(weight, num_rows)


def _with_zeros(tensor: Tensor, num_rows: int) -> Tensor:
    return torch.cat([tensor, tensor.new_zeros(num_rows, tensor.shape[1])])
