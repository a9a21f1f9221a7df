"""The experts' MLPs, as grouped products over the (row, choice) pairs of a batch.

The pairs are listed by expert, and each expert's part of the list is cut into blocks. A program multiplies one block
by some columns of its expert. The host never learns the counts: a grid has room for the most blocks that there can
be, and the programs left over return at once. Each pair has its own row of results, so the last sum has a fixed order.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import SWIGLU_ALPHA, BlockScales, Experts, Scales
from .block_packing import packing_of, stages_within
from .elementwise import gelu, squared_relu
from .tuning import Tuning
from .weights import add_tile_product, depth_within, scale_data, scale_group, scale_outputs
from .widening import readable

_SORT_TILE = 2048
_SUM_TILE = 1024
_STAGES = 4
_SWIGLU_ALPHA = tl.constexpr(SWIGLU_ALPHA)


@dataclass(frozen=True, slots=True)
class Tiling:
    pairs: int
    gated_columns: int  # of the gate, and as many of up
    down_columns: int
    depth: int


# A few rows are bound by memory, and need many programs to keep it busy. More rows reuse a larger tile.
_NARROW = Tiling(16, 32, 32, 128)
_WIDE = Tiling(64, 64, 128, 64)
_NARROW_LIKE_WIDE = Tiling(16, 64, 64, 64)  # the same depth and kind of instruction, and so the same bits
_FLOAT32 = Tiling(16, 32, 32, 32)  # with no tensor cores, a larger tile spills registers


def mix_experts(
    x: Tensor, ids: Tensor, weights: Tensor, experts: Experts, first: int, tuning: Tuning, deterministic: bool
) -> Tensor:
    rows, top_k = ids.shape
    pairs = ids.numel()
    count = experts.count
    order = ids.new_empty(pairs)
    starts = ids.new_empty(count + 1)
    _sort_pairs[(count,)](ids, order, starts, pairs, first, TILE=_SORT_TILE, num_warps=8)

    in_blocks = isinstance(experts.down_scales, BlockScales)
    narrow = _NARROW_LIKE_WIDE if deterministic or in_blocks else _NARROW
    tiling = _FLOAT32 if x.dtype == torch.float32 else narrow if rows <= _NARROW.pairs else _WIDE
    most_blocks = (pairs + min(pairs, count) * (tiling.pairs - 1)) // tiling.pairs

    def product(
        source: Tensor, stack: Tensor, scales: Scales | BlockScales | None, outputs: int, columns: int, inward: bool
    ) -> Tensor:
        gated = inward and experts.is_gated
        out = x.new_empty(pairs, outputs)
        inputs = source.shape[1]
        group = scale_group(scales, inputs)
        packing = packing_of(scales, count * (2 * outputs if gated else outputs), inputs)
        _grouped_product[(most_blocks * triton.cdiv(outputs, columns),)](
            source,
            readable(stack, tuning),
            scale_data(scales),
            experts.gate_up_bias if inward else experts.down_bias,
            out,
            order,
            starts,
            EXPERTS=count,
            OUTPUTS=outputs,
            INPUTS=inputs,
            GROUP=group,
            PACKING=packing,
            PAIRS_PER_ROW=top_k if inward else 1,
            GATED=gated,
            ACTIVATION=experts.activation if inward else "",
            LIMIT=experts.limit,
            EXPERT_TILE=triton.next_power_of_2(count),
            PAIR_TILE=tiling.pairs,
            COLUMN_TILE=columns,
            DEPTH_TILE=packing.depth if packing else depth_within(group, tiling.depth),
            num_warps=4,
            num_stages=stages_within(packing, 2 * columns if gated else columns, tiling.pairs, _STAGES, tuning),
            enable_fp_fusion=not deterministic,
        )
        return out

    activations = product(x, experts.gate_up, experts.gate_up_scales, experts.inner, tiling.gated_columns, inward=True)
    results = product(activations, experts.down, experts.down_scales, experts.hidden, tiling.down_columns, inward=False)
    out = torch.empty_like(x)
    _sum_choices[rows, triton.cdiv(experts.hidden, _SUM_TILE)](
        results,
        ids,
        weights,
        experts.output_scales,
        out,
        first,
        EXPERTS=count,
        TOP_K=top_k,
        WIDTH=experts.hidden,
        TILE=_SUM_TILE,
    )
    return out


@triton.jit(do_not_specialize=["ids", "pair_count", "first"])
def _sort_pairs(
    ids: tl.tensor, order: tl.tensor, starts: tl.tensor, pair_count: tl.int32, first: tl.int32, TILE: tl.constexpr
) -> None:
    """Lists one expert's pairs. It counts those of the experts before it, and so waits for no other program."""
    expert = tl.program_id(0)
    earlier = tl.zeros([TILE], tl.int32)
    for start in range(0, pair_count, TILE):
        pairs = start + tl.arange(0, TILE)
        local = tl.load(ids + pairs, pairs < pair_count, other=-1) - first
        earlier += ((local >= 0) & (local < expert)).to(tl.int32)
    place = tl.sum(earlier)
    tl.store(starts + expert, place)
    for start in range(0, pair_count, TILE):
        pairs = start + tl.arange(0, TILE)
        mine = tl.load(ids + pairs, pairs < pair_count, other=-1) == first + expert
        tl.store(order + place + tl.cumsum(mine.to(tl.int32)) - 1, pairs, mine)
        place += tl.sum(mine.to(tl.int32))
    tl.store(starts + expert + 1, place, expert + 1 == tl.num_programs(0))


@triton.jit
def _grouped_product(
    x: tl.tensor,
    stack: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    starts: tl.tensor,
    EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PACKING: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    LIMIT: tl.constexpr,
    EXPERT_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    COLUMN_TILE: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
) -> None:
    """out[pair] = its expert's matrix times x[pair // PAIRS_PER_ROW]. If GATED, the activation of two products."""
    experts = tl.arange(0, EXPERT_TILE)
    sizes = tl.load(starts + experts + 1, experts < EXPERTS, other=0)
    sizes -= tl.load(starts + experts, experts < EXPERTS, other=0)
    programs = tl.cdiv(sizes, PAIR_TILE) * ((OUTPUTS + COLUMN_TILE - 1) // COLUMN_TILE)
    passed = tl.cumsum(programs) <= tl.program_id(0)
    expert = tl.sum(passed.to(tl.int32))
    if expert >= EXPERTS:
        return

    # Neighbouring programs take the same columns for different blocks, so all but one find the weights in L2.
    index = tl.program_id(0) - tl.sum(tl.where(passed, programs, 0))
    start = tl.load(starts + expert)
    end = tl.load(starts + expert + 1)
    blocks = tl.cdiv(end - start, PAIR_TILE)
    places = start + index % blocks * PAIR_TILE + tl.arange(0, PAIR_TILE)
    columns = index // blocks * COLUMN_TILE + tl.arange(0, COLUMN_TILE)
    pairs = tl.load(order + places, places < end, other=0).to(tl.int64)[None, :]
    in_block = (places < end)[None, :]
    # Rows of the whole stack. Spare columns repeat the last one, so the weights need no mask.
    read = expert.to(tl.int64) * (2 * OUTPUTS if GATED else OUTPUTS) + tl.minimum(columns, OUTPUTS - 1)

    RAGGED: tl.constexpr = INPUTS % DEPTH_TILE != 0
    total = tl.zeros([COLUMN_TILE, PAIR_TILE], tl.float32)
    up = tl.zeros([COLUMN_TILE, PAIR_TILE], tl.float32)
    for depth in range(0, INPUTS, DEPTH_TILE):
        depths = depth + tl.arange(0, DEPTH_TILE)[:, None]
        source = tl.load(x + pairs // PAIRS_PER_ROW * INPUTS + depths, in_block & (depths < INPUTS), other=0.0)
        total = add_tile_product(total, stack, scales, read, depth, source, INPUTS, GROUP, PACKING, RAGGED)
        if GATED:
            up = add_tile_product(up, stack, scales, read + OUTPUTS, depth, source, INPUTS, GROUP, PACKING, RAGGED)
    total = scale_outputs(total, scales, read[:, None], GROUP)
    if bias is not None:
        total += tl.load(bias + read[:, None])
    if ACTIVATION == "relu2":
        total = squared_relu(total)
    if GATED:
        up = scale_outputs(up, scales, read[:, None] + OUTPUTS, GROUP)
        if bias is not None:
            up += tl.load(bias + read[:, None] + OUTPUTS)
        if ACTIVATION == "clamped_swiglu":
            total = tl.where(total > LIMIT, LIMIT, total)
            up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
            total = total * tl.sigmoid(total * _SWIGLU_ALPHA) * (up + 1)
        elif ACTIVATION == "gelu":
            total = gelu(total) * up
        else:
            total = total * tl.sigmoid(total) * up
    tl.store(out + pairs * OUTPUTS + columns[:, None], total, in_block & (columns < OUTPUTS)[:, None])


@triton.jit(do_not_specialize=["ids", "weights", "first"])
def _sum_choices(
    results: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    first: tl.int32,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = row * TOP_K + choice
        local = tl.load(ids + pair) - first
        held = (local >= 0) & (local < EXPERTS)  # nothing was written for any other pair
        result = tl.load(results + pair * WIDTH + columns, columns < tl.where(held, WIDTH, 0), other=0.0)
        weight = tl.load(weights + pair, held, other=0.0)
        if scales is not None:
            weight *= tl.load(scales + local, held, other=0.0)
        total += weight * result.to(tl.float32)
    tl.store(out + row * WIDTH + columns, total, columns < WIDTH)
