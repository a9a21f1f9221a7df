"""The arguments that both attention kernels take."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from ..interface import AttentionMetadata, KVCache, KVShape
from .attention_plan import Launch
from .tuning import Tuning
from .widening import readable

NO_WINDOW = 2**30

CHANGING_GRID = ["row_starts", "segments", "above", "up_to"]
CHANGING_INPUTS = [
    "positions",
    "last_keys",
    "ancestors",
    "tree_starts",
    "first_keys",
    "req_indices",
    "block_tables",
    "table_stride",
    "window",
]


def input_arguments(
    queries: Tensor,
    layout: AttentionMetadata,
    cache: KVCache,
    layer: int,
    window: int,
    scale: float,
    sinks: Tensor | None,
    tuning: Tuning,
) -> dict[str, Any]:
    keys, *values = readable(cache.data[layer].view(cache.shape.quantized or cache.shape.dtype), tuning)
    return {
        "queries": queries,
        "keys": keys,
        "values": values[0] if values else None,
        "positions": layout.positions,
        "last_keys": layout.positions if layout.last_keys is None else layout.last_keys,
        "ancestors": layout.ancestors,
        "tree_starts": layout.tree_starts,
        "first_keys": layout.first_keys,
        "sinks": sinks,
        "req_indices": layout.req_indices,
        "block_tables": layout.block_tables,
        "table_stride": layout.block_tables.stride(0),
        "window": window or NO_WINDOW,
        "SCALE": scale * math.log2(math.e),
        "BLOCK_SIZE": cache.shape.block_size,
    }


def grid_arguments(
    out: Tensor, layout: AttentionMetadata, shape: KVShape, group: int, launch: Launch
) -> dict[str, Any]:
    """What a launch shares with the one that merges its splits."""
    parts = launch.tiles * shape.heads * launch.tile.lanes * launch.splits if launch.splits > 1 else 0
    return {
        "out": out,
        "part_outputs": out.new_empty(parts, shape.value_dim, dtype=torch.float32),
        "part_peaks": out.new_empty(parts, dtype=torch.float32),
        "part_totals": out.new_empty(parts, dtype=torch.float32),
        "row_starts": layout.row_starts,
        "segments": len(layout.req_indices),
        "above": launch.above,
        "up_to": launch.up_to,
        "KV_HEADS": shape.heads,
        "GROUP": group,
        "HEAD_DIM": shape.value_dim,
        "DIM_TILE": max(16, triton.next_power_of_2(shape.value_dim)),
        "LANES": launch.tile.lanes,
    }
