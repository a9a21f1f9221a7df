"""Reads and updates the sequences' tables. Once weights have swept the caches, torch takes a millisecond for this."""

import torch
from torch import Tensor, float32

from ..interface import RowPlan, SequenceTables
from .compiling import INT, INTS, LONGS, Pointer, kernel
from .pool import ThreadPool, addresses_of


class Sequences:
    def __init__(self, pool: ThreadPool) -> None:
        self._run = pool.run

    def lay_out(self, plan: RowPlan, tables: SequenceTables) -> tuple[Tensor, Tensor, Tensor]:
        num_rows = plan.rows.shape[1]
        num_segments = plan.segments.shape[1]
        rows = torch.empty(6, num_rows, dtype=torch.int32)
        segments = torch.empty(3, num_segments, dtype=torch.int32)
        starts = torch.empty(num_segments + 1, dtype=torch.int32)
        sources = addresses_of(plan.nodes, plan.rows, tables.tokens, tables.blocks, tables.lengths)
        sizes = num_rows, tables.blocks.shape[1], tables.block_size
        self._run(_lay_out_rows, float32, 1, rows.data_ptr(), *sources, *sizes)
        addresses = addresses_of(segments, starts, plan.segments, plan.starts, tables.lengths)
        self._run(_lay_out_segments, float32, 1, *addresses, num_segments)
        return rows, segments, starts

    def advance(self, tables: SequenceTables, req_indices: Tensor, counts: Tensor) -> None:
        self._run(_advance, float32, 1, *addresses_of(tables.lengths, req_indices, counts), len(counts))

    def append_accepted(
        self,
        tables: SequenceTables,
        req_indices: Tensor,
        positions: Tensor,
        roots: Tensor,
        tokens: Tensor,
        paths: Tensor,
    ) -> Tensor:
        out = torch.empty_like(paths)
        addresses = addresses_of(out, tables.tokens, tables.lengths, req_indices, positions, roots, tokens, paths)
        self._run(_append_accepted, float32, 1, *addresses, len(paths), tables.tokens.shape[1])
        return out


@kernel(INTS, LONGS, LONGS, INTS, INTS, INTS, INT, INT, INT)
def _lay_out_rows(_: int, arguments: Pointer) -> None:
    out, nodes, rows, tokens, blocks, lengths, count, table_width, block_size = arguments[0]
    for row in range(count):
        req_index = rows[row]
        index = lengths[req_index] + rows[count + row]
        position = lengths[req_index] + rows[2 * count + row] + nodes[2 * count + row]
        out[row] = tokens[req_index * table_width * block_size + index] if nodes[row] < 0 else nodes[row]
        out[count + row] = position
        out[2 * count + row] = blocks[req_index * table_width + index // block_size] * block_size + index % block_size
        out[3 * count + row] = req_index
        out[4 * count + row] = nodes[count + row] + 1
        out[5 * count + row] = position + 1


@kernel(INTS, INTS, LONGS, LONGS, INTS, INT)
def _lay_out_segments(_: int, arguments: Pointer) -> None:
    out, row_starts, segments, starts, lengths, count = arguments[0]
    for segment in range(count):
        length = lengths[segments[segment]]
        out[segment] = segments[segment]
        out[count + segment] = length
        out[2 * count + segment] = length + segments[count + segment]
    for segment in range(count + 1):
        row_starts[segment] = starts[segment]


@kernel(INTS, LONGS, LONGS, INT)
def _advance(_: int, arguments: Pointer) -> None:
    lengths, req_indices, counts, size = arguments[0]
    for index in range(size):
        lengths[req_indices[index]] += counts[index]


@kernel(*[INTS] * 8, INT, INT)
def _append_accepted(_: int, arguments: Pointer) -> None:
    out, known_tokens, lengths, req_indices, positions, roots, tokens, paths, count, table_width = arguments[0]
    for row in range(count):
        accepted = out[row] = roots[row] + max(paths[row], 0)
        known_tokens[req_indices[row] * table_width + positions[accepted]] = max(tokens[accepted], 0)
        if paths[row] > 0:
            lengths[req_indices[row]] += 1
