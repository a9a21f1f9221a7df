"""The `Ops` protocol on a GPU: cuBLAS for plain dense matrices, Triton for everything else.

A kernel is compiled once per model. What changes from step to step is listed in its `do_not_specialize`: counts,
and the index tensors, which are slices of one buffer and so change their alignment.
"""

from collections.abc import Callable
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from .. import sequences
from ..block_quantized import BlockQuantized
from ..interface import AttentionMetadata, Experts, KVCache, KVShape, Matrix, SamplingTable, Weight
from ..inventory import BlockInventory
from ..plain_cache import allocate_plain, plain_pages
from ..stacking import plain_matrix, stack_experts
from ..states import StateCache, StateShape, allocate_plain_states
from . import (
    attention,
    causal_conv,
    choosing,
    drafting,
    elementwise,
    embedding,
    growing,
    head_matmul,
    invariant_attention,
    kv,
    latent_kv,
    linear_attention,
    low_rank,
    matmul,
    mixture,
    normalizers,
    sampling,
    state_commit,
    trees,
)
from .block_packing import pack_experts, pack_matrix
from .tuning import tuning_for

_INTERPRETED_AS = (8, 0)  # the capability of Triton's interpreter, which runs on a CPU


class TritonOps:
    """Activations have the weights' dtype and sums are float32.

    If `deterministic`, every operation gives a row the same bits whatever its batch, on GPUs that share a `tuning`.
    """

    def __init__(self, device: torch.device, deterministic: bool = False) -> None:
        self.device = device
        self.deterministic = deterministic
        self.inventory = BlockInventory()
        self.reads_fp8 = device.type == "cuda"
        major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else _INTERPRETED_AS
        self.tuning = tuning_for((major, minor))
        self.name = f"Triton for sm_{major}{minor}, {'deterministic' if deterministic else 'not deterministic'}"
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever its arguments live

    def prepare_matrix(self, weight: Weight) -> Matrix:
        if not isinstance(weight, BlockQuantized):
            return plain_matrix(weight, self.device)
        self.inventory.note_matrix(weight)
        return pack_matrix(weight, self.device)

    def prepare_experts(self, count: int, load: Callable[[int], tuple[Weight, Weight]]) -> Experts:
        gate_up, down = load(0)
        experts = chain([(gate_up, down)], map(load, range(1, count)))
        if not (isinstance(gate_up, BlockQuantized) and isinstance(down, BlockQuantized)):
            return stack_experts(count, experts, self.device)
        self.inventory.note_experts(count, gate_up, down)
        return pack_experts(count, experts, self.device)

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache:
        return allocate_plain(shape, blocks, self.device)

    def allocate_states(self, shape: StateShape, slots: int, nodes: int) -> StateCache:
        return allocate_plain_states(shape, slots, nodes, self.device)

    def embed(self, tokens: Tensor, table: Matrix, first: int = 0) -> Tensor:
        return embedding.embed(tokens, table, first, self.tuning)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        if self.deterministic or weight.scales is not None:
            return matmul.linear(x, weight, bias, self.tuning)
        return functional.linear(x, weight.data, None if bias is None else bias.to(x.dtype))

    def mix_experts(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int) -> Tensor:
        return mixture.mix_experts(x, ids, weights, experts, first, self.tuning, self.deterministic)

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
        attend = invariant_attention.attend if self.deterministic or cache.shape.latent_dim else attention.attend
        return attend(queries, layout, cache, layer, window, scale or cache.shape.head_dim**-0.5, sinks, self.tuning)

    def sample(self, logits: Tensor, table: SamplingTable, req_indices: Tensor, positions: Tensor) -> Tensor:
        return sampling.sample(self._steady(logits), table, req_indices, positions)

    def log_normalizers(self, logits: Tensor) -> Tensor:
        return normalizers.log_normalizers(self._steady(logits))

    def top_drafts(
        self,
        logits: Tensor,
        table: SamplingTable,
        req_indices: Tensor,
        positions: Tensor,
        token_ids: Tensor | None,
        count: int,
    ) -> tuple[Tensor, Tensor]:
        return drafting.top_drafts(self._steady(logits), table, req_indices, positions, token_ids, count)

    def _steady(self, logits: Tensor) -> Tensor:
        """The alignment of rows decides how threads share one, and so the order of its sums."""
        if self.deterministic and logits.stride(0) != logits.shape[1]:
            return logits.clone(memory_format=torch.contiguous_format)
        return logits

    pages = staticmethod(plain_pages)
    lay_out = staticmethod(sequences.lay_out)
    advance = staticmethod(sequences.advance)
    append_accepted = staticmethod(sequences.append_accepted)
    add_low_rank = staticmethod(low_rank.add_low_rank)
    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    silu_mul = staticmethod(elementwise.silu_mul)
    gelu_mul = staticmethod(elementwise.gelu_mul)
    relu2 = staticmethod(elementwise.relu2)
    mul_gates = staticmethod(elementwise.mul_gates)
    add_and_scale = staticmethod(elementwise.add_and_scale)
    sum_squares = staticmethod(elementwise.sum_squares)
    norm_by = staticmethod(elementwise.norm_by)
    route = staticmethod(choosing.route)
    rotate_and_store = staticmethod(kv.rotate_and_store)
    rotate_and_store_latent = staticmethod(latent_kv.rotate_and_store)
    linear_by_head = staticmethod(head_matmul.linear_by_head)
    linear_attention = staticmethod(linear_attention.linear_attention)
    short_conv = staticmethod(causal_conv.short_conv)
    grow_trees = staticmethod(growing.grow_trees)
    fill_trees = staticmethod(growing.fill_trees)
    accept = staticmethod(trees.accept)
    compact_kv = staticmethod(kv.compact_kv)
    commit_states = staticmethod(state_commit.commit_states)
