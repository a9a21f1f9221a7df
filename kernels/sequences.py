"""Reads and updates the sequences' tables, in plain torch. A GPU runs these too, inside its graphs or behind them."""

import torch
from torch import Tensor

from .interface import RowPlan, SequenceTables


def slots_of(blocks: Tensor, block_size: int, req_indices: Tensor, indices: Tensor) -> Tensor:
    return blocks[req_indices, indices // block_size] * block_size + indices % block_size


def lay_out(plan: RowPlan, tables: SequenceTables) -> tuple[Tensor, Tensor, Tensor]:
    drafted, parents, depths, _ = plan.nodes
    req_indices, offsets, known_offsets = plan.rows
    first = tables.lengths[req_indices]
    indices = first + offsets
    tokens = torch.where(drafted < 0, tables.tokens[req_indices, indices], drafted)
    positions = first + known_offsets + depths
    slots = slots_of(tables.blocks, tables.block_size, req_indices, indices)
    rows = torch.stack([tokens, positions, slots, req_indices, parents + 1, positions + 1])
    owners, num_new_tokens = plan.segments
    kv_starts = tables.lengths[owners]
    segments = torch.stack([owners, kv_starts, kv_starts + num_new_tokens])
    return rows.int(), segments.int(), plan.starts.int()


def advance(tables: SequenceTables, req_indices: Tensor, counts: Tensor) -> None:
    tables.lengths.index_add_(0, req_indices, counts.int())


def append_accepted(
    tables: SequenceTables, req_indices: Tensor, positions: Tensor, roots: Tensor, tokens: Tensor, paths: Tensor
) -> Tensor:
    accepted_rows = roots + paths.clamp(min=0)
    tables.tokens[req_indices, positions[accepted_rows]] = tokens[accepted_rows].clamp(min=0)
    tables.lengths.index_add_(0, req_indices, paths.clamp(0, 1))
    return accepted_rows
