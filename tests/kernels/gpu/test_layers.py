import pytest
import torch

from outrider.kernels.interface import KVCache, KVShape, LoRAStack, QKNorm
from tests.kernels.gpu.tolerance import assert_close
from tests.kernels.scenes import Piece, ints, layout_of, rotation_table, shuffled_tables


def test_embed_and_linear_keep_the_dtype_of_the_weights(ops, reference, dtype):
    matrix = ops.prepare_matrix((torch.randn(50, 24) / 5).to(dtype))
    tokens, bias = ints([3, 49, 3], ops.device), torch.randn(50, device=ops.device)
    x = ops.embed(tokens, matrix)
    assert_close(x, reference.embed(tokens, matrix), dtype)
    assert_close(ops.linear(x, matrix), reference.linear(x.float(), matrix), dtype)
    assert_close(ops.linear(x, matrix, bias), reference.linear(x.float(), matrix, bias), dtype)


def test_a_shard_of_the_vocabulary_embeds_other_tokens_as_zeros(ops, reference):
    table, tokens = ops.prepare_matrix(torch.randn(21, 1030)), ints([0, 99, 100, 120, 121, 2**30], ops.device)
    assert torch.equal(ops.embed(tokens, table, 100), reference.embed(tokens, table, 100))


@pytest.mark.parametrize("with_update", [False, True])
@pytest.mark.parametrize("width", [64, 576])
def test_add_rms_norm(ops, reference, dtype, width, with_update):
    residual, update = (300 * torch.randn(2, 3, width)).to(ops.device, dtype)  # squares overflow float16
    update = update if with_update else None
    weight = torch.randn(width, device=ops.device)
    expected_residual = residual.to(torch.float32, copy=True)
    expected = reference.add_rms_norm(expected_residual, update, weight, 1e4)
    assert_close(ops.add_rms_norm(residual, update, weight, 1e4), expected, dtype)
    assert_close(residual, expected_residual, dtype)


def test_add_low_rank_matches_the_reference_and_ignores_the_batch(ops, reference, dtype):
    def random(*size):
        return (torch.randn(size) / 8).to(ops.device, dtype)

    ranks, bounds = ints([32, 0, 16, 16], ops.device).view(2, 2), ints([0, 131, 150], ops.device)
    stack = LoRAStack(random(2, 2, 32, 1100), random(2, 32, 150), ranks, 1 + random(2, 2).float(), bounds)
    x, before, slots = random(19, 1100), random(19, 150), ints([1, 1, -1, 0] * 4 + [-1, 1, -1], ops.device)
    out, alone, expected = before.clone(), before[17:18].clone(), before.to(torch.float32, copy=True)
    ops.add_low_rank(out, x, stack, slots)
    ops.add_low_rank(alone, x[17:18], stack, slots[17:18])
    reference.add_low_rank(expected, x, stack, slots)
    assert_close(out, expected, dtype)
    assert torch.equal(out[slots < 0], before[slots < 0]) and torch.equal(out[17:18], alone)


def test_gated_activations(ops, reference, dtype):
    gate_up = torch.randn(3, 2 * 1100).to(ops.device, dtype)
    gate_up[0, :2] = torch.tensor([-200, 200])
    assert_close(ops.silu_mul(gate_up), reference.silu_mul(gate_up.float()), dtype)
    assert_close(ops.gelu_mul(gate_up), reference.gelu_mul(gate_up.float()), dtype)


@pytest.mark.parametrize("with_norms", [False, True])
@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_dim", "rotary_dim"), [(15, 5, 64, 64), (2, 2, 10, 10), (3, 1, 20, 6)]
)
def test_rotate_and_store(ops, reference, dtype, query_heads, kv_heads, head_dim, rotary_dim, with_norms):
    layout = layout_of([Piece(1, 6, 3), Piece(0, 2, 1, (0, 0))], shuffled_tables(2, 3), 4, ops.device)
    qkv = torch.randn(6, (query_heads + 2 * kv_heads) * head_dim).to(ops.device, dtype)
    cos_sin = rotation_table(12, rotary_dim).to(ops.device)
    norms = QKNorm(*(torch.randn(head_dim, device=ops.device) for _ in range(2)), 0.1) if with_norms else None
    cache = ops.allocate_kv(KVShape(3, kv_heads, head_dim, 4, dtype), 6)
    expected_cache = KVCache(cache.data.fill_(torch.nan).clone(), cache.shape)

    expected = reference.rotate_and_store(qkv.float(), cos_sin, norms, layout, expected_cache, 1)
    assert_close(ops.rotate_and_store(qkv, cos_sin, norms, layout, cache, 1), expected, dtype)
    assert_close(cache.data, expected_cache.data, dtype)
