"""The `Ops` protocol on a GPU: cuBLAS for the matrices, Triton for everything else.

A kernel is compiled once per model. What changes from step to step is listed in its `do_not_specialize`: counts,
and the index tensors, which are slices of one buffer and so change their alignment.
"""

import torch
from torch import Tensor
from torch.nn import functional

from ..interface import KVCache, KVShape, Matrix
from . import attention, elementwise, kv, normalizers, sampling, trees


class TritonOps:
    """Activations have the weights' dtype and sums are float32.

    The cache is [layers, key or value, slots, heads, head_dim].
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)  # Triton launches on the current device, wherever its arguments live

    def prepare_matrix(self, weight: Tensor) -> Matrix:
        return Matrix(weight.to(self.device, copy=True, memory_format=torch.contiguous_format), *weight.shape)

    def allocate_kv(self, shape: KVShape, blocks: int) -> KVCache:
        size = (shape.layers, 2, blocks * shape.block_size, shape.heads, shape.head_dim)
        return KVCache(torch.empty(size, dtype=shape.dtype, device=self.device), shape)

    def embed(self, tokens: Tensor, table: Matrix) -> Tensor:
        return functional.embedding(tokens, table.data)

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight.data, None if bias is None else bias.to(x.dtype))

    add_rms_norm = staticmethod(elementwise.add_rms_norm)
    silu_mul = staticmethod(elementwise.silu_mul)
    rotate_and_store = staticmethod(kv.rotate_and_store)
    attend = staticmethod(attention.attend)
    sample = staticmethod(sampling.sample)
    log_normalizers = staticmethod(normalizers.log_normalizers)
    accept = staticmethod(trees.accept)
    compact_kv = staticmethod(kv.compact_kv)
