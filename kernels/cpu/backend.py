"""The ops interface on a CPU. Activations and sums are float32."""

import platform

import torch
from torch import Tensor, float32

from ..interface import (
    AttentionMetadata,
    Candidates,
    Frontier,
    KVCache,
    KVShape,
    LoRAStack,
    QKNorm,
    SamplingTable,
    Trees,
)
from . import attention, drafting, elementwise, growing, latent_pages, low_rank, pages, sampling
from .memory import Arena
from .paired_tile import HAS_FAST_DOT
from .pool import ThreadPool, addresses_of, optional_address
from .products import Products
from .recurrent import Recurrent
from .replay import CpuGraphBackend
from .sequences import Sequences
from .tile import FEATURES


class NumbaOps(Products, Recurrent, Sequences):
    reads_fp8 = False

    def __init__(self, threads: int) -> None:
        self.device = torch.device("cpu")
        self.name = f"Numba for {_instruction_set()}"
        self._pool = ThreadPool(threads)
        self._threads = threads
        Products.__init__(self, self._pool)
        Recurrent.__init__(self, self._pool)
        Sequences.__init__(self, self._pool)

    def new_graph_backend(self) -> CpuGraphBackend:
        return CpuGraphBackend(self._pool)

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache:
        if shape.quantized not in (None, torch.int8):
            raise ValueError(f"the CPU's kernels keep no KV cache in {shape.quantized}")
        stored = shape.quantized or shape.dtype
        page_layout = latent_pages.page_layout if shape.latent_dim else pages.page_layout
        *_, page_size = page_layout(shape.head_dim, shape.block_size, stored.itemsize)
        return KVCache(Arena().zeros((shape.layers, blocks, shape.heads, page_size), stored), shape)

    def pages(self, cache: KVCache) -> Tensor:
        return cache.data

    def add_low_rank(self, out: Tensor, x: Tensor, stack: LoRAStack, slots: Tensor) -> None:
        self._run(
            low_rank.add_low_rank,
            stack.down.dtype,
            x.shape[0],
            *addresses_of(out, x, slots, stack.down, stack.up, stack.ranks, stack.scales, stack.bounds),
            *stack.down.shape[1:],
        )

    def add_rms_norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = residual.shape
        out = torch.empty_like(residual)
        addend = 0 if update is None else update.data_ptr()
        self._run(
            elementwise.add_rms_norm,
            float32,
            rows,
            out.data_ptr(),
            residual.data_ptr(),
            addend,
            addend != 0,
            weight.data_ptr(),
            width,
            eps,
        )
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2, dtype=float32)
        self._run(elementwise.silu_mul, float32, rows, out.data_ptr(), gate_up.data_ptr(), width // 2)
        return out

    def gelu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape
        out = torch.empty(rows, width // 2, dtype=float32)
        self._run(elementwise.gelu_mul, float32, rows, out.data_ptr(), gate_up.data_ptr(), width // 2)
        return out

    def relu2(self, x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        self._run(elementwise.relu2, float32, len(x), *addresses_of(out, x), x.shape[1])
        return out

    def mul_gates(self, x: Tensor, gates: Tensor, gelu: bool = False) -> None:
        rows, width = x.shape
        sizes = width, gates.stride(0), gates.shape[1]
        self._run(elementwise.mul_gates, float32, rows, x.data_ptr(), gates.data_ptr(), *sizes, gelu)

    def add_and_scale(self, x: Tensor, addend: Tensor | None, factor: float, cap: float = 0.0) -> None:
        tasks = -(-x.numel() // elementwise.RUN)
        self._run(
            elementwise.add_and_scale, float32, tasks, x.data_ptr(), *optional_address(addend), x.numel(), factor, cap
        )

    def sum_squares(self, x: Tensor, factor: float) -> Tensor:
        rows, width = x.shape
        out = torch.empty(rows, dtype=float32)
        self._run(elementwise.sum_squares, float32, rows, *addresses_of(out, x), x.stride(0), width, factor)
        return out

    def norm_by(self, x: Tensor, mean_squares: Tensor, weight: Tensor, eps: float) -> None:
        rows, width = x.shape
        parts = mean_squares.numel() // max(rows, 1) or 1
        sizes = x.stride(0), parts, width // parts
        self._run(elementwise.norm_by, float32, rows * parts, *addresses_of(x, mean_squares, weight), *sizes, eps)

    def rotate_and_store(
        self,
        qkv: Tensor,
        cos_sin: Tensor,
        norms: QKNorm | None,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        store: bool = True,
    ) -> Tensor:
        rows, width = qkv.shape
        shape = cache.shape
        kv_heads = shape.heads if store else 0
        query_heads = width // shape.head_dim - 2 * kv_heads
        out = torch.empty(rows, query_heads * shape.head_dim, dtype=float32)
        norm = (0, 0, False, 0.0) if norms is None else (norms.query.data_ptr(), norms.key.data_ptr(), True, norms.eps)
        self._run(
            pages.rotate_and_store,
            cache.data.dtype,
            rows,
            out.data_ptr(),
            qkv.data_ptr(),
            qkv.stride(0),
            cos_sin.data_ptr(),
            layout.positions.data_ptr(),
            layout.slots.data_ptr(),
            *norm,
            bool(norms and norms.norms_values),
            _layer_address(cache, layer),
            query_heads,
            kv_heads,
            shape.head_dim,
            cos_sin.shape[1],
            shape.block_size,
        )
        return out

    def rotate_and_store_latent(
        self,
        latent: Tensor,
        norm: Tensor,
        eps: float,
        queries: Tensor,
        rotated: Tensor,
        cos_sin: Tensor,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
    ) -> None:
        rows, heads, _ = queries.shape
        shape = cache.shape
        self._run(
            latent_pages.rotate_and_store,
            cache.data.dtype,
            rows,
            *addresses_of(latent, norm, queries, rotated, cos_sin, layout.positions, layout.slots),
            _layer_address(cache, layer),
            *queries.stride()[:2],
            *rotated.stride()[:2],
            heads,
            shape.head_dim,
            shape.latent_dim,
            shape.block_size,
            eps,
        )

    def attend(
        self,
        queries: Tensor,
        layout: AttentionMetadata,
        cache: KVCache,
        layer: int,
        window: int,
        scale: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        rows, width = queries.shape
        shape = cache.shape
        group = width // (shape.heads * shape.head_dim)
        out = torch.empty(rows, shape.heads * group * shape.value_dim, dtype=float32)
        task_heads = attention.heads_per_task(rows * shape.heads, group, self._threads)
        tasks = rows * shape.heads * -(-group // task_heads)
        self._run(
            attention.attend,
            cache.data.dtype,
            tasks,
            out.data_ptr(),
            queries.data_ptr(),
            _layer_address(cache, layer),
            layout.positions.data_ptr(),
            (layout.positions if layout.last_keys is None else layout.last_keys).data_ptr(),
            layout.ancestors.data_ptr(),
            layout.row_starts.data_ptr(),
            layout.kv_starts.data_ptr(),
            layout.tree_starts.data_ptr(),
            layout.req_indices.data_ptr(),
            layout.block_tables.data_ptr(),
            *optional_address(layout.first_keys),
            *optional_address(sinks),
            layout.block_tables.stride(0),
            rows,
            layout.req_indices.shape[0],
            attention.tokens_per_task(tasks, task_heads, self._threads),
            task_heads,
            group,
            shape.heads,
            shape.head_dim,
            shape.value_dim,
            shape.block_size,
            window,
            scale or shape.head_dim**-0.5,
        )
        return out

    def sample(self, logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
        rows, size = logits.shape
        out = torch.empty(rows, dtype=torch.int32)
        columns = (req_indices, positions, table.temperature, table.top_k, table.top_p, table.min_p, table.noise_keys)
        self._run(sampling.sample, float32, rows, out.data_ptr(), logits.data_ptr(), size, *addresses_of(*columns))
        return out

    def log_normalizers(self, logits: Tensor) -> Tensor:
        rows, size = logits.shape
        out = torch.empty(rows, dtype=float32)
        self._run(sampling.log_normalizer, float32, rows, out.data_ptr(), logits.data_ptr(), size)
        return out

    def top_drafts(
        self,
        logits: Tensor,
        table: SamplingTable,
        req_indices: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        rows, size = logits.shape
        tokens = torch.empty(rows, count, dtype=torch.int32)
        probs = torch.empty(rows, count, dtype=float32)
        columns = (req_indices, positions, table.temperature, table.top_k, table.top_p, table.min_p, table.noise_keys)
        self._run(
            drafting.top_drafts,
            float32,
            rows,
            *addresses_of(tokens, probs, logits, *columns),
            *optional_address(token_ids),
            size,
            count,
        )
        return tokens, probs

    def grow_trees(
        self,
        candidates: Candidates,
        frontier: Frontier,
        tokens: Tensor,
        probs: Tensor,
        trust: Tensor,
        first_column: int,
        first_node: int,
        width: int,
    ) -> Frontier:
        trees, places = frontier.columns.shape
        count = tokens.shape[1]
        columns = candidates.tokens.shape[1]
        if not width <= places * count <= columns - first_column:  # the kernel checks no bounds
            raise ValueError(f"cannot keep {width} of {places * count} children in columns {first_column} to {columns}")
        fields = [torch.empty(trees, width, dtype=dtype) for dtype in (*[torch.int32] * 3, torch.int64)]
        self._run(
            growing.grow,
            float32,
            trees,
            *addresses_of(*fields, candidates.tokens, candidates.parents, candidates.probs),
            *addresses_of(frontier.columns, frontier.ancestors, tokens, probs, trust),
            columns,
            places,
            count,
            first_column,
            first_node,
            width,
        )
        return Frontier(*fields)

    def fill_trees(self, candidates: Candidates, counts: Tensor, starts: Tensor, size: int) -> Tensor:
        out = torch.empty(5, size, dtype=torch.int64)
        addresses = addresses_of(out, candidates.tokens, candidates.parents, candidates.probs, counts, starts)
        self._run(growing.fill, float32, counts.shape[0], *addresses, candidates.tokens.shape[1], size)
        return out

    def accept(self, trees: Trees, sampled: Tensor) -> Tensor:
        paths = torch.empty_like(sampled)
        addresses = addresses_of(paths, trees.starts, trees.tokens, trees.parents, sampled)
        self._run(sampling.accept, float32, trees.starts.shape[0] - 1, *addresses)
        return paths

    def compact_kv(self, cache: KVCache, trees: Trees, paths: Tensor) -> None:
        shape = cache.shape
        self._run(
            latent_pages.compact if shape.latent_dim else pages.compact,
            cache.data.dtype,
            shape.layers,
            *addresses_of(cache.data, trees.starts, trees.slots, paths),
            trees.starts.shape[0] - 1,
            cache.data.shape[1],
            shape.heads,
            shape.head_dim,
            shape.block_size,
        )


def _layer_address(cache: KVCache, layer: int) -> int:
    return cache.data.data_ptr() + layer * cache.data.stride(0) * cache.data.itemsize


def _instruction_set() -> str:
    if HAS_FAST_DOT:
        return "AVX-512 with bfloat16 dots"
    if "+avx512f" in FEATURES:
        return "AVX-512"
    return "AVX2" if "+avx2" in FEATURES else platform.machine()
