"""The stores that share the KV pool's block ids: the model's KV, a drafter's, and a head's hidden states."""

from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import KVShape, Ops, Trees


class Pool(NamedTuple):
    pages: Tensor  # a view as [planes, blocks, heads, ...]. What every rank holds whole counts as one head.
    first_head: int = 0


class ModelCache:
    """All that a model keeps of its sequences on the device."""

    def __init__(self, ops: Ops, shape: KVShape, num_blocks: int) -> None:
        self._ops = ops
        self.kv = ops.allocate_kv(shape, num_blocks)
        self.dtype = shape.dtype
        self.pools = [Pool(ops.pages(self.kv), shape.first_head)]

    def commit(self, trees: Trees, paths: Tensor) -> None:
        """Keeps only each tree's accepted path."""
        self._ops.compact_kv(self.kv, trees, paths)
