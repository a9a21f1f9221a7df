import gc
import threading
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite.binding import ffi
from torch.testing import assert_close

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.interface import NO_TOKEN, KVShape, QKNorm
from outrider.kernels.reference import ReferenceOps
from tests.kernels.scenes import (
    Piece,
    ints,
    layout_of,
    random_parents,
    rotation_table,
    sampling_table,
    shuffled_tables,
    trees_of,
    twin_trees,
)

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
ours, reference = NumbaOps(threads=3), ReferenceOps(torch.device("cpu"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 64, 48), (7, 37, 19), (13, 160, 960), (101, 48, 3000), (150, 37, 1024)]
)
def test_linear_matches_the_reference_and_ignores_the_batch(dtype, rows, outputs, inputs):
    x, weight, bias = torch.randn(rows, inputs), torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    matrix = ours.prepare_matrix(weight)
    out = ours.linear(x, matrix, bias)
    may_round = [x, x.bfloat16().float()] if dtype == torch.bfloat16 else [x]  # see paired_tile.py
    expected = [reference.linear(one, reference.prepare_matrix(weight), bias) for one in may_round]
    assert any(torch.allclose(out, one, atol=1e-3, rtol=1e-4) for one in expected)
    assert torch.equal(out, torch.cat([ours.linear(row[None].clone(), matrix, bias) for row in x]))
    tokens = ints([outputs - 1, 0, 17])
    assert torch.equal(ours.embed(tokens, matrix), weight[tokens].float())


@pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
def test_a_shard_of_the_vocabulary_embeds_other_tokens_as_zeros(ops):
    weight = torch.randn(21, 10).bfloat16()
    expected = torch.zeros(6, 10)
    expected[2], expected[3] = weight[0], weight[20]
    assert torch.equal(ops.embed(ints([0, 99, 100, 120, 121, 2**30]), ops.prepare_matrix(weight), 100), expected)


@pytest.mark.parametrize("width", [6, 100, 960])
def test_norm_and_activation(width):
    residual, update, weight = torch.randn(5, width), torch.randn(5, width), torch.randn(width)
    for addend in (update, None):
        mine, theirs = residual.clone(), residual.clone()
        out = ours.add_rms_norm(mine, addend, weight, 1e-5)
        assert_close(out, reference.add_rms_norm(theirs, addend, weight, 1e-5))
        assert torch.equal(mine, theirs)
    gate_up = 40 * torch.randn(5, 2 * width)
    assert_close(ours.silu_mul(gate_up), reference.silu_mul(gate_up))
    assert_close(ours.gelu_mul(gate_up), reference.gelu_mul(gate_up))


class AttentionScene:
    """One layer's cache, filled with NaN, and the way from qkv rows to attention outputs."""

    def __init__(self, ops, shape, window=0, norms=None, rotary_dim=None):
        self.ops, self.shape, self.window, self.norms = ops, shape, window, norms
        self.angles = rotation_table(256, rotary_dim or shape.head_dim)
        self.tables = shuffled_tables(3, 256 // shape.block_size)
        self.cache = ops.allocate_kv(shape, self.tables.numel())
        self.cache.data.fill_(torch.nan)

    def layout(self, pieces):
        return layout_of(pieces, self.tables, self.shape.block_size)

    def __call__(self, pieces, qkv):
        layout = self.layout(pieces)
        queries = self.ops.rotate_and_store(qkv.clone(), self.angles, self.norms, layout, self.cache, 1)
        return self.ops.attend(queries, layout, self.cache, 1, self.window)


shapes = st.builds(
    KVShape,
    layers=st.just(2),
    heads=st.integers(1, 2),
    head_dim=st.sampled_from([8, 24, 64]),
    block_size=st.sampled_from([1, 4, 16, 32]),
    dtype=st.sampled_from(DTYPES),
)
groups, windows, seeds = st.sampled_from([1, 3, 7]), st.sampled_from([0, 0, 1, 5, 40]), st.integers(0, 1000)


@given(shapes, groups, windows, st.booleans(), st.sampled_from([None, None, 2, 6]), seeds)
def test_attention_matches_the_reference(shape, group, window, normed, rotary_dim, seed):
    torch.manual_seed(seed)
    norms = QKNorm(torch.rand(shape.head_dim), torch.rand(shape.head_dim), 1e-6) if normed else None
    mine, theirs = (AttentionScene(ops, shape, window, norms, rotary_dim) for ops in (ours, reference))
    first = [Piece(0, 0, 90), Piece(2, 0, 1 + seed % 40)]
    second = [Piece(2, 1 + seed % 40, 1, random_parents(seed % 64, seed)), Piece(1, 0, 5, (0, 0, 1)), Piece(0, 90, 1)]
    for pieces in (first, second):
        qkv = torch.randn(len(mine.layout(pieces).slots), (group + 2) * shape.heads * shape.head_dim)
        tolerance = 1e-5 if shape.dtype == torch.float32 else 1e-2
        assert_close(mine(pieces, qkv), theirs(pieces, qkv), atol=tolerance, rtol=tolerance)


@given(shapes, groups, windows, st.integers(1, 150), seeds)
def test_a_token_gets_the_same_bits_in_prefill_in_decode_and_on_any_branch(shape, group, window, known, seed):
    torch.manual_seed(seed)
    parents = random_parents(30, seed)
    path = [30]
    while path[0]:
        path.insert(0, parents[path[0] - 1])
    qkv = torch.randn(known + 31, (group + 2) * shape.heads * shape.head_dim)
    rows = [*range(known - 1), *(known - 1 + node for node in path), -1]
    attend = AttentionScene(ours, shape, window)
    prefilled = attend([Piece(0, 0, len(rows))], qkv[rows])
    decoded = torch.cat([attend([Piece(1, index, 1)], qkv[[row]]) for index, row in enumerate(rows)])
    assert torch.equal(prefilled, decoded)

    tree = [Piece(2, 0, known, parents)]
    off_path = [known - 1 + node for node in range(31) if node not in path]
    assert torch.equal(attend(tree, qkv.index_fill(0, torch.tensor(off_path), torch.nan)[:-1])[rows[:-1]], decoded[:-1])

    trees = trees_of(tree, attend.layout(tree))
    sampled = ints([99] * 31)
    sampled[path[:-1]] = ints(path[1:])
    paths = ours.accept(trees, sampled)
    assert paths.tolist() == reference.accept(trees, sampled).tolist() == path + [-1] * (31 - len(path))
    ours.compact_kv(attend.cache, trees, paths)
    assert torch.equal(attend([Piece(2, len(rows) - 1, 1)], qkv[-1:]), decoded[-1:])


@settings(max_examples=25)
@given(shapes, groups, windows, st.integers(1, 70), st.data())
def test_a_tree_read_level_by_level_gets_the_bits_of_the_whole(shape, group, window, known, data):
    seed, first_key = data.draw(seeds), data.draw(st.none() | st.integers(0, known))
    ends = sorted(data.draw(st.sets(st.integers(1, 63), min_size=1, max_size=4)))
    torch.manual_seed(seed)
    parents = random_parents(ends[-1], seed)
    qkv = torch.randn(known + len(parents), (group + 2) * shape.heads * shape.head_dim)
    mine, theirs = (AttentionScene(ops, shape, window) for ops in (ours, reference))
    whole = mine([Piece(0, 0, known, parents, first_key=first_key)], qkv)

    pieces = [Piece(1, 0, known, first_key=first_key)]
    pieces += [Piece(1, 0, known, parents[:end], first, first_key) for first, end in pairwise([0, *ends])]
    calls = list(zip(pieces, qkv.tensor_split([known + node for node in [0, *ends[:-1]]]), strict=True))
    assert torch.equal(torch.cat([mine([piece], rows) for piece, rows in calls]), whole)
    tolerance = 1e-5 if shape.dtype == torch.float32 else 1e-2
    assert_close(torch.cat([theirs([piece], rows) for piece, rows in calls]), whole, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("first_key", [1, 8, 21])
def test_a_first_key_makes_a_sequence_start_there(ops, window, first_key):
    attend = AttentionScene(ops, KVShape(2, 1, 8, 4, torch.float32), window)
    attend.angles = attend.angles[:1].repeat(256, 1)  # no rotation, so that a shift changes nothing
    parents, qkv = random_parents(6, seed=0), torch.randn(16, 4 * 8)
    expected = attend([Piece(0, 0, 10, parents)], qkv)

    early = torch.randn(1, 4 * 8)
    pieces = [Piece(1, first_key, 10, parents, first_key=first_key)]
    pieces.append(Piece(2, first_key - 1, 11, parents, first_key=first_key))
    out = attend(pieces, torch.cat([qkv, early, qkv]))
    assert_close(out, torch.cat([expected, early[:, -8:].repeat(1, 2), expected]))  # the early row sees only itself


@pytest.mark.parametrize("window", [0, 5])
@pytest.mark.parametrize("first_key", [None, 0])
@pytest.mark.parametrize("padding", [1, 7, 300])
def test_padding_changes_no_bit_of_the_real_rows_and_stays_in_its_block(window, first_key, padding):
    attend = AttentionScene(ours, KVShape(2, 2, 8, 4, torch.bfloat16), window)
    pieces = [Piece(0, 0, 9, (0, 0, 1), first_key=first_key), Piece(1, 0, 5, first_key=first_key)]
    qkv, real = torch.randn(17 + padding, 5 * 2 * 8), attend.layout(pieces)
    expected = attend(pieces, qkv[:17])

    attend.cache.data.fill_(torch.nan)
    attend.tables[2, 1:] = 2**30  # stale: reading such a block would crash
    zeros = ints([0] * padding)
    padded = replace(
        real,
        positions=torch.cat([real.positions, zeros]),
        slots=torch.cat([real.slots, zeros + 4 * attend.tables[2, 0]]),
        ancestors=torch.cat([real.ancestors, zeros.long()]),
        row_starts=ints([0, 0, 12, 12, 12, 17, 17, 17 + padding, 17 + padding]),
        kv_starts=ints([0] * 8),
        tree_starts=ints([0, 9, 0, 0, 5, 0, padding, 0]),
        req_indices=ints([2, 0, 2, 2, 1, 2, 2, 2]),
        block_tables=attend.tables,
        first_keys=None if first_key is None else ints([0] * 8),
    )
    attend.layout = lambda _: padded
    out = attend(pieces, qkv)
    assert torch.equal(out[:17], expected)
    assert out.isfinite().all()


@pytest.mark.parametrize("ops", [ours, reference], ids=["numba", "reference"])
def test_accept_follows_the_first_of_equal_siblings(ops):
    trees, sampled, path = twin_trees()
    assert ops.accept(trees, sampled).tolist() == path


@pytest.mark.parametrize(
    "setting",
    [(0, 0, 1, 0), (1, 0, 1, 0), (2.5, 7, 1, 0), (0.7, 0, 0.8, 0), (1, 0, 1e-9, 0), (3, 0, 1, 0.2), (3, 40, 0.6, 0.01)],
)
def test_sampling_matches_the_reference(setting):
    logits = (3 * torch.randn(200, 1003)).bfloat16().float()  # coarse, so that there are ties
    logits[:, 5] = -torch.inf
    table = sampling_table([(*setting, key) for key in (0, -(2**63), 2**63 - 1, 12345)])
    arguments = (logits, table, ints(row % 4 for row in range(200)), ints(range(200)))
    assert torch.equal(ours.sample(*arguments), reference.sample(*arguments))
    assert_close(ours.log_normalizers(logits), logits.logsumexp(-1))


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_distribution_gives_no_token(temperature):
    logits = torch.randn(5, 100)
    logits[0, 7], logits[1, 99], logits[2, 3], logits[3] = torch.nan, -torch.nan, torch.inf, -torch.inf
    logits[4, 42] = 1000
    tokens = ours.sample(logits, sampling_table([(temperature, 0, 1, 0, 1)]), ints([0] * 5), ints(range(5)))
    assert tokens.tolist() == [NO_TOKEN] * 4 + [42]


def test_a_pool_may_be_collected_while_llvm_is_locked():
    before = set(threading.enumerate())
    ops = NumbaOps(threads=3)
    workers = set(threading.enumerate()) - before
    with ffi.lib._lock:
        del ops
        gc.collect()
    for worker in workers:
        worker.join(30)
    assert len(workers) == 2 and not any(worker.is_alive() for worker in workers)
