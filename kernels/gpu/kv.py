"""The two writers of the KV cache: new rows going in, and accepted draft nodes moving up."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata, KVCache, QKNorm, Trees
from .chaining import await_previous, chained
from .kv_pages import encode, locate_slots, scale_for

_HEAD_TILE = 16
_COPY_TILE = 1024


def rotate_and_store(
    qkv: Tensor,
    cos_sin: Tensor,
    norms: QKNorm | None,
    layout: AttentionMetadata,
    cache: KVCache,
    layer: int,
    store: bool = True,
) -> Tensor:
    shape = cache.shape
    rows = qkv.shape[0]
    heads = qkv.shape[1] // shape.head_dim
    kv_heads = shape.heads if store else 0
    query_heads = heads - 2 * kv_heads
    queries = qkv.new_empty(rows, query_heads * shape.head_dim)
    keys, values = cache.data[layer].view(torch.int8) if shape.quantized == torch.int8 else cache.data[layer]
    _rotate_and_store[rows, triton.cdiv(heads, _HEAD_TILE)](
        qkv,
        queries,
        keys,
        values,
        cos_sin,
        layout.positions,
        layout.slots,
        *((None, None, 0.0) if norms is None else (norms.query, norms.key, norms.eps)),
        QKV_STRIDE=qkv.stride(0),
        NORMS_VALUES=bool(norms and norms.norms_values),
        QUERY_HEADS=query_heads,
        KV_HEADS=kv_heads,
        HEAD_DIM=shape.head_dim,
        BLOCK_SIZE=shape.block_size,
        ROTARY_DIM=cos_sin.shape[1],
        HEAD_TILE=_HEAD_TILE,
        PAIR_TILE=triton.next_power_of_2(shape.head_dim // 2),
        **chained(qkv.device),
    )
    return queries


def compact_kv(cache: KVCache, trees: Trees, paths: Tensor) -> None:
    shape = cache.shape
    width = shape.heads * shape.head_dim
    grid = (len(trees.starts) - 1, shape.planes * shape.layers, triton.cdiv(width, _COPY_TILE))
    _compact_kv[grid](
        cache.data,
        cache.data.shape[2],
        trees.starts,
        trees.slots,
        paths,
        KV_HEADS=shape.heads,
        HEAD_DIM=shape.head_dim,
        BLOCK_SIZE=shape.block_size,
        ROW_SIZE=cache.data.stride(2),
        TILE=_COPY_TILE,
    )


@triton.jit(do_not_specialize=["positions", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    eps: tl.float32,
    QKV_STRIDE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    """One row's heads, of whichever kind, each held as the left and the right elements of its pairs.

    The elements past ROTARY_DIM are paired up too, and turn by an angle of 0.
    """
    await_previous(CHAINED)
    HALF: tl.constexpr = HEAD_DIM // 2
    TURNING: tl.constexpr = ROTARY_DIM // 2
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_TILE + tl.arange(0, HEAD_TILE)[:, None]
    key_heads = heads - QUERY_HEADS
    value_heads = key_heads - KV_HEADS
    pairs = tl.arange(0, PAIR_TILE)[None, :]
    in_half = pairs < HALF
    turns = pairs < TURNING
    lefts = pairs
    rights = pairs + HALF
    if ROTARY_DIM < HEAD_DIM:  # with tl.where, the compiler would not see that loads and stores can be vectors
        lefts += (~turns).to(tl.int32) * TURNING
        rights -= turns.to(tl.int32) * (HALF - TURNING)
    inside = (value_heads < KV_HEADS) & in_half
    is_query = key_heads < 0
    is_key = (key_heads >= 0) & (value_heads < 0)

    source = qkv + row * QKV_STRIDE + heads * HEAD_DIM
    left = tl.load(source + lefts, inside, other=0.0).to(tl.float32)
    right = tl.load(source + rights, inside, other=0.0).to(tl.float32)
    slot = tl.load(slots + row).to(tl.int64)
    is_value = (value_heads >= 0) & (value_heads < KV_HEADS)
    if query_norm is not None:
        scale = tl.rsqrt(tl.sum(left * left + right * right, axis=1) / HEAD_DIM + eps)[:, None]
        if not NORMS_VALUES:
            scale = tl.where(is_value, 1.0, scale)
        left *= scale
        right *= scale
    _store_heads(values, slot, value_heads, is_value, lefts, rights, left, right, KV_HEADS, HEAD_DIM, BLOCK_SIZE)

    if query_norm is not None:
        left *= _norm_weights(query_norm, key_norm, is_query, lefts, in_half)
        right *= _norm_weights(query_norm, key_norm, is_query, rights, in_half)

    angles = cos_sin + tl.load(positions + row).to(tl.int64) * ROTARY_DIM + pairs
    cos = tl.load(angles, turns, other=1.0)
    sin = tl.load(angles + TURNING, turns, other=0.0)
    left, right = left * cos - right * sin, right * cos + left * sin
    _store_halves(queries + (row * QUERY_HEADS + heads) * HEAD_DIM, lefts, rights, left, right, inside & is_query)
    _store_heads(keys, slot, key_heads, is_key, lefts, rights, left, right, KV_HEADS, HEAD_DIM, BLOCK_SIZE)


@triton.jit
def _norm_weights(
    query_norm: tl.tensor, key_norm: tl.tensor, is_query: tl.tensor, dims: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.where(is_query, tl.load(query_norm + dims, mask), tl.load(key_norm + dims, mask))


@triton.jit
def _store_heads(
    plane: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    wanted: tl.tensor,
    lefts: tl.tensor,
    rights: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Into one layer's keys or values."""
    STORED: tl.constexpr = plane.dtype.element_ty
    in_half = tl.arange(0, left.shape[1])[None, :] < HEAD_DIM // 2
    if STORED.primitive_bitwidth == 8:
        target, scales = locate_slots(
            plane, slot // BLOCK_SIZE, slot % BLOCK_SIZE, heads, KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )
        scale = scale_for(tl.where(in_half, left, 0.0), tl.where(in_half, right, 0.0), STORED)
        tl.store(scales, scale, wanted)
        left = encode(left, scale, STORED)
        right = encode(right, scale, STORED)
    else:
        target = plane + (slot * KV_HEADS + heads) * HEAD_DIM
    _store_halves(target, lefts, rights, left, right, wanted & in_half)


@triton.jit
def _store_halves(
    head: tl.tensor, lefts: tl.tensor, rights: tl.tensor, left: tl.tensor, right: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(head + lefts, left, mask)
    tl.store(head + rights, right, mask)


@triton.jit(do_not_specialize=["row_count", "starts", "slots", "paths"])
def _compact_kv(
    cache: tl.tensor,
    row_count: tl.int32,
    starts: tl.tensor,
    slots: tl.tensor,
    paths: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One tree's path, for some columns of one layer's keys or values. Their rows are slots, or in 8 bits blocks."""
    start = tl.load(starts + tl.program_id(0))
    size = tl.load(starts + tl.program_id(0) + 1) - start
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    plane = cache + tl.program_id(1).to(tl.int64) * row_count * ROW_SIZE

    # The row accepted at depth d is row d or a later one, so going down the path overwrites nothing still needed.
    depth = 1
    accepted = tl.load(paths + start + depth, depth < size, other=-1)
    while accepted >= 0:
        if accepted != depth:
            source = tl.load(slots + start + accepted).to(tl.int64)
            target = tl.load(slots + start + depth).to(tl.int64)
            _move_slot(plane, source, target, columns, KV_HEADS, HEAD_DIM, BLOCK_SIZE)
        depth += 1
        accepted = tl.load(paths + start + depth, depth < size, other=-1)


@triton.jit
def _move_slot(
    plane: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    columns: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = KV_HEADS * HEAD_DIM
    inside = columns < WIDTH
    if plane.dtype.element_ty.primitive_bitwidth == 8:
        heads = columns // HEAD_DIM
        dims = columns % HEAD_DIM
        old, old_scale = locate_slots(
            plane, source // BLOCK_SIZE, source % BLOCK_SIZE, heads, KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )
        new, new_scale = locate_slots(
            plane, target // BLOCK_SIZE, target % BLOCK_SIZE, heads, KV_HEADS, HEAD_DIM, BLOCK_SIZE
        )
        tl.store(new + dims, tl.load(old + dims, inside), inside)
        moves_scale = inside & (dims == 0)
        tl.store(new_scale, tl.load(old_scale, moves_scale), moves_scale)
    else:
        tl.store(plane + columns + target * WIDTH, tl.load(plane + columns + source * WIDTH, inside), inside)
