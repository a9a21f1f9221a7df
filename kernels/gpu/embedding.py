"""Token embeddings, from a table that may be one shard of the vocabulary."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Matrix, Scales
from .block_packing import packing_of
from .block_tiles import unpack_tile
from .tuning import Tuning
from .widening import readable, widen

_TILE = 1024


def embed(tokens: Tensor, table: Matrix, first: int, tuning: Tuning) -> Tensor:
    scales = table.scales
    out = table.data.new_empty(len(tokens), table.inputs, dtype=table.data.dtype if scales is None else scales.dtype)
    if packing := packing_of(scales, table.outputs, table.inputs):
        _embed_blocks[len(tokens), packing.tiles](
            tokens, table.data, out, first, WIDTH=table.inputs, PACKING=packing, num_warps=1, enable_fp_fusion=False
        )
        return out
    assert scales is None or isinstance(scales, Scales)
    _embed[len(tokens), triton.cdiv(table.inputs, _TILE)](
        tokens,
        readable(table.data, tuning),
        None if scales is None else scales.data,
        out,
        first,
        table.outputs,
        WIDTH=table.inputs,
        GROUP=table.inputs if scales is None else scales.group,
        TILE=_TILE,
    )
    return out


@triton.jit(do_not_specialize=["tokens", "first", "count"])
def _embed(
    tokens: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first: tl.int32,
    count: tl.int32,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    index = tl.load(tokens + row).to(tl.int64) - first
    held = (index >= 0) & (index < count)
    inside = columns < tl.where(held, WIDTH, 0)
    values = tl.load(table + index * WIDTH + columns, inside, other=0.0)
    if scales is not None:
        groups = index * ((WIDTH + GROUP - 1) // GROUP) + columns // GROUP
        values = widen(values, tl.float32) * tl.load(scales + groups, inside, other=0.0)
    tl.store(out + row * WIDTH + columns, values, columns < WIDTH)


@triton.jit(do_not_specialize=["tokens", "first"])
def _embed_blocks(
    tokens: tl.tensor, table: tl.tensor, out: tl.tensor, first: tl.int32, WIDTH: tl.constexpr, PACKING: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    depth = tl.program_id(1) * PACKING.depth
    index = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64) - first
    held = (index >= 0) & (index < PACKING.outputs)
    values = unpack_tile(table, tl.where(held, index, 0), depth, PACKING, tl.float32)
    columns = depth + tl.arange(0, PACKING.depth)[None, :]
    tl.store(out + row * WIDTH + columns, tl.where(held[:, None], values, 0.0), columns < WIDTH)
