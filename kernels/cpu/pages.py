"""The layout of the KV cache, and the kernels that write to it.

The cache is [layers, blocks, heads, page]. A page holds one head's part of a block: first its keys, transposed to
[head_dim, slots], then its values, [slots, head_dim]. Rows of both are padded to the tile's width. In int8 the
keys' scales follow, and then the values': a float32 for each slot.
"""

import numpy as np

from .compiling import FLOATS, INT, INTS, REAL, STORED, Pointer, inlined, kernel
from .elementwise import dot, rms_norm
from .scalars import advance, as_floats, item_size, store
from .tile import NARROW

SCALE_BYTES = 4
_LARGEST_CODE = np.float32(127)
_TINY = np.finfo(np.float32).tiny


def page_layout(head_dim: int, block_size: int, element_bytes: int) -> tuple[int, int, int, int]:
    """The stride of the keys, the start and the stride of the values, and the size of a page, in elements."""
    key_stride = block_size + -block_size % NARROW
    value_stride = head_dim + -head_dim % NARROW
    values_at = head_dim * key_stride
    scales_size = 2 * key_stride * SCALE_BYTES if element_bytes == 1 else 0
    return key_stride, values_at, value_stride, values_at + block_size * value_stride + scales_size


native_page_layout = inlined(page_layout)


@inlined
def page_scales(page: Pointer, head_dim: int, block_size: int) -> tuple[Pointer, Pointer]:
    """Those of an int8 page's keys, and of its values."""
    key_stride, values_at, value_stride, _ = native_page_layout(head_dim, block_size, 1)
    key_scales = as_floats(advance(page, values_at + block_size * value_stride))
    return key_scales, advance(key_scales, key_stride)


@kernel(FLOATS, FLOATS, INT, FLOATS, INTS, INTS, FLOATS, FLOATS, INT, REAL, INT, STORED, INT, INT, INT, INT, INT)
def rotate_and_store(row: int, arguments: Pointer) -> None:
    (
        out,
        qkv,
        qkv_stride,
        cos_sin,
        positions,
        slots,
        query_norm,
        key_norm,
        has_norms,
        eps,
        norms_values,
        cache,
        query_heads,
        kv_heads,
        head_dim,
        rotary_dim,
        block_size,
    ) = arguments[0]
    key_stride, values_at, value_stride, page_size = native_page_layout(head_dim, block_size, item_size(cache))
    heads = advance(qkv, row * qkv_stride)
    angles = advance(cos_sin, np.int64(positions[row]) * rotary_dim)
    block, offset = divmod(slots[row], block_size)
    for head in range(query_heads + kv_heads):
        x = advance(heads, head * head_dim)
        if has_norms:
            rms_norm(x, x, query_norm if head < query_heads else key_norm, head_dim, eps)
        rotate(x, x, angles, rotary_dim)
    for index in range(query_heads * head_dim):
        out[row * query_heads * head_dim + index] = heads[index]
    for head in range(kv_heads):
        page = advance(cache, (block * kv_heads + head) * page_size)
        key = advance(heads, (query_heads + head) * head_dim)
        value = advance(key, kv_heads * head_dim)
        if norms_values:
            scale = np.float32(1 / np.sqrt(dot(value, value, head_dim) / head_dim + eps))
            for index in range(head_dim):
                value[index] *= scale
        if item_size(cache) == 1:
            key_scales, value_scales = page_scales(page, head_dim, block_size)
            key_scales[offset] = scale_to_codes(key, head_dim)
            value_scales[offset] = scale_to_codes(value, head_dim)
        for index in range(head_dim):
            store(page, index * key_stride + offset, key[index])
        for index in range(head_dim):
            store(page, values_at + offset * value_stride + index, value[index])


@inlined
def rotate(out: Pointer, x: Pointer, cos_sin: Pointer, rotary_dim: int) -> None:
    half = rotary_dim // 2
    for index in range(half):
        left = x[index]
        right = x[half + index]
        out[index] = left * cos_sin[index] - right * cos_sin[half + index]
        out[half + index] = right * cos_sin[index] + left * cos_sin[half + index]


@inlined
def scale_to_codes(x: Pointer, count: int) -> np.float32:
    """Divides by the scale that brings the largest magnitude to int8's, and returns it: NaN unless all are finite."""
    peak = np.float32(0)
    damage = np.float32(0)
    for index in range(count):
        peak = max(peak, abs(x[index]))
        damage += x[index] * np.float32(0)
    scale = (peak + damage) / _LARGEST_CODE
    divisor = max(scale, _TINY)
    for index in range(count):
        x[index] /= divisor
    return scale


@kernel(STORED, INTS, INTS, INTS, INT, INT, INT, INT, INT)
def compact(layer: int, arguments: Pointer) -> None:
    cache, starts, slots, paths, trees, blocks, heads, head_dim, block_size = arguments[0]
    key_stride, values_at, value_stride, page_size = native_page_layout(head_dim, block_size, item_size(cache))
    for tree in range(trees):
        root = starts[tree]
        for depth in range(1, starts[tree + 1] - root):
            node = paths[root + depth]
            if node <= depth:  # already in place, or past the end of the path
                continue
            from_block, source = divmod(slots[root + node], block_size)
            to_block, target = divmod(slots[root + depth], block_size)
            for head in range(heads):
                old = advance(cache, ((layer * blocks + from_block) * heads + head) * page_size)
                new = advance(cache, ((layer * blocks + to_block) * heads + head) * page_size)
                for index in range(head_dim):
                    new[index * key_stride + target] = old[index * key_stride + source]
                    new[values_at + target * value_stride + index] = old[values_at + source * value_stride + index]
                if item_size(cache) == 1:
                    old_key_scales, old_value_scales = page_scales(old, head_dim, block_size)
                    new_key_scales, new_value_scales = page_scales(new, head_dim, block_size)
                    new_key_scales[target] = old_key_scales[source]
                    new_value_scales[target] = old_value_scales[source]
