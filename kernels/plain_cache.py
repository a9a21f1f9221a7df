"""The plain layout of the KV cache, which the reference and the GPU share.

In the model's dtype it is [layers, key or value, slots, heads, head_dim]. In 8 bits it is bytes, [layers, key or value,
blocks, heads, page]: a page has one head's codes, [block_size, head_dim], and then a float32 scale for each slot.
A latent cache has no plane of values.
"""

import torch
from torch import Tensor

from .interface import KVCache, KVShape

_ALIGNMENT = 16  # bytes, which a GPU loads at once


def page_layout(shape: KVShape) -> tuple[int, int]:
    """Of an 8-bit cache: where a page's scales start, and its size, in bytes."""
    scales_at = _aligned(shape.block_size * shape.head_dim)
    return scales_at, scales_at + _aligned(shape.block_size * torch.float32.itemsize)


def allocate_plain(shape: KVShape, blocks: int, device: torch.device) -> KVCache:
    if shape.quantized:
        _, page_size = page_layout(shape)
        data = torch.empty(shape.layers, shape.planes, blocks, shape.heads, page_size, dtype=torch.uint8, device=device)
    else:
        slots = blocks * shape.block_size
        size = shape.layers, shape.planes, slots, shape.heads, shape.head_dim
        data = torch.empty(size, dtype=shape.dtype, device=device)
    return KVCache(data, shape)


def plain_pages(cache: KVCache) -> Tensor:
    shape = cache.shape
    if shape.quantized:
        return cache.data.flatten(0, 1)
    return cache.data.flatten(0, 1).unflatten(1, (-1, shape.block_size)).transpose(2, 3)


def codes_and_scales(cache: KVCache) -> tuple[Tensor, Tensor]:
    """Views of an 8-bit cache as [layers, key or value, blocks, block_size, heads, ...]. The codes stay bytes."""
    shape = cache.shape
    scales_at, _ = page_layout(shape)
    codes = cache.data[..., : shape.block_size * shape.head_dim].unflatten(-1, (shape.block_size, shape.head_dim))
    scales = cache.data[..., scales_at:].view(torch.float32)[..., : shape.block_size, None]
    return codes.transpose(3, 4), scales.transpose(3, 4)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
