"""The stores that share the KV pool's block ids: the model's KV, a drafter's, and a head's hidden states."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import KVCache, KVShape, Trees
from ...parallel.layout import shard_heads
from ..core.cache_spec import AttentionSpec
from .weight_loader import WeightLoader


class Pool(NamedTuple):
    pages: Tensor  # a view as [planes, blocks, heads, ...]. What every rank holds whole counts as one head.
    first_head: int = 0


class ModelCache:
    """All that a model keeps of its sequences on the device: a group for each distinct spec, under one block table."""

    def __init__(
        self, specs: Mapping[str, AttentionSpec], loader: WeightLoader, num_blocks: int, block_size: int
    ) -> None:
        self._ops = loader.ops
        self.dtype = loader.dtype
        self.groups: dict[AttentionSpec, KVCache] = {}
        self.layers: dict[str, tuple[KVCache, int]] = {}  # each layer's group, and its index there

        names_by_spec = defaultdict(list)
        for name, spec in specs.items():
            names_by_spec[spec].append(name)
        tp = loader.mesh.tp
        for spec, names in names_by_spec.items():
            _, heads = shard_heads(spec.num_kv_heads, spec.num_kv_heads, tp.rank, tp.size)
            shape = KVShape(len(names), len(heads), spec.head_dim, block_size, getattr(torch, spec.dtype), heads.start)
            group = self.groups[spec] = self._ops.allocate_kv(shape, num_blocks)
            self.layers |= {name: (group, index) for index, name in enumerate(names)}
        self.pools = [Pool(self._ops.pages(group), group.shape.first_head) for group in self.groups.values()]

    def commit(self, trees: Trees, paths: Tensor) -> None:
        """Keeps only each tree's accepted path."""
        for group in self.groups.values():
            self._ops.compact_kv(group, trees, paths)
