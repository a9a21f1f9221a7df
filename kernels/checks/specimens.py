"""Made-up arguments for a back end's operations, for checking and timing them with no model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from ..interface import AttentionMetadata, Ops, QKNorm, SamplingTable, Weight
from ..inventory import MatrixKind
from ..quantizing import EIGHT_BIT_TYPES, quantize, quantize_int4
from ..weight_rows import take_rows, tensors_of, with_tensors
from .block_layouts import random_blocks
from .shape import KernelShape

DISTINCT_ROWS = 251  # a prime, so that a tile in the wrong place meets other values
TREE = (0, 0, 1, 2, 2, 5, 3)
_DRAWN_NUMBERS = 65_521


@dataclass(frozen=True)
class Stretch:
    """One segment: `known` tokens from `start` on, then draft nodes, whose parents count from the root, 0."""

    req_index: int
    start: int
    known: int
    parents: tuple[int, ...] = ()


def lay_out(stretches: Sequence[Stretch], block_tables: Tensor, size: int) -> AttentionMetadata:
    """`size` is a block's."""
    ints = partial(torch.tensor, dtype=torch.int32, device=block_tables.device)
    tables = block_tables.tolist()
    positions = list[int]()
    slots = list[int]()
    ancestors = list[int]()
    for stretch in stretches:
        masks = [0]
        end = stretch.start + stretch.known
        for node, parent in enumerate(stretch.parents):
            masks.append(masks[parent] | 1 << node)
        positions += [*range(stretch.start, end), *(end - 1 + mask.bit_count() for mask in masks[1:])]
        ancestors += [0] * stretch.known + masks[1:]
        slots += [
            tables[stretch.req_index][index // size] * size + index % size
            for index in range(stretch.start, end + len(masks) - 1)
        ]
    rows = [stretch.known + len(stretch.parents) for stretch in stretches]
    return AttentionMetadata(
        positions=ints(positions),
        slots=ints(slots),
        ancestors=ints(ancestors, dtype=torch.int64),
        row_starts=ints([*accumulate(rows, initial=0)]),
        kv_starts=ints([stretch.start for stretch in stretches]),
        tree_starts=ints([stretch.start + stretch.known for stretch in stretches]),
        req_indices=ints([stretch.req_index for stretch in stretches]),
        block_tables=block_tables,
        max_segment_rows=max(rows),
        max_kv_length=max(stretch.start + count for stretch, count in zip(stretches, rows, strict=True)),
    )


class Specimens:
    """Everything is on the back end's device. Numbers are drawn on the host, so every machine gets the same."""

    def __init__(self, ops: Ops, shape: KernelShape) -> None:
        self.ops = ops
        self.shape = shape
        self.device = ops.device
        self._generator = torch.Generator().manual_seed(0)

    @cached_property
    def activation_dtype(self) -> torch.dtype:
        table = self.ops.prepare_matrix(torch.zeros(16, self.shape.hidden_size, dtype=self.shape.dtype))
        return self.ops.embed(self.ints([0]), table).dtype

    def ints(self, values: Iterable[int], dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.tensor(list(values), dtype=dtype, device=self.device)

    def normal(self, *size: int) -> Tensor:
        """Float32. A large tensor repeats a draw of prime length, which is quick and keeps its rows apart."""
        count = torch.Size(size).numel()
        drawn = torch.randn(min(count, _DRAWN_NUMBERS), generator=self._generator).to(self.device)
        return drawn.repeat(-(-count // len(drawn)))[:count].view(size)

    def shuffled(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator).to(self.device, torch.int32)

    def activations(self, rows: int, width: int, scale: float = 1.0) -> Tensor:
        return (scale * self.normal(rows, width)).to(self.activation_dtype)

    def weight(self, outputs: int, inputs: int, is_head: bool = False) -> Weight:
        """Quantized as the shape says, with products about as large as their inputs. Only DISTINCT_ROWS rows differ."""
        rows = min(outputs, DISTINCT_ROWS)
        sizes = torch.linspace(0.5, 1.5, rows, device=self.device)[:, None]  # so that the rows' scales differ
        drawn = (self.normal(rows, inputs) * sizes * inputs**-0.5).to(self.shape.dtype)
        quantization = self.shape.head_quantization if is_head else self.shape.quantization
        if quantization == "none":
            return self.repeated(drawn, outputs)
        if quantization == "int4":
            return self.repeated(quantize_int4(drawn, self.shape.dtype, self.device), outputs)
        stored = EIGHT_BIT_TYPES[quantization]
        return self.repeated(quantize(drawn, stored, self.shape.dtype, self.shape.scale_group, self.device), outputs)

    def blocks(self, kind: MatrixKind) -> Weight:
        """The distinct rows of a block-quantized weight."""
        rows = min(kind.outputs, DISTINCT_ROWS)
        return random_blocks(kind.layout, rows, kind.inputs, self.shape.dtype, self._generator)

    def repeated(self, weight: Weight, outputs: int) -> Weight:
        """The weight's rows, over and over. It is made on the device: on the host a large one would take seconds."""
        rows = torch.arange(outputs, device=self.device) % weight.shape[0]
        return take_rows(with_tensors(weight, [tensor.to(self.device) for tensor in tensors_of(weight)]), rows)

    def expert(self) -> tuple[Weight, Weight]:
        assert self.shape.experts
        hidden = self.shape.experts.hidden or self.shape.hidden_size
        inner = self.shape.experts.inner
        halves = 1 if self.shape.experts.activation == "relu2" else 2
        return self.weight(halves * inner, hidden), self.weight(hidden, inner)

    def choices(self, rows: int, experts: int, top_k: int) -> tuple[Tensor, Tensor]:
        """Each row's ids, which are distinct, and weights."""
        ids = self.normal(rows, experts).topk(top_k).indices.int()
        return ids, self.normal(rows, top_k).softmax(1)

    def rotations(self, positions: int) -> Tensor:
        width = self.shape.rotary_dim or self.shape.head_dim
        angles = torch.arange(positions)[:, None] * 10_000 ** -(torch.arange(0, width, 2) / width)
        return torch.cat([angles.cos(), angles.sin()], 1).to(self.device)

    def head_norms(self) -> QKNorm | None:
        query, key = (1.3 + 0.2 * self.normal(self.shape.head_dim) for _ in range(2))
        return QKNorm(query, key, 1e-6, self.shape.value_norm) if self.shape.head_norms else None

    def block_tables(self, req_indices: int, length: int) -> Tensor:
        """They use the blocks from 0 to their number of entries."""
        return self.shuffled(req_indices * -(-length // self.shape.block_size)).view(req_indices, -1)

    def layout(self, stretches: Sequence[Stretch], block_tables: Tensor) -> AttentionMetadata:
        return lay_out(stretches, block_tables, self.shape.block_size)

    def sampling_table(self, settings: Sequence[tuple[float, int, float, float]]) -> SamplingTable:
        """From each request's temperature, top-k, top-p and min-p."""
        temperature, top_k, top_p, min_p = torch.tensor(settings, device=self.device).float().T.contiguous()
        keys = torch.randint(-(2**62), 2**62, (len(settings),), generator=self._generator).to(self.device)
        return SamplingTable(temperature.clone(), top_k.int(), top_p.clone(), min_p.clone(), keys)
