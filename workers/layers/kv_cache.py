"""The stores that block ids point into: the model's KV, a drafter's, and a head's hidden states."""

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
    in_window_pool: bool = False  # its block ids are those of the sliding-window layers' own pool


class ModelCache:
    """All that a model keeps of its sequences on the device: a group for each distinct spec."""

    def __init__(
        self,
        specs: Mapping[str, AttentionSpec],
        loader: WeightLoader,
        num_blocks: int,
        block_size: int,
        num_window_blocks: int = 0,
    ) -> None:
        """With `num_window_blocks`, the groups that have a window get so many, under a block table of their own."""
        self._ops = loader.ops
        self.dtype = loader.dtype
        self.groups: dict[AttentionSpec, KVCache] = {}
        self.layers: dict[str, tuple[KVCache, int]] = {}  # each layer's group, and its index there
        self.pools: list[Pool] = []

        names_by_spec = defaultdict(list)
        for name, spec in specs.items():
            names_by_spec[spec].append(name)
        tp = loader.mesh.tp
        for spec, names in names_by_spec.items():
            _, heads = shard_heads(spec.num_kv_heads, spec.num_kv_heads, tp.rank, tp.size)
            dtype = getattr(torch, spec.dtype)
            shape = KVShape(len(names), len(heads), spec.head_dim, block_size, dtype, heads.start, loader.kv_dtype)
            in_window_pool = bool(spec.window and num_window_blocks)
            group = self._ops.allocate_kv(shape, num_window_blocks if in_window_pool else num_blocks)
            self.groups[spec] = group
            self.layers |= {name: (group, index) for index, name in enumerate(names)}
            self.pools.append(Pool(self._ops.pages(group), heads.start, in_window_pool))

    @property
    def window_block_bytes(self) -> int:
        """The part of a block that is in layers with a window."""
        return sum(pool.pages[:, 0].nbytes for spec, pool in zip(self.groups, self.pools, strict=True) if spec.window)

    def commit(self, trees: Trees, paths: Tensor, window_trees: Trees | None) -> None:
        """Keeps only each tree's accepted path. `window_trees` have the slots of the window pool, if there is one."""
        for spec, group in self.groups.items():
            self._ops.compact_kv(group, window_trees if window_trees and spec.window else trees, paths)
