"""The operations that read packed weights."""

from collections.abc import Callable

import torch
from torch import Tensor, float32

from ..block_quantized import BlockQuantized
from ..interface import Experts, Matrix, Routing, Weight
from ..quantizing import dequantize
from . import choosing, matmul, mixture
from .packing import Packer, panel_fields
from .pool import ThreadPool, addresses_of, optional_address


def _unpacked(weight: Weight) -> Weight:
    return dequantize(weight, float32) if isinstance(weight, BlockQuantized) else weight


class Products:
    def __init__(self, pool: ThreadPool) -> None:
        self._run = pool.run
        self._packer = Packer(pool)

    def prepare_matrix(self, weight: Weight) -> Matrix:
        return self._packer.matrix(_unpacked(weight))

    def prepare_experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        return self._packer.experts(count, lambda index: tuple(map(_unpacked, load(index))))

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        rows = tokens.shape[0]
        packed = table.data
        out = torch.empty(rows, table.inputs, dtype=float32)
        fields = panel_fields(packed, table.scales, table.inputs)
        self._run(matmul.gather, packed.dtype, rows, *addresses_of(out, tokens), first, table.outputs, *fields)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        out = self._padded_product(x, weight)
        if weight.outputs != out.shape[1]:
            out = out[:, : weight.outputs].contiguous()
        if bias is not None:
            out.numpy()[:] += bias.numpy()  # torch would wake its own threads, which then spin beside ours
        return out

    def _padded_product(self, x: Tensor, weight: Matrix) -> Tensor:
        rows = x.shape[0]
        packed = weight.data
        panels, inputs, width = packed.shape
        out = torch.empty(rows, panels * width, dtype=float32)
        block_rows, task_panels = matmul.task_shape(inputs)
        tasks = -(-rows // block_rows) * -(-panels // task_panels)
        self._run(
            matmul.multiply,
            packed.dtype,
            tasks,
            out.data_ptr(),
            x.data_ptr(),
            rows,
            panels,
            block_rows,
            task_panels,
            *panel_fields(packed, weight.scales, inputs),
        )
        return out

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
        )
        return ids, weights

    def mix_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int) -> Tensor:
        rows, top_k = ids.shape
        hidden = experts.hidden
        inner = experts.inner
        dtype = experts.down.dtype
        up_rows, up_panels = matmul.task_shape(hidden)
        down_rows, down_panels = matmul.task_shape(inner)
        places = torch.empty_like(ids)
        sizes = torch.empty(2, dtype=torch.int32)
        blocks = torch.empty(rows * top_k, mixture.BLOCK_FIELDS, dtype=torch.int32)
        self._run(
            mixture.sort_pairs,
            float32,
            1,
            *addresses_of(places, blocks, sizes, ids),
            rows * top_k,
            first,
            experts.count,
            min(up_rows, down_rows),
        )
        pairs, used_blocks = sizes.tolist()

        width = matmul.panel_width(dtype)
        stride = hidden + -hidden % width
        wide = torch.empty(pairs, stride, dtype=float32)  # the experts' inputs, and later their outputs
        activations = torch.empty(pairs, inner, dtype=float32)
        self._run(mixture.spread, float32, rows, *addresses_of(wide, x, places), top_k, hidden)
        for kernel, target, source, stack, scales, outputs, inputs, task_panels in (
            (mixture.gate_and_up, activations, wide, experts.gate_up, experts.gate_up_scales, inner, hidden, up_panels),
            (mixture.down, wide, activations, experts.down, experts.down_scales, hidden, inner, down_panels),
        ):
            self._run(
                kernel,
                dtype,
                used_blocks * -(-outputs // (width * task_panels)),
                *addresses_of(target, source, blocks),
                outputs,
                task_panels,
                *panel_fields(stack, scales, inputs),
            )
        out = torch.empty_like(x)
        self._run(mixture.sum_choices, float32, rows, *addresses_of(out, wide, places, weights), top_k, hidden, stride)
        return out
