"""Random batches for kernel tests, built with no help from the engine."""

import random
from dataclasses import dataclass
from itertools import accumulate

import torch

from outrider.kernels.interface import AttentionMetadata, Routing, SamplingTable, Trees

# The number of experts, and the way to choose among them.
ROUTINGS = [
    (1, Routing(1)),
    (8, Routing(2)),
    (37, Routing(5, normalize=False, scale=0.5)),
    (160, Routing(8, sigmoid=True, scale=2.5)),
    (30, Routing(6, sigmoid=True, groups=6, top_groups=2)),
    (5, Routing(2, groups=5, top_groups=3)),
]


@dataclass
class Piece:
    """One segment: `known` tokens from `start` on, then draft nodes whose parents count from the root, 0.

    With `first_node`, the segment is only the nodes from that one on.
    """

    req_index: int
    start: int
    known: int
    parents: tuple = ()
    first_node: int | None = None
    first_key: int | None = None


def ints(values, device="cpu", dtype=torch.int32):
    return torch.tensor(list(values), dtype=dtype, device=device)


def random_parents(nodes, seed):
    rng = random.Random(seed)
    return tuple(rng.randint(max(0, node - 3), node) for node in range(nodes))


def shuffled_tables(req_indices, blocks_each):
    order = torch.randperm(req_indices * blocks_each, generator=torch.Generator().manual_seed(0))
    return order.view(req_indices, blocks_each).int()


def layout_of(pieces, tables, block_size, device="cpu"):
    positions, slots, ancestors, kv_starts, sizes = [], [], [], [], []
    for piece in pieces:
        masks = [0]
        for node, parent in enumerate(piece.parents):
            masks.append(masks[parent] | 1 << node)
        end = piece.start + piece.known
        skipped = 0 if piece.first_node is None else piece.known + piece.first_node
        positions += [*range(piece.start, end), *(end - 1 + mask.bit_count() for mask in masks[1:])][skipped:]
        ancestors += ([0] * piece.known + masks[1:])[skipped:]
        indices = range(piece.start + skipped, end + len(piece.parents))
        slots += [
            int(tables[piece.req_index, index // block_size]) * block_size + index % block_size for index in indices
        ]
        kv_starts.append(indices.start)
        sizes.append(len(indices))
    first_keys = [piece.first_key for piece in pieces]
    return AttentionMetadata(
        positions=ints(positions, device),
        slots=ints(slots, device),
        ancestors=ints(ancestors, device, torch.int64),
        row_starts=ints(accumulate(sizes, initial=0), device),
        kv_starts=ints(kv_starts, device),
        tree_starts=ints((piece.start + piece.known for piece in pieces), device),
        req_indices=ints((piece.req_index for piece in pieces), device),
        block_tables=tables.to(device),
        max_segment_rows=max(sizes),
        max_kv_length=max(start + size for start, size in zip(kv_starts, sizes, strict=True)),
        first_keys=None if set(first_keys) == {None} else ints((key or 0 for key in first_keys), device),
    )


def trees_of(pieces, layout, device="cpu"):
    """Every row's token is its index in its tree, so sampling n at a parent of row n accepts row n."""
    sizes = [1 + len(piece.parents) for piece in pieces]
    ends = layout.row_starts[1:].tolist()
    return Trees(
        starts=ints(accumulate(sizes, initial=0), device),
        tokens=ints((row for size in sizes for row in range(size)), device),
        parents=ints((parent for piece in pieces for parent in (-1, *piece.parents)), device),
        slots=torch.cat([layout.slots[end - size : end] for end, size in zip(ends, sizes, strict=True)]),
    )


def twin_trees(device="cpu"):
    """A tree in which two pairs of siblings share a token, the tokens sampled in it, and the path to accept."""
    tokens, parents = ints([9, 4, 0, 0, 7, 7, 7], device), ints([-1, 0, 0, 0, 2, 2, 3], device)
    trees = Trees(ints([0, 7], device), tokens, parents, ints(range(7), device))
    return trees, ints([0, 1, 7, 7, 1, 1, 1], device), [0, 2, 4, -1, -1, -1, -1]


def rotation_table(positions, head_dim):
    angles = torch.arange(positions)[:, None] * 1000 ** -(torch.arange(0, head_dim, 2) / head_dim)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def random_experts(count, hidden, inner, dtype):
    """What `prepare_experts` loads, scaled so that outputs are about as large as inputs."""
    shapes = ((2 * inner, hidden), (hidden, inner))
    return [tuple((torch.randn(shape) * shape[1] ** -0.5).to(dtype) for shape in shapes) for _ in range(count)]


def random_choices(rows, top_k, experts, device="cpu"):
    """Ids and weights. Some ids are -1, and some come twice in a row."""
    return torch.randint(-1, experts, (rows, top_k)).int().to(device), torch.rand(rows, top_k).to(device)


def sampling_table(settings, device="cpu"):
    """`settings` holds (temperature, top_k, top_p, min_p, noise key) for each request."""
    dtypes = (torch.float32, torch.int32, torch.float32, torch.float32, torch.int64)
    columns = zip(zip(*settings, strict=True), dtypes, strict=True)
    return SamplingTable(*(torch.tensor(column, dtype=dtype, device=device) for column, dtype in columns))
