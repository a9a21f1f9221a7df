"""The matrix product for quantized weights and for deterministic mode.

An output is summed in an order that the weight alone decides: its inputs are cut into parts, each part is summed
tile by tile, and the parts are added first to last. With few rows each part has a program of its own, to fill the
GPU, and a second launch adds them. With many rows one program makes the same additions in its registers.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import BlockScales, Matrix
from .block_packing import packing_of, stages_within
from .chaining import await_previous, chained
from .rounding import round_rows
from .tuning import ProductTile, Tuning
from .weights import add_tile_product, depth_within, scale_data, scale_group, scale_outputs
from .widening import readable

_FLOAT32_TILE = ProductTile(16, 32, warps=4, stages=3)  # with no tensor cores, a larger tile spills registers
_FLOAT32_DEPTH = 32
_QUANTIZED_DEPTH = 128  # a cache line of each row
_LEAST_PART_DEPTH = 512  # a shorter part would spend its time filling the pipeline
_SUM_TILE = 512
_LEAST_FP8_DEPTH = 32  # of a product on the tensor cores
_BAND = tl.constexpr(8)  # tiles of rows that pass over the weights together, sharing them in L2


@dataclass(frozen=True, slots=True)
class Reduction:
    """The order of a weight's sums."""

    depth: int
    part_depth: int
    parts: int


def plan_reduction(weight: Matrix, dtype: torch.dtype, tuning: Tuning) -> Reduction:
    if packing := packing_of(weight.scales, weight.outputs, weight.inputs):
        depth = packing.depth
        programs_to_fill_gpu = 4 * tuning.processors  # some unpack while others wait for their products
    else:
        depth = tuning.product_depth if weight.scales is None else _QUANTIZED_DEPTH
        depth = _FLOAT32_DEPTH if dtype == torch.float32 else depth
        depth = depth_within(scale_group(weight.scales, weight.inputs), depth)
        programs_to_fill_gpu = 2 * tuning.processors
    parts_to_fill_gpu = programs_to_fill_gpu // triton.cdiv(weight.outputs, tuning.few_rows.outputs)
    parts = max(1, min(parts_to_fill_gpu, weight.inputs // _LEAST_PART_DEPTH))
    part_depth = triton.cdiv(weight.inputs, parts * depth) * depth
    return Reduction(depth, part_depth, triton.cdiv(weight.inputs, part_depth))


def linear(x: Tensor, weight: Matrix, bias: Tensor | None, tuning: Tuning) -> Tensor:
    rows = len(x)
    group = scale_group(weight.scales, weight.inputs)
    packing = packing_of(weight.scales, weight.outputs, weight.inputs)
    reduction = plan_reduction(weight, x.dtype, tuning)
    tile = _pick_tile(x, weight, tuning)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(weight.outputs, tile.outputs)
    programs = reduction.parts if tiles < tuning.processors else 1
    out = x.new_empty(rows, weight.outputs)
    part_sums = x.new_empty(programs if programs > 1 else 0, rows, weight.outputs, dtype=torch.float32)
    x = x.contiguous()
    row_scales = None
    is_fp8 = weight.data.dtype == torch.float8_e4m3fn and x.dtype != torch.float32
    if is_fp8 and tuning.converts_float8 and reduction.depth >= _LEAST_FP8_DEPTH:
        x, row_scales = round_rows(x)
    common = {
        "row_scales": row_scales,
        "scales": scale_data(weight.scales),
        "bias": bias,
        "out": out,
        "part_sums": part_sums,
        "row_count": rows,
        "OUTPUTS": weight.outputs,
        "GROUP": group,
        "PARTS": reduction.parts,
        "enable_fp_fusion": False,  # or the two kernels might round the scale and the bias differently
        **chained(x.device),
    }
    _dense_product[tiles, programs](
        x,
        readable(weight.data, tuning),
        **common,
        INPUTS=weight.inputs,
        PACKING=packing,
        PART_DEPTH=reduction.part_depth,
        DEPTH_TILE=reduction.depth,
        ROW_TILE=tile.rows,
        OUTPUT_TILE=tile.outputs,
        num_warps=tile.warps,
        num_stages=stages_within(packing, tile.outputs, tile.rows, tile.stages, tuning),
    )
    if programs > 1:
        _add_parts[rows, triton.cdiv(weight.outputs, _SUM_TILE)](**common, TILE=_SUM_TILE)
    return out


def _pick_tile(x: Tensor, weight: Matrix, tuning: Tuning) -> ProductTile:
    if x.dtype == torch.float32:
        return _FLOAT32_TILE
    if isinstance(weight.scales, BlockScales) and len(x) <= tuning.fewest_rows.rows:
        return tuning.fewest_rows
    if len(x) <= tuning.few_rows.rows:
        return tuning.few_rows
    # Groups of scales need a third set of sums, and the largest tile has registers for two.
    grouped = scale_group(weight.scales, weight.inputs) > 0
    return tuning.some_rows if grouped or len(x) <= tuning.many_rows.rows else tuning.many_rows


@triton.jit(do_not_specialize=["row_count"])
def _dense_product(
    x: tl.tensor,
    matrix: tl.tensor,
    row_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    row_count: tl.int32,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    PART_DEPTH: tl.constexpr,
    DEPTH_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """A tile of the result, held as [outputs, rows], for one part or for all of them."""
    await_previous(CHAINED)
    RAGGED: tl.constexpr = PARTS * PART_DEPTH != INPUTS
    BAND_PROGRAMS: tl.constexpr = (OUTPUTS + OUTPUT_TILE - 1) // OUTPUT_TILE * _BAND
    first_tile = tl.program_id(0) // BAND_PROGRAMS * _BAND
    in_band = tl.program_id(0) % BAND_PROGRAMS
    band = tl.minimum(tl.cdiv(row_count, ROW_TILE) - first_tile, _BAND)
    rows = (first_tile + in_band % band).to(tl.int64) * ROW_TILE + tl.arange(0, ROW_TILE)[None, :]
    outputs = (in_band // band).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    read = tl.minimum(outputs, OUTPUTS - 1)  # spare outputs repeat the last one, so the weights need no mask

    total = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
    for part in range(tl.program_id(1), PARTS, tl.num_programs(1)):
        part_sum = tl.zeros([OUTPUT_TILE, ROW_TILE], tl.float32)
        for step in range(PART_DEPTH // DEPTH_TILE):
            depth = part * PART_DEPTH + step * DEPTH_TILE
            depths = depth + tl.arange(0, DEPTH_TILE)[:, None]
            inside = (rows < row_count) & (depths < INPUTS) if RAGGED else rows < row_count
            columns = tl.load(x + rows * INPUTS + depths, inside, other=0.0)
            part_sum = add_tile_product(part_sum, matrix, scales, read, depth, columns, INPUTS, GROUP, PACKING, RAGGED)
        total = total + part_sum if PARTS > 1 else part_sum

    offsets = rows * OUTPUTS + outputs[:, None]
    wanted = (rows < row_count) & (outputs[:, None] < OUTPUTS)
    if tl.num_programs(1) == 1:
        if row_scales is not None:
            total *= tl.load(row_scales + rows, rows < row_count, other=1.0)
        tl.store(out + offsets, _finish(total, scales, bias, read[:, None], GROUP), wanted)
    elif PARTS > 1:
        tl.store(part_sums + tl.program_id(1).to(tl.int64) * row_count * OUTPUTS + offsets, total, wanted)


@triton.jit(do_not_specialize=["row_count"])
def _add_parts(
    row_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    part_sums: tl.tensor,
    row_count: tl.int32,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    PARTS: tl.constexpr,
    TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    await_previous(CHAINED)
    row = tl.program_id(0).to(tl.int64)
    outputs = tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros([TILE], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(part_sums + (part * row_count + row) * OUTPUTS + outputs, outputs < OUTPUTS, other=0.0)
    if row_scales is not None:
        total *= tl.load(row_scales + row)
    total = _finish(total, scales, bias, tl.minimum(outputs, OUTPUTS - 1), GROUP)
    tl.store(out + row * OUTPUTS + outputs, total, outputs < OUTPUTS)


@triton.jit
def _finish(total: tl.tensor, scales: tl.tensor, bias: tl.tensor, outputs: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    total = scale_outputs(total, scales, outputs, GROUP)
    if bias is not None:
        total += tl.load(bias + outputs)
    return total
