"""The ops interface on a CPU: activations and sums are float32, weights and KV keep the model's dtype."""

import torch
from torch import Tensor, float32

from ..interface import HeadNorms, KVCache, KVShape, Matrix, RowLayout, SamplingTable, Trees
from . import attention, elementwise, matmul, pages, sampling
from .memory import Arena
from .pool import ThreadPool
from .tile import CONVERTS_FLOAT16, WIDE


class NumbaOps:
    def __init__(self, threads: int) -> None:
        self.device = torch.device("cpu")
        self._threads, self._run = threads, ThreadPool(threads).run
        self._weights = Arena()

    def prepare_matrix(self, weight: Tensor) -> Matrix:
        if weight.dtype == torch.float16 and not CONVERTS_FLOAT16:  # the compiled code would crash
            raise ValueError("this processor lacks F16C, so it cannot run float16; set dtype to bfloat16")
        weight = weight.contiguous()
        outputs, inputs = weight.shape
        packed = self._weights.zeros((-(-outputs // WIDE), inputs, WIDE), weight.dtype)
        self._run(matmul.pack, weight.dtype, len(packed), packed.data_ptr(), weight.data_ptr(), outputs, inputs)
        return Matrix(packed, outputs, inputs)

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache:
        *_, page_size = pages.page_layout(shape.head_dim, shape.block_size)
        return KVCache(Arena().zeros((shape.layers, blocks, shape.heads, page_size), shape.dtype), shape)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        rows, packed = tokens.shape[0], table.data
        out = torch.empty(rows, table.inputs, dtype=float32)
        self._run(matmul.gather, packed.dtype, rows, out.data_ptr(), tokens.data_ptr(), packed.data_ptr(), table.inputs)
        return out

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        rows, packed = x.shape[0], weight.data
        panels, dtype = -(-weight.outputs // WIDE), packed.dtype
        out = torch.empty(rows, panels * WIDE, dtype=float32)
        tasks, block_rows, task_panels = matmul.split(rows, panels, weight.inputs)
        self._run(
            matmul.multiply, dtype, tasks, out.data_ptr(), x.data_ptr(), packed.data_ptr(),
            rows, panels, weight.inputs, dtype.itemsize, block_rows, task_panels,
        )  # fmt: skip
        if weight.outputs % WIDE:
            out = out[:, : weight.outputs].contiguous()
        if bias is not None:
            out.numpy()[:] += bias.numpy()  # torch would wake its own threads, which then spin beside ours
        return out

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual)
        addend = 0 if update is None else update.data_ptr()
        self._run(
            elementwise.add_rms_norm, float32, rows,
            out.data_ptr(), residual.data_ptr(), addend, addend != 0, weight.data_ptr(), width, eps,
        )  # fmt: skip
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2, dtype=float32)
        self._run(elementwise.silu_mul, float32, rows, out.data_ptr(), gate_up.data_ptr(), width // 2)
        return out

    def rotate_and_store(
        self, qkv: Tensor, cos_sin: Tensor, norms: HeadNorms | None, layout: RowLayout, cache: KVCache, layer: int
    ) -> Tensor:
        (rows, width), shape = qkv.shape, cache.shape
        query_heads = width // shape.head_dim - 2 * shape.heads
        out = torch.empty(rows, query_heads * shape.head_dim, dtype=float32)
        norm = (0, 0, False, 0.0) if norms is None else (norms.query.data_ptr(), norms.key.data_ptr(), True, norms.eps)
        self._run(
            pages.rotate_and_store, shape.dtype, rows,
            out.data_ptr(), qkv.data_ptr(), cos_sin.data_ptr(), layout.positions.data_ptr(), layout.slots.data_ptr(),
            *norm, _layer_address(cache, layer), query_heads, shape.heads, shape.head_dim, shape.block_size,
        )  # fmt: skip
        return out

    def attend(self, queries: Tensor, layout: RowLayout, cache: KVCache, layer: int, window: int) -> Tensor:
        (rows, width), shape = queries.shape, cache.shape
        out, group = torch.empty_like(queries), width // (shape.heads * shape.head_dim)
        self._run(
            attention.attend, shape.dtype, rows * shape.heads,
            out.data_ptr(), queries.data_ptr(), _layer_address(cache, layer),
            layout.positions.data_ptr(), layout.ancestors.data_ptr(), layout.row_starts.data_ptr(),
            layout.kv_starts.data_ptr(), layout.tree_starts.data_ptr(), layout.seats.data_ptr(),
            layout.block_tables.data_ptr(), layout.block_tables.stride(0), rows, layout.seats.shape[0],
            attention.tokens_per_task(rows * shape.heads, group, self._threads),
            group, shape.heads, shape.head_dim, shape.block_size, shape.dtype.itemsize, window,
        )  # fmt: skip
        return out

    def sample(self, logits: Tensor, table: SamplingTable, seats: Tensor, positions: Tensor) -> Tensor:
        rows, size = logits.shape
        out = torch.empty(rows, dtype=torch.int32)
        columns = (seats, positions, table.temperature, table.top_k, table.top_p, table.min_p, table.noise_keys)
        self._run(sampling.sample, float32, rows, out.data_ptr(), logits.data_ptr(), size, *_addresses(*columns))
        return out

    def log_normalizers(self, logits: Tensor) -> Tensor:
        rows, size = logits.shape
        out = torch.empty(rows, dtype=float32)
        self._run(sampling.log_normalizer, float32, rows, out.data_ptr(), logits.data_ptr(), size)
        return out

    def accept(self, trees: Trees, sampled: Tensor) -> Tensor:
        paths = torch.empty_like(sampled)
        addresses = _addresses(paths, trees.starts, trees.tokens, trees.parents, sampled)
        self._run(sampling.accept, float32, trees.starts.shape[0] - 1, *addresses)
        return paths

    def compact_kv(self, cache: KVCache, trees: Trees, paths: Tensor) -> None:
        shape = cache.shape
        self._run(
            pages.compact, shape.dtype, shape.layers, *_addresses(cache.data, trees.starts, trees.slots, paths),
            trees.starts.shape[0] - 1, cache.data.shape[1], shape.heads, shape.head_dim, shape.block_size,
        )  # fmt: skip


def _addresses(*tensors: Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def _layer_address(cache: KVCache, layer: int) -> int:
    return cache.data.data_ptr() + layer * cache.data.stride(0) * cache.shape.dtype.itemsize
