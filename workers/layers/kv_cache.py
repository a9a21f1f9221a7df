"""The stores that share the KV pool's block ids: the model's KV, a drafter's, and a head's hidden states."""

from typing import NamedTuple

from torch import Tensor

from ...kernels.interface import KVCache, Ops


class Pool(NamedTuple):
    pages: Tensor  # a view as [planes, blocks, heads, ...]. What every rank holds whole counts as one head.
    first_head: int = 0


def pool_of(ops: Ops, cache: KVCache) -> Pool:
    return Pool(ops.pages(cache), cache.shape.first_head)
