"""The two halves of a weight format: a checkpoint's settings, and the method of each linear layer."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ....kernels.block_quantized import GROUP_MULTIPLE, BlockQuantized
from ....kernels.interface import Matrix, Ops, Quantized, Weight
from ....kernels.quantizing import dequantize
from ....kernels.weight_rows import form_of, join_rows, pad_rows, take_rows
from ...checkpoint.weights import FLOAT_TYPES, Weights
from ...core.config import Quantization
from ...core.errors import StartupError

W = TypeVar("W", bound=Weight)


@dataclass(frozen=True)
class Shard:
    """A rank's part of a linear layer's weight."""

    name: str  # of the layer, which its tensors' names start with
    shape: tuple[int, int]  # the outputs and inputs of the whole
    part: range | None = None  # None is all of it
    dim: int = 0  # that `part` runs along
    order: Tensor | None = field(default=None, compare=False)  # which of `rows` give the outputs, if not all in turn

    @property
    def num_outputs(self) -> int:
        return len(self.rows if self.order is None else self.order)

    @property
    def rows(self) -> range:
        return self.part if self.part is not None and self.dim == 0 else range(self.shape[0])

    @property
    def columns(self) -> range:
        return self.part if self.part is not None and self.dim == 1 else range(self.shape[1])

    def take(self, weights: Weights, suffix: str, dtypes: tuple[torch.dtype, ...] = FLOAT_TYPES) -> Tensor:
        """Its part of a tensor that has the layer's own shape."""
        return weights.take(f"{self.name}.{suffix}", self.shape, self.part, self.dim, dtypes)

    def in_order(self, weight: W) -> W:
        """Takes what has a row for each of `rows`, and gives a row for each output."""
        return weight if self.order is None else cast(W, take_rows(weight, self.order))


@dataclass(frozen=True)
class ExpertShards:
    name: str
    gate: Shard | None
    up: Shard
    down: Shard

    @property
    def parts(self) -> list[Shard]:
        return [*filter(None, (self.gate, self.up, self.down))]


class LinearMethod(ABC):
    """How a layer's weight is read, kept and multiplied.

    Most methods have only `read`: what it gives stays packed if the kernels can multiply it so, and is dequantized if
    not. One with kernels of its own overrides `load` and `apply`, `load_experts` and `apply_experts`, and `embed`.
    """

    def __init__(self, ops: Ops, dtype: torch.dtype) -> None:
        self.ops = ops
        self.dtype = dtype  # of the model

    @abstractmethod
    def read(self, weights: Weights, shard: Shard) -> Weight:
        """Takes the shard's tensors, and gives its values with nothing rounded."""

    def load(self, weights: Weights, shards: Sequence[Shard], padding: int = 0) -> Any:
        """One matrix on the device: the shards' rows in order, and then `padding` rows of zeros.

        Shards that are stored differently stay so, in a list of matrices.
        """
        matrices = self.prepare((shard.in_order(self.read(weights, shard)) for shard in shards), padding)
        return matrices[0] if len(matrices) == 1 else matrices

    def prepare(self, stored: Iterable[Weight], padding: int) -> list[Matrix]:
        """A matrix for each run of parts that are stored alike."""
        parts = [self.convert(part) for part in stored]
        parts[-1] = pad_rows(parts[-1], padding)
        return [self.ops.prepare_matrix(join_rows(list(alike))) for _, alike in groupby(parts, form_of)]

    def load_experts(self, weights: Weights, experts: Sequence[ExpertShards]) -> Any:
        forms = set()

        def load_expert(index: int) -> tuple[Weight, Weight]:
            expert = experts[index]
            *inward, down = (self.convert(self.read(weights, shard)) for shard in expert.parts)
            gate_up, down = self._stackable(inward, down)
            forms.add((form_of(gate_up), form_of(down)))
            if len(forms) > 1:
                raise StartupError(f"{expert.name} is quantized unlike the experts before it; set quantization to int8")
            return gate_up, down

        return self.ops.prepare_experts(len(experts), load_expert)

    def apply(self, x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        """A row's bits must not depend on the other rows, or speculation would change tokens."""
        if isinstance(matrix, Matrix):
            return self.ops.linear(x, matrix, bias)
        biases = [None] * len(matrix) if bias is None else bias.split([part.outputs for part in matrix])
        return torch.cat([self.apply(x, *part) for part in zip(matrix, biases, strict=True)], 1)

    def apply_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Any, first: int) -> Tensor:
        """As `Ops.mix_experts`."""
        return self.ops.mix_experts(x, ids, weights, experts, first)

    def embed(self, tokens: Tensor, matrix: Any, first: int) -> Tensor:
        """As `Ops.embed`."""
        return self.ops.embed(tokens, matrix, first)

    def convert(self, weight: Weight) -> Weight:
        """What `read` gave, in the form that the default `load` keeps."""
        if isinstance(weight, BlockQuantized) or is_int8_by_row(weight):
            return weight
        if self.ops.reads_fp8 and fits_fp8_kernels(weight):
            return weight
        return dequantize(weight, self.dtype)

    def _stackable(self, inward: list[Weight], down: Weight) -> tuple[Weight, Weight]:
        """An expert as `Ops.prepare_experts` takes it. `inward` is its gate, if it has one, and its up projection."""
        are_alike = form_of(inward[0]) == form_of(inward[-1])
        in_blocks = [part for part in inward if isinstance(part, BlockQuantized)]
        if len(in_blocks) == len(inward) and isinstance(down, BlockQuantized):
            if in_blocks[0].layout != in_blocks[-1].layout:
                return join_rows([part.in_common_layout() for part in in_blocks]), down
            return join_rows(inward), down
        both_in_8_bits = isinstance(inward[0], Quantized) and isinstance(down, Quantized)
        if both_in_8_bits and are_alike and is_int8_by_row(inward[0]) == is_int8_by_row(down):
            return join_rows(inward), down
        return torch.cat([dequantize(part, self.dtype) for part in inward]), dequantize(down, self.dtype)


class QuantConfig(ABC):
    """A checkpoint's `quantization_config`. It is built from that dict, and refuses there what it cannot run."""

    unused_suffixes: tuple[str, ...] = ()  # of tensors that the format stores and we do not read
    kept_as: Quantization = "none"  # the 8-bit type that its weights reach the kernels in, for their start-up check
    scale_group: int = 0  # inputs that then share a scale; 0 is all
    input_multiple: int = 1  # TP cuts an MLP at multiples of this, so that it parts few blocks

    @abstractmethod
    def method_for(self, name: str, ops: Ops, dtype: torch.dtype) -> LinearMethod:
        """The method of the layer `name`, such as model.layers.0.mlp.up_proj or lm_head."""

    def warning(self, ops: Ops, dtype: torch.dtype) -> str | None:
        """What a user should know about running it on these kernels as it is stored."""
        if self.kept_as != "fp8" or ops.reads_fp8:
            return None
        name = str(dtype).removeprefix("torch.")
        return f"a CPU does not run FP8, so such weights are widened to {name}; quantization int8 keeps 8 bits"


def is_int8_by_row(weight: Weight) -> bool:
    return isinstance(weight, Quantized) and weight.values.dtype == torch.int8 and weight.group == weight.shape[1]


def fits_fp8_kernels(weight: Weight) -> bool:
    """A rank's shard may start anywhere in a block, which can leave groups of any size."""
    if not isinstance(weight, Quantized) or weight.values.dtype != torch.float8_e4m3fn:
        return False
    return weight.group % GROUP_MULTIPLE == 0 or weight.group == weight.shape[1]
