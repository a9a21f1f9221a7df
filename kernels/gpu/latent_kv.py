"""Writes new rows into a latent cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata, KVCache
from .kv_pages import encode, locate_slots, scale_for


def rotate_and_store(
    latent: Tensor,
    norm: Tensor,
    eps: float,
    queries: Tensor,
    rotated: Tensor,
    cos_sin: Tensor,
    layout: AttentionMetadata,
    cache: KVCache,
    layer: int,
) -> None:
    rows, heads, rotary_dim = queries.shape
    shape = cache.shape
    [keys] = cache.data[layer].view(torch.int8) if shape.quantized == torch.int8 else cache.data[layer]
    _store_latent[(rows,)](
        latent,
        norm,
        eps,
        queries,
        rotated,
        cos_sin,
        layout.positions,
        layout.slots,
        keys,
        *queries.stride()[:2],
        *rotated.stride()[:2],
        HEADS=heads,
        HEAD_DIM=shape.head_dim,
        LATENT_DIM=shape.latent_dim,
        BLOCK_SIZE=shape.block_size,
        HEAD_TILE=triton.next_power_of_2(heads),
        PAIR_TILE=triton.next_power_of_2(rotary_dim // 2),
        KEY_TILE=triton.next_power_of_2(shape.head_dim),
    )


@triton.jit(do_not_specialize=["positions", "slots"])
def _store_latent(
    latent: tl.tensor,
    norm: tl.tensor,
    eps: tl.float32,
    queries: tl.tensor,
    rotated: tl.tensor,
    cos_sin: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    QUERY_ROW: tl.constexpr,
    QUERY_HEAD: tl.constexpr,
    ROTATED_ROW: tl.constexpr,
    ROTATED_HEAD: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    HALF: tl.constexpr = (HEAD_DIM - LATENT_DIM) // 2
    row = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + row).to(tl.int64) * 2 * HALF
    heads = tl.arange(0, HEAD_TILE)[:, None]
    places = tl.arange(0, 2 * PAIR_TILE)[None, :]
    inside = (heads < HEADS) & (places < 2 * HALF)
    turned = _rotated(queries + row * QUERY_ROW + heads * QUERY_HEAD, angles, places, inside, HALF)
    tl.store(rotated + row * ROTATED_ROW + heads * ROTATED_HEAD + places, turned, inside)

    dims = tl.arange(0, KEY_TILE)[None, :]
    latent += row * HEAD_DIM
    key = tl.load(latent + dims, dims < LATENT_DIM, other=0.0).to(tl.float32)
    key *= tl.rsqrt(tl.sum(key * key) / LATENT_DIM + eps) * tl.load(norm + dims, dims < LATENT_DIM, other=0.0)
    is_positional = (dims >= LATENT_DIM) & (dims < HEAD_DIM)
    key += _rotated(latent + LATENT_DIM, angles, dims - LATENT_DIM, is_positional, HALF)
    slot = tl.load(slots + row).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    STORED: tl.constexpr = keys.dtype.element_ty
    if STORED.primitive_bitwidth == 8:
        target, scales = locate_slots(keys, slot // BLOCK_SIZE, slot % BLOCK_SIZE, 0, 1, HEAD_DIM, BLOCK_SIZE)
        scale = scale_for(key, key, STORED)
        tl.store(scales, scale)
        tl.store(target + dims, encode(key, scale, STORED), dims < HEAD_DIM)
    else:
        tl.store(keys + slot * HEAD_DIM + dims, key, dims < HEAD_DIM)


@triton.jit
def _rotated(x: tl.tensor, angles: tl.tensor, places: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Those elements of the rotation of x, or 0."""
    is_left = places < HALF
    pairs = tl.where(is_left, places, places - HALF)
    in_range = (places >= 0) & (places < 2 * HALF)
    own = tl.load(x + places, inside, other=0.0).to(tl.float32)
    partner = tl.load(x + tl.where(is_left, places + HALF, pairs), inside, other=0.0).to(tl.float32)
    sin = tl.load(angles + HALF + pairs, in_range, other=0.0)
    return own * tl.load(angles + pairs, in_range, other=0.0) + partner * tl.where(is_left, -sin, sin)
