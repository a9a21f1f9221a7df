"""The layout of a latent cache, and the kernels that write to it.

It is [layers, blocks, 1, page]. A page holds a block's keys, [slots, head_dim] with padded rows, which attention reads
as values too. In int8, a float32 scale for each slot follows.
"""

import numpy as np

from .compiling import FLOATS, INT, INTS, REAL, STORED, Pointer, inlined, kernel
from .elementwise import rms_norm
from .pages import SCALE_BYTES, rotate, scale_to_codes
from .scalars import advance, as_floats, item_size, start_of, store
from .tile import NARROW


def page_layout(head_dim: int, block_size: int, element_bytes: int) -> tuple[int, int]:
    """The stride of the keys and the size of a page, in elements."""
    stride = head_dim + -head_dim % NARROW
    return stride, block_size * (stride + SCALE_BYTES * (element_bytes == 1))


native_latent_layout = inlined(page_layout)


@inlined
def latent_scales(page: Pointer, stride: int, block_size: int) -> Pointer:
    return as_floats(advance(page, block_size * stride))


@kernel(*[FLOATS] * 5, INTS, INTS, STORED, *[INT] * 8, REAL)
def rotate_and_store(row: int, arguments: Pointer) -> None:
    (
        latent,
        norm,
        queries,
        rotated,
        cos_sin,
        positions,
        slots,
        cache,
        query_row,
        query_head,
        rotated_row,
        rotated_head,
        heads,
        head_dim,
        latent_dim,
        block_size,
        eps,
    ) = arguments[0]
    rotary_dim = head_dim - latent_dim
    angles = advance(cos_sin, np.int64(positions[row]) * rotary_dim)
    for head in range(heads):
        target = advance(rotated, row * rotated_row + head * rotated_head)
        rotate(target, advance(queries, row * query_row + head * query_head), angles, rotary_dim)

    memory = np.empty(head_dim, np.float32)
    key = start_of(memory)
    latent = advance(latent, row * head_dim)
    rms_norm(key, latent, norm, latent_dim, eps)
    rotate(advance(key, latent_dim), advance(latent, latent_dim), angles, rotary_dim)
    stride, page_size = native_latent_layout(head_dim, block_size, item_size(cache))
    block, offset = divmod(slots[row], block_size)
    page = advance(cache, block * page_size)
    if item_size(cache) == 1:
        latent_scales(page, stride, block_size)[offset] = scale_to_codes(key, head_dim)
    for index in range(head_dim):
        store(page, offset * stride + index, key[index])
    memory[0] = 0  # keeps it alive until here


@kernel(STORED, INTS, INTS, INTS, INT, INT, INT, INT, INT)
def compact(layer: int, arguments: Pointer) -> None:
    cache, starts, slots, paths, trees, blocks, _, head_dim, block_size = arguments[0]
    stride, page_size = native_latent_layout(head_dim, block_size, item_size(cache))
    for tree in range(trees):
        root = starts[tree]
        for depth in range(1, starts[tree + 1] - root):
            node = paths[root + depth]
            if node <= depth:  # already in place, or past the end of the path
                continue
            from_block, source = divmod(slots[root + node], block_size)
            to_block, target = divmod(slots[root + depth], block_size)
            old = advance(cache, (layer * blocks + from_block) * page_size)
            new = advance(cache, (layer * blocks + to_block) * page_size)
            for index in range(head_dim):
                new[target * stride + index] = old[source * stride + index]
            if item_size(cache) == 1:
                latent_scales(new, stride, block_size)[target] = latent_scales(old, stride, block_size)[source]
