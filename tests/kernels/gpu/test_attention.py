from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from outrider.kernels.interface import KVShape
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import Piece, ints, layout_of, random_parents, shuffled_tables

pytest.importorskip("triton")

from outrider.kernels.gpu.attention_plan import plan_launches
from outrider.kernels.gpu.tuning import AMPERE, HOPPER

LAYER = 1
MIXED = [
    Piece(req_index=3, start=70, known=1),
    Piece(req_index=0, start=0, known=37),
    Piece(req_index=4, start=61, known=1, parents=random_parents(11, seed=0)),
    Piece(req_index=1, start=0, known=1),
    Piece(req_index=2, start=58, known=9, parents=(0, 0, 1)),
]
LONG = [
    Piece(req_index=1, start=700, known=1),
    Piece(req_index=2, start=5, known=1),
    Piece(req_index=0, start=510, known=1, parents=random_parents(9, seed=1)),
]


@pytest.fixture
def ops(ops, request):
    ops.deterministic = getattr(request, "param", False)
    if ops.device.type == "cpu":  # each idle split would cost the interpreter milliseconds
        ops.tuning = replace(ops.tuning, processors=2 if ops.deterministic else 6)
    return ops


in_both_modes = pytest.mark.parametrize("ops", [False, True], ids=["default", "deterministic"], indirect=True)


class Scene:
    """A batch whose cache holds NaN wherever no segment may look, and whose stale table entries lead to NaN."""

    def __init__(self, ops, pieces, dtype=torch.float32, kv_heads=1, group=4, head_dim=16, block_size=16, window=0):
        ends = [piece.start + piece.known + len(piece.parents) for piece in pieces]
        tables = shuffled_tables(len(pieces), max(ends) // block_size + 1)
        spare_block = tables.numel()
        self.cache = ops.allocate_kv(KVShape(2, kv_heads, head_dim, block_size, dtype), spare_block + 1)
        self.cache.data.fill_(torch.nan)
        stale_tables = torch.full_like(tables, spare_block)
        for piece, end in zip(pieces, ends, strict=True):
            first = max(min(piece.first_key or 0, piece.start), piece.start - window + 1 if window else 0)
            indices = torch.arange(first, end)
            blocks = tables[piece.req_index, indices // block_size]
            stale_tables[piece.req_index, indices // block_size] = blocks
            vectors = torch.randn(2, len(indices), kv_heads, head_dim).to(ops.device, dtype)
            self.cache.data[LAYER, :, blocks * block_size + indices % block_size] = vectors
        self.layout = layout_of(pieces, stale_tables, block_size, ops.device)
        self.queries = torch.randn(len(self.layout.positions), kv_heads * group * head_dim).to(ops.device, dtype)
        self.window = window

    def check(self, ops, reference, spoiled_rows=(), scale=None):
        actual = ops.attend(self.queries, self.layout, self.cache, LAYER, self.window, scale)
        expected = reference.attend(self.queries.float(), self.layout, self.cache, LAYER, self.window, scale)
        assert actual.isnan().any(1).nonzero().flatten().tolist() == list(spoiled_rows)
        assert_close(actual, expected, self.queries.dtype)


@in_both_modes
def test_prefill_decode_and_verification_share_a_batch(ops, reference, dtype):
    Scene(ops, MIXED, dtype, kv_heads=2, head_dim=64).check(ops, reference)


@in_both_modes
def test_a_family_may_scale_the_scores_its_way(ops, reference):
    Scene(ops, MIXED).check(ops, reference, scale=0.7)


@pytest.mark.parametrize(
    ("group", "head_dim", "block_size"), [(1, 256, 1), (3, 80, 256), (7, 6, 4), (8, 128, 32), (20, 16, 2)]
)
def test_any_group_head_and_block_size(ops, reference, group, head_dim, block_size):
    Scene(ops, MIXED, group=group, head_dim=head_dim, block_size=block_size).check(ops, reference)


@pytest.mark.parametrize("window", [1, 3, 40])
@in_both_modes
def test_the_window_counts_positions_for_draft_nodes_too(ops, reference, window):
    Scene(ops, MIXED, block_size=4, window=window).check(ops, reference)


@pytest.mark.parametrize("window", [0, 2, 7])
def test_a_segment_of_nodes_sees_those_that_were_stored_before(ops, reference, window):
    pieces = [
        Piece(0, 30, 1, (0, 0), first_node=0),
        Piece(1, 9, 1, random_parents(63, seed=3), first_node=57),
        Piece(2, 20, 1, tuple(range(20)), first_node=19),
    ]
    Scene(ops, pieces, block_size=4, window=window).check(ops, reference)


@pytest.mark.parametrize("window", [0, 5])
@in_both_modes
def test_nothing_before_the_first_key_is_seen(ops, reference, window):
    pieces = [
        Piece(0, 300, 1, first_key=270),
        Piece(1, 40, 1, (0, 0, 1), first_node=1, first_key=41),
        Piece(2, 6, 12, (0, 1), first_key=9),
        Piece(3, 3, 1, first_key=4),
    ]
    scene = Scene(ops, pieces, group=2, block_size=4, window=window)
    scene.cache.data[LAYER, :, scene.layout.slots[4]] = torch.nan  # a row of the third segment, before its first key
    scene.check(ops, reference, spoiled_rows=[4])


@pytest.mark.parametrize("parents", [random_parents(63, seed=2), tuple(range(63))], ids=["bushy", "chain"])
@in_both_modes
def test_the_largest_tree(ops, reference, dtype, parents):
    Scene(ops, [Piece(req_index=0, start=20, known=1, parents=parents)], dtype, group=1, head_dim=128).check(
        ops, reference
    )


@pytest.mark.parametrize("window", [0, 300])
def test_long_contexts_are_split_and_merged(ops, reference, dtype, window):
    ops.tuning = replace(ops.tuning, processors=8)
    scene = Scene(ops, LONG, dtype, kv_heads=1 if window else 2, group=2, head_dim=24, window=window)
    [launch] = plan_launches(scene.layout, scene.cache.shape, dtype, 2, window or 10**6, ops.tuning)
    assert launch.splits > 1
    scene.check(ops, reference)


def test_the_longest_context_is_only_a_hint(ops, reference):
    """A captured graph replays the grid that it was captured with."""
    scene = Scene(ops, LONG, group=1)
    for hint in (1, 100_000):
        scene.layout = replace(scene.layout, max_kv_length=hint)
        scene.check(ops, reference)


@pytest.mark.parametrize("half", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("start", [9, 300], ids=["whole", "split"])
@in_both_modes
def test_nan_reaches_only_the_rows_that_see_it(ops, reference, half, start):
    pieces = [Piece(0, start, 1), Piece(1, start, 1), Piece(2, start, 1, parents=(0, 0, 1, 2))]
    scene = Scene(ops, pieces, group=2)
    scene.cache.data[LAYER, half, scene.layout.slots[[1, 3]]] = torch.nan
    scene.check(ops, reference, spoiled_rows=[1, 3, 5])


@pytest.mark.parametrize(("tuning", "window"), [(AMPERE, 0), (HOPPER, 400)], ids=["Ampere", "Hopper"])
def test_a_long_chunk_beside_decodes(ops, reference, tuning, window):
    """With few processors to fill, a small batch gets the plan of a large one."""
    ops.tuning = replace(ops.tuning if ops.device.type == "cuda" else tuning, processors=2)
    pieces = [Piece(0, 70, 1), Piece(1, 530, 70, (0, 0, 1)), Piece(2, 9, 1, (0,))]
    scene = Scene(ops, pieces, torch.float16, window=window)
    launches = plan_launches(scene.layout, scene.cache.shape, torch.float16, 4, 10**6, ops.tuning)
    assert [launch.tile for launch in launches] == [ops.tuning.decode, ops.tuning.prefill]
    scene.check(ops, reference)


def pad(scene, sizes, max_segment_rows):
    """Adds segments of padding, whose rows all see the first slot of the first sequence."""
    layout, device = scene.layout, scene.queries.device

    def longer(tensor, values):
        return torch.cat([tensor, ints(values, device, tensor.dtype)])

    scene.queries = torch.cat([scene.queries, scene.queries.new_ones(sum(sizes), scene.queries.shape[1])])
    scene.layout = replace(
        layout,
        positions=longer(layout.positions, [0] * sum(sizes)),
        ancestors=longer(layout.ancestors, [0] * sum(sizes)),
        row_starts=longer(layout.row_starts, [len(layout.positions) + end for end in accumulate(sizes)]),
        kv_starts=longer(layout.kv_starts, [0] * len(sizes)),
        tree_starts=longer(layout.tree_starts, sizes),
        req_indices=longer(layout.req_indices, [0] * len(sizes)),
        max_segment_rows=max_segment_rows,
        max_kv_length=131_072,
    )


@pytest.mark.parametrize(
    ("sizes", "processors"), [([0, 0], 4), ([19, 0], 1), ([0, 1], 1), ([0] * 5 + [20], 8)], ids=str
)
@in_both_modes
def test_a_padded_step_with_drafts(ops, reference, sizes, processors):
    ops.tuning = replace(ops.tuning, processors=processors)
    scene = Scene(ops, [Piece(0, 140, 1), Piece(1, 60, 1, random_parents(11, seed=0))], torch.float16, group=2)
    pad(scene, sizes, max_segment_rows=13 + sum(sizes))
    scene.check(ops, reference)


@pytest.mark.parametrize("group", [1, 20])
@in_both_modes
def test_a_padded_step_of_decodes(ops, reference, group):
    ops.tuning = replace(ops.tuning, processors=2)
    scene = Scene(ops, [Piece(0, 140, 1), Piece(1, 3, 1)], torch.float16, group=group)
    pad(scene, [1, 1], max_segment_rows=1)
    scene.check(ops, reference)
