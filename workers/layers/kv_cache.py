"""The stores that block ids point into: the model's KV and recurrent states, a drafter's KV, and hidden states."""

from collections import defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.interface import KVCache, KVShape, Trees
from ...kernels.states import StateCache, StateShape, StateTables
from ...parallel.group import Group
from ...parallel.layout import shard_heads
from ..core.cache_spec import AttentionSpec, CacheSpec, StateSpec
from .weight_loader import WeightLoader


class PoolKind(Enum):
    """Whose ids a pool's blocks have."""

    MAIN = auto()
    WINDOW = auto()  # those of the sliding-window layers' own pool
    STATE = auto()  # a block is a slot, with one sequence's recurrent state


class Pool(NamedTuple):
    pages: Tensor  # a view as [planes, blocks, heads, ...]. What every rank holds whole counts as one head.
    first_head: int = 0
    kind: PoolKind = PoolKind.MAIN


class ModelCache:
    """All that a model keeps of its sequences on the device: a group for each distinct spec."""

    def __init__(
        self,
        specs: Mapping[str, CacheSpec],
        loader: WeightLoader,
        num_blocks: int,
        block_size: int,
        num_window_blocks: int = 0,
        num_state_slots: int = 0,
        num_nodes: int = 0,
    ) -> None:
        """With `num_window_blocks`, the groups that have a window get so many, under a block table of their own.

        Recurrent layers get `num_state_slots`, and records for a pass with up to `num_nodes` draft nodes.
        """
        self._ops = loader.ops
        self.dtype = loader.dtype
        self.num_blocks = num_blocks
        self.groups: dict[AttentionSpec, KVCache] = {}
        self.layers: dict[str, tuple[KVCache, int]] = {}  # each layer's group, and its index there
        self.state_groups: list[StateCache] = []
        self.state_layers: dict[str, tuple[StateCache, int]] = {}
        self.pools: list[Pool] = []
        self.window_block_bytes = 0  # the part of a block that is in layers with a window

        names_by_spec = defaultdict(list)
        for name, spec in specs.items():
            names_by_spec[spec].append(name)
        tp = loader.mesh.tp
        for spec, names in names_by_spec.items():
            heads = local_heads(spec, tp)
            if isinstance(spec, StateSpec):
                states = self._ops.allocate_states(
                    state_shape(spec, len(names), len(heads)), num_state_slots, num_nodes
                )
                self.state_groups.append(states)
                self.state_layers |= {name: (states, index) for index, name in enumerate(names)}
                self.pools.append(Pool(states.states, heads.start, PoolKind.STATE))
                continue
            dtype = getattr(torch, spec.dtype)
            sizes = len(names), len(heads), spec.head_dim, block_size
            shape = KVShape(*sizes, dtype, heads.start, loader.kv_dtype, spec.latent_dim)
            kind = PoolKind.WINDOW if spec.window and num_window_blocks else PoolKind.MAIN
            group = self._ops.allocate_kv(shape, num_window_blocks if kind is PoolKind.WINDOW else num_blocks)
            self.groups[spec] = group
            self.layers |= {name: (group, index) for index, name in enumerate(names)}
            self.pools.append(Pool(self._ops.pages(group), heads.start, kind))
            if spec.window:
                self.window_block_bytes += self.pools[-1].pages[:, 0].nbytes

    def compact_kv(self, trees: Trees, paths: Tensor, window_trees: Trees | None) -> None:
        """Keeps only each tree's accepted path. `window_trees` have the slots of the window pool, if there is one."""
        for spec, group in self.groups.items():
            self._ops.compact_kv(group, window_trees if window_trees and spec.window else trees, paths)

    def commit_states(
        self, tables: StateTables, trees: Trees, paths: Tensor, req_indices: Tensor, lengths: Tensor
    ) -> None:
        """As `Ops.commit_states`."""
        for group in self.state_groups:
            self._ops.commit_states(group, tables, trees, paths, req_indices, lengths)


def local_heads(spec: CacheSpec, tp: Group) -> range:
    if isinstance(spec, StateSpec):
        return shard_heads(spec.num_kv_heads, spec.num_norm_groups or spec.num_kv_heads, tp.rank, tp.size)[0]
    return shard_heads(spec.num_kv_heads, spec.num_kv_heads, tp.rank, tp.size)[1]


def state_shape(spec: StateSpec, layers: int, heads: int) -> StateShape:
    return StateShape(layers, heads, spec.group, spec.key_dim, spec.value_dim, spec.conv_size)
