"""The operations that read packed weights. Quantized ones are multiplied in integers, by rounded activations."""

from collections.abc import Callable

import torch
from torch import Tensor, float32

from ..interface import BlockScales, Experts, Matrix, Routing, Scales, Weight
from . import block_matmul, choosing, matmul, mixture, rounding
from .block_tile import BLOCK
from .integer_dots import HOST_FEATURES, PlainDots, dots_for
from .packing import Packer
from .pool import ThreadPool, addresses_of, optional_address
from .tile import WIDE


class Products:
    def __init__(self, pool: ThreadPool, dots: PlainDots | None = None) -> None:
        self._run = pool.run
        self._dots = dots or dots_for(HOST_FEATURES)
        self._packer = Packer(pool, self._dots)

    def prepare_matrix(self, weight: Weight) -> Matrix:
        return self._packer.matrix(weight)

    def prepare_experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        return self._packer.experts(count, load)

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        rows = tokens.shape[0]
        inputs = table.inputs
        source = tokens.data_ptr(), first, table.outputs
        if table.scales is None:
            out = torch.empty(rows, inputs, dtype=float32)
            self._run(matmul.gather, table.data.dtype, rows, out.data_ptr(), *source, table.data.data_ptr(), inputs)
            return out
        out = torch.empty(rows, inputs + -inputs % BLOCK, dtype=float32)
        self._run(block_matmul.gather, float32, rows, out.data_ptr(), *source, _description(table.scales))
        return self._trimmed(out, inputs, None)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return self._trimmed(self._padded_product(x, weight), weight.outputs, bias)

    def linear_by_head(self, x: Tensor, weight: Matrix, out: Tensor) -> None:
        rows, heads, outputs = out.shape
        packed = weight.data
        block_rows, _ = matmul.task_shape(weight.inputs)
        self._run(
            matmul.multiply_by_head,
            packed.dtype,
            heads * -(-rows // block_rows),
            *addresses_of(out, x),
            *out.stride()[:2],
            *x.stride()[:2],
            rows,
            block_rows,
            outputs,
            len(packed) // heads,
            *matmul.Panels(packed.data_ptr(), weight.inputs, packed.itemsize),
        )

    def route(self, x: Tensor, router: Matrix, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
        logits = self._padded_product(x, router)
        rows, stride = logits.shape
        ids = torch.empty(rows, routing.top_k, dtype=torch.int32)
        weights = torch.empty(rows, routing.top_k, dtype=float32)
        self._run(
            choosing.choose_experts,
            float32,
            rows,
            *addresses_of(ids, weights, logits),
            stride,
            *optional_address(bias),
            router.outputs,
            routing.top_k,
            routing.sigmoid,
            routing.normalize,
            routing.scale,
            routing.groups,
            routing.top_groups,
            routing.biases_logits,
        )
        return ids, weights

    def mix_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int) -> Tensor:
        """All is sized for the case that every choice is one of this stack, so that no count is read back."""
        rows, top_k = ids.shape
        pairs = rows * top_k
        hidden = experts.hidden
        block_rows = min(
            self._task_shape(experts.gate_up, experts.gate_up_scales, hidden)[0],
            self._task_shape(experts.down, experts.down_scales, experts.inner)[0],
        )
        places = torch.empty_like(ids)
        num_blocks = min(pairs, experts.count + pairs // block_rows)
        blocks = torch.empty(num_blocks, mixture.BLOCK_FIELDS, dtype=torch.int32)
        sizes = pairs, first, experts.count, block_rows, num_blocks
        self._run(mixture.sort_pairs, float32, 1, *addresses_of(places, blocks, ids), *sizes)
        inputs = torch.empty(pairs, hidden, dtype=float32)
        self._run(mixture.spread, float32, rows, *addresses_of(inputs, x, places), top_k, hidden)
        gate_up = self._grouped_product(inputs, blocks, experts.gate_up, experts.gate_up_scales, hidden)
        activations = torch.empty(pairs, experts.inner, dtype=float32)
        self._run(
            mixture.activate,
            float32,
            num_blocks,
            *addresses_of(activations, gate_up, blocks),
            *optional_address(experts.gate_up_bias),
            experts.inner,
            gate_up.shape[1] // (1 + experts.is_gated),
            mixture.ACTIVATIONS.index(experts.activation),
            experts.limit,
        )
        results = self._grouped_product(activations, blocks, experts.down, experts.down_scales, experts.inner)
        out = torch.empty_like(x)
        self._run(
            mixture.sum_choices,
            float32,
            rows,
            *addresses_of(out, results, places, weights, ids),
            *optional_address(experts.down_bias),
            *optional_address(experts.output_scales),
            first,
            top_k,
            hidden,
            results.shape[1],
        )
        return out

    def _grouped_product(
        self, x: Tensor, blocks: Tensor, stack: Tensor, scales: Scales | BlockScales | None, inputs: int
    ) -> Tensor:
        if scales is None:
            return self._grouped_float_product(x, blocks, stack, inputs)
        panels = stack.shape[1:-1].numel()
        _, task_panels = self._task_shape(stack, scales, inputs)
        rounded = self._rounded(x, inputs)
        out = torch.empty(len(x), panels * self._dots.width, dtype=float32)
        self._run(
            block_matmul.multiply_experts,
            float32,
            len(blocks) * -(-panels // task_panels),
            *addresses_of(out, rounded),
            rounded.shape[1],
            blocks.data_ptr(),
            panels,
            task_panels,
            _description(scales),
        )
        return out

    def _grouped_float_product(self, x: Tensor, blocks: Tensor, stack: Tensor, inputs: int) -> Tensor:
        panels = stack.shape[1:-2].numel()
        _, task_panels = matmul.task_shape(inputs)
        out = torch.empty(len(x), panels * WIDE, dtype=float32)
        tasks = len(blocks) * -(-panels // task_panels)
        weights = matmul.Panels(stack.data_ptr(), inputs, stack.itemsize)
        self._run(mixture.multiply, stack.dtype, tasks, *addresses_of(out, x, blocks), panels, task_panels, *weights)
        return out

    def _padded_product(self, x: Tensor, weight: Matrix) -> Tensor:
        rows = x.shape[0]
        packed = weight.data
        panels = packed.shape[0]
        block_rows, task_panels = self._task_shape(packed, weight.scales, weight.inputs)
        tasks = -(-rows // block_rows) * -(-panels // task_panels)
        sizes = rows, panels, block_rows, task_panels
        if weight.scales is None:
            out = torch.empty(rows, panels * WIDE, dtype=float32)
            matrix = packed.data_ptr(), weight.inputs, packed.itemsize
            self._run(matmul.multiply, packed.dtype, tasks, out.data_ptr(), x.data_ptr(), *sizes, *matrix)
            return out
        rounded = self._rounded(x, weight.inputs)
        out = torch.empty(rows, panels * self._dots.width, dtype=float32)
        operands = out.data_ptr(), rounded.data_ptr(), rounded.shape[1]
        self._run(block_matmul.multiply, float32, tasks, *operands, *sizes, _description(weight.scales))
        return out

    def _task_shape(self, packed: Tensor, scales: Scales | BlockScales | None, inputs: int) -> tuple[int, int]:
        if scales is None:
            return matmul.task_shape(inputs)
        return block_matmul.task_shape(-(-inputs // BLOCK), packed.shape[-1], self._dots.most_rows)

    def _rounded(self, x: Tensor, inputs: int) -> Tensor:
        rows, x_stride = x.shape
        stride = rounding.block_stride(rows)
        out = torch.empty(-(-inputs // BLOCK), stride, dtype=torch.uint8)
        tasks = -(-rows // rounding.TASK_ROWS)
        self._run(rounding.round_rows, float32, tasks, out.data_ptr(), stride, x.data_ptr(), x_stride, rows, inputs)
        return out

    def _trimmed(self, padded: Tensor, width: int, bias: Tensor | None) -> Tensor:
        rows, stride = padded.shape
        if width == stride and bias is None:
            return padded
        out = torch.empty(rows, width, dtype=float32)
        self._run(matmul.trim, float32, rows, out.data_ptr(), width, padded.data_ptr(), stride, *optional_address(bias))
        return out


def _description(scales: Scales | BlockScales | None) -> int:
    assert isinstance(scales, BlockScales)
    return scales.data[0].data_ptr()
