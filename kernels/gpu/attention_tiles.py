"""What both attention kernels do with a tile of lanes, as functions for them to call. Peaks are in base 2."""

import math

import triton
import triton.language as tl

from .kv_pages import locate_slots
from .widening import widen

NO_PEAK = tl.constexpr(-1e30)  # finite, so that a lane that sees none of a tile stays clear of NaN

_LOG2_E = tl.constexpr(math.log2(math.e))
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def locate_tile(
    row_starts: tl.tensor,
    segments: tl.tensor,
    above: tl.tensor,
    up_to: tl.tensor,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's segment and its range of the batch's lanes, which is empty if it has no work.

    If there are as many tiles as segments, each has one. If not, segment s's tiles start at
    `its first lane // LANES + s`, which leaves room for every partial tile and can be searched with no table.
    """
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they start first
    one_each = tl.num_programs(0) == segments
    segment = tl.where(one_each, tile, 0)
    beyond = tl.where(one_each, tile, segments)
    while segment + 1 < beyond:
        middle = (segment + beyond) // 2
        started = tl.load(row_starts + middle) * GROUP // LANES + middle <= tile
        segment = tl.where(started, middle, segment)
        beyond = tl.where(started, beyond, middle)
    first = tl.load(row_starts + segment) * GROUP
    end = tl.load(row_starts + segment + 1) * GROUP
    ours = (end - first > above) & (end - first <= up_to)
    first += tl.where(one_each, 0, tile - (first // LANES + segment)) * LANES
    return segment, first, tl.where(ours, tl.minimum(end, first + LANES), first)


@triton.jit
def lane_offsets(lanes: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr) -> tl.tensor:
    rows = (lanes // GROUP).to(tl.int64)
    return ((rows * KV_HEADS + tl.program_id(1)) * GROUP + lanes % GROUP) * HEAD_DIM


@triton.jit
def first_part(lanes_in_tile: tl.tensor, splits: tl.tensor, KV_HEADS: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    """Parts are laid out as [tiles, KV heads, lanes, splits]."""
    return ((tl.program_id(0) * KV_HEADS + tl.program_id(1)) * LANES + lanes_in_tile) * splits


@triton.jit
def load_kv(
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    present: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    DIM_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TAIL: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor]:
    """A latent cache has no `values`. Its keys have TAIL more elements after those that are also the value."""
    blocks = tl.load(table + indices // BLOCK_SIZE, present, other=0)
    dims = tl.arange(0, DIM_TILE)[None, :]
    mask = present[:, None] & (dims < HEAD_DIM)
    key = _load_slots(keys, blocks, indices % BLOCK_SIZE, dims, mask, present, KV_HEADS, HEAD_DIM + TAIL, BLOCK_SIZE)
    if values is None:
        value = key
    else:
        value = _load_slots(values, blocks, indices % BLOCK_SIZE, dims, mask, present, KV_HEADS, HEAD_DIM, BLOCK_SIZE)
    return key, value


@triton.jit
def load_tails(
    keys: tl.tensor,
    table: tl.tensor,
    indices: tl.tensor,
    present: tl.tensor,
    HEAD_DIM: tl.constexpr,
    TAIL: tl.constexpr,
    TAIL_TILE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """What `load_kv` leaves of latent keys."""
    blocks = tl.load(table + indices // BLOCK_SIZE, present, other=0)
    dims = HEAD_DIM + tl.arange(0, TAIL_TILE)[None, :]
    mask = present[:, None] & (dims < HEAD_DIM + TAIL)
    return _load_slots(keys, blocks, indices % BLOCK_SIZE, dims, mask, present, 1, HEAD_DIM + TAIL, BLOCK_SIZE)


@triton.jit
def _load_slots(
    plane: tl.tensor,
    blocks: tl.tensor,
    offsets: tl.tensor,
    dims: tl.tensor,
    mask: tl.tensor,
    present: tl.tensor,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> tl.tensor:
    """Those of an 8-bit cache come as float32."""
    if plane.dtype.element_ty.primitive_bitwidth == 8:
        codes, scales = locate_slots(plane, blocks, offsets, tl.program_id(1), KV_HEADS, WIDTH, BLOCK_SIZE)
        levels = widen(tl.load(codes[:, None] + dims, mask, other=0.0), tl.float32)
        loaded = levels * tl.load(scales, present, other=0.0)[:, None]
    else:
        slots = blocks.to(tl.int64) * BLOCK_SIZE + offsets
        loaded = tl.load(plane + (slots[:, None] * KV_HEADS + tl.program_id(1)) * WIDTH + dims, mask, other=0.0)
    return loaded


@triton.jit
def start_softmax(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    position: tl.tensor,
    first_key: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TAIL: tl.constexpr = 0,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A row before the first key sees only itself. It gets that value here, so that no other row's product meets it."""
    alone = position < tl.where(tl.program_id(2) == 0, first_key, 0)
    _, value = load_kv(keys, values, table, position, alone, KV_HEADS, HEAD_DIM, query.shape[1], BLOCK_SIZE, TAIL)
    return tl.where(alone, 0.0, NO_PEAK), alone.to(tl.float32), value.to(tl.float32)


@triton.jit
def start_with_sinks(sinks: tl.tensor, lanes: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The peak and the total. Only the first split has the sink, so that it counts once."""
    scores = tl.load(sinks + tl.program_id(1) * GROUP + lanes % GROUP) * _LOG2_E
    is_first = (tl.program_id(2) == 0) & (lanes >= 0)
    return tl.where(is_first, scores, NO_PEAK), is_first.to(tl.float32)


@triton.jit
def empty_softmax(LANES: tl.constexpr, DIM_TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.full([LANES], NO_PEAK, tl.float32), tl.zeros([LANES], tl.float32), tl.zeros([LANES, DIM_TILE], tl.float32)


@triton.jit
def score_keys(query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.dot(query, tl.trans(key).to(query.dtype), input_precision="ieee")  # the precision binds only float32


@triton.jit
def score_drafts(query: tl.tensor, key: tl.tensor, value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Zero weight times NaN is NaN. So that a broken draft spoils only its descendants, move the NaN to its score."""
    finite = tl.abs(value.to(tl.float32)) < _INFINITY
    damage = tl.sum(tl.where(finite, 0.0, float("nan")), axis=1)
    return score_keys(query, key) + damage[None, :], tl.where(finite, value, 0.0).to(query.dtype)


@triton.jit
def absorb(
    peak: tl.tensor, total: tl.tensor, output: tl.tensor, scores: tl.tensor, value: tl.tensor, SCALE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax. It changes no bit of a lane whose scores are all -inf."""
    new_peak = tl.maximum(peak, tl.max(scores, axis=1) * SCALE)
    decay = tl.exp2(peak - new_peak)
    weights = tl.exp2(scores * SCALE - new_peak[:, None])
    output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, axis=1), output


@triton.jit
def store_softmax(
    targets: tl.tensor,
    part_outputs: tl.tensor,
    part_peaks: tl.tensor,
    part_totals: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    output: tl.tensor,
    live: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> None:
    """The result, or this split's part of it. A part whose total is 0 has no output."""
    dims = tl.arange(0, output.shape[1])[None, :]
    if tl.num_programs(2) == 1:
        tl.store(targets, output / total[:, None], live[:, None] & (dims < HEAD_DIM))
    else:
        parts = first_part(tl.arange(0, output.shape[0]), tl.num_programs(2), KV_HEADS, output.shape[0])
        parts += tl.program_id(2)
        tl.store(part_peaks + parts, peak, live)
        tl.store(part_totals + parts, total, live)
        written = (live & (total != 0))[:, None] & (dims < HEAD_DIM)
        tl.store(part_outputs + parts[:, None] * HEAD_DIM + dims, output, written)
