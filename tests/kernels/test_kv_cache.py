"""The KV cache in 8 bits, on every back end."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.checks import attention
from outrider.kernels.checks.specimens import Specimens
from outrider.kernels.interface import KVShape, QKNorm
from outrider.kernels.ops import ops_for
from outrider.kernels.reference import ReferenceOps
from tests.kernels.scenes import Piece, layout_of, rotation_table, shuffled_tables
from tests.kernels.test_checks import CPU, SHAPE, UNUSUAL

INT8, FP8 = torch.int8, torch.float8_e4m3fn
_FP8_MAGNITUDES = [
    mantissa / 512 if exponent == 0 else (8 + mantissa) * 2.0 ** (exponent - 10)
    for exponent in range(16)
    for mantissa in range(8)
][:-1]
MAGNITUDES = {INT8: torch.arange(128).double(), FP8: torch.tensor(_FP8_MAGNITUDES).double()}


def rounded(heads, kv_dtype):
    """By a search of the type's numbers, in float64."""
    magnitudes, heads = MAGNITUDES[kv_dtype], heads.double()
    scales = heads.abs().amax(-1, keepdim=True) / magnitudes[-1]
    nearest = (heads.abs()[..., None] - scales[..., None] * magnitudes).abs().argmin(-1)
    return (heads.sign() * scales * magnitudes[nearest]).float()


def assert_attends_over_rounded_heads(ops, kv_dtype, block_size=4):
    """Heads differ widely in size, one is all zeros, and the slots that are not written hold NaN."""
    torch.manual_seed(0)
    rows, head_dim = 11, 24
    queries, keys, values = torch.randn(3, rows, 2, head_dim)
    keys *= 3 * torch.rand(rows, 2, 1)
    values *= 10 ** (2 * torch.randn(rows, 2, 1)) * 10 ** (-4 * torch.rand(head_dim))
    keys[3, 0] = values[3, 0] = 0
    tables = shuffled_tables(1, 16)
    layout = layout_of([Piece(0, 0, rows)], tables, block_size, ops.device)
    cache = ops.allocate_kv(KVShape(2, 2, head_dim, block_size, torch.float32, quantized=kv_dtype), tables.numel())
    cache.data.view(torch.uint8).fill_(255)
    qkv = torch.cat([queries, keys, values], 1).flatten(1).to(ops.device)
    no_rotation = rotation_table(1, head_dim).repeat(rows, 1).to(ops.device)
    actual = ops.attend(ops.rotate_and_store(qkv, no_rotation, None, layout, cache, 1), layout, cache, 1, 0)

    heads = (part.transpose(0, 1) for part in (queries, rounded(keys, kv_dtype), rounded(values, kv_dtype)))
    expected = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(0, 1)
    sizes = expected.abs().amax(-1, keepdim=True)
    torch.testing.assert_close(actual.cpu().view_as(expected) / sizes, expected / sizes, atol=2e-5, rtol=0)


def assert_a_broken_draft_spoils_only_its_descendants(ops, kv_dtype):
    tables = shuffled_tables(1, 2)
    layout = layout_of([Piece(0, 0, 1, (0, 0, 0, 1, 2, 3))], tables, 4, ops.device)
    cache = ops.allocate_kv(KVShape(1, 1, 16, 4, torch.float32, quantized=kv_dtype), 2)
    qkv = torch.randn(7, 48, device=ops.device)
    qkv[1, 20] = torch.nan  # in a key
    qkv[3, 40] = torch.inf  # in a value
    queries = ops.rotate_and_store(qkv, rotation_table(3, 16).to(ops.device), None, layout, cache, 0)
    spoiled = ops.attend(queries, layout, cache, 0, 0).isnan().any(1)
    assert spoiled.tolist() == [False, True, False, True, True, False, True]


def assert_keys_are_rounded_after_norm_and_rotation(ops, kv_dtype):
    """The start-up checks leave both out, so that no key falls on the other side of a rounding."""
    torch.manual_seed(0)
    layout = layout_of([Piece(0, 0, 6)], shuffled_tables(1, 2), 4, ops.device)
    qkv = torch.randn(6, 4 * 24, device=ops.device)
    norms = QKNorm(*(1 + torch.rand(24, device=ops.device) for _ in range(2)), 1e-6)
    outputs = []
    for one in (ops, ReferenceOps(ops.device)):
        cache = one.allocate_kv(KVShape(1, 1, 24, 4, torch.float32, quantized=kv_dtype), 2)
        queries = one.rotate_and_store(qkv.clone(), rotation_table(6, 8).to(ops.device), norms, layout, cache, 0)
        outputs.append(one.attend(queries, layout, cache, 0, 0))
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=0)


@pytest.mark.parametrize("kv_dtype", [INT8, FP8], ids=str)
def test_the_reference(kv_dtype):
    assert_attends_over_rounded_heads(ReferenceOps(CPU), kv_dtype)
    assert_a_broken_draft_spoils_only_its_descendants(ReferenceOps(CPU), kv_dtype)


@pytest.mark.parametrize("block_size", [1, 4, 32])
def test_numba_rounds_each_head(block_size):
    assert_attends_over_rounded_heads(ops_for(CPU, 1), INT8, block_size)
    assert_a_broken_draft_spoils_only_its_descendants(ops_for(CPU, 1), INT8)
    assert_keys_are_rounded_after_norm_and_rotation(ops_for(CPU, 1), INT8)


@pytest.mark.parametrize("shape", [replace(SHAPE, head_dim=48), UNUSUAL], ids=["plain", "unusual"])
@pytest.mark.parametrize("check", [attention.attend, attention.compact_kv])
def test_numba_matches_the_reference_on_trees_and_windows(shape, check):
    check(Specimens(ops_for(CPU, 1), replace(shape, dtype=torch.float32, kv_dtype=INT8)), ReferenceOps(CPU))


def test_numba_refuses_fp8():
    with pytest.raises(ValueError, match="no KV cache in"):
        ops_for(CPU, 1).allocate_kv(KVShape(1, 1, 16, 16, torch.float32, quantized=FP8), 1)
