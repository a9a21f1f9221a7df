"""The KV cache in 8 bits, on both attention kernels."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.checks import attention
from outrider.kernels.checks.specimens import Specimens
from outrider.kernels.interface import KVShape
from tests.kernels.gpu.interpreter import multiply_like_tensor_cores
from tests.kernels.scenes import Piece, layout_of, rotation_table, shuffled_tables
from tests.kernels.test_checks import SHAPE
from tests.kernels.test_kv_cache import (
    FP8,
    INT8,
    MAGNITUDES,
    assert_a_broken_draft_spoils_only_its_descendants,
    assert_attends_over_rounded_heads,
    assert_keys_are_rounded_after_norm_and_rotation,
)

KINDS = [(INT8, False), (INT8, True), (FP8, False), (FP8, True)]


@pytest.mark.parametrize(("kv_dtype", "deterministic"), KINDS, ids=str)
def test_each_head_is_rounded(ops, kv_dtype, deterministic):
    ops.deterministic = deterministic
    assert_attends_over_rounded_heads(ops, kv_dtype, block_size=1 if deterministic else 4)
    assert_a_broken_draft_spoils_only_its_descendants(ops, kv_dtype)


def test_keys_are_rounded_last(ops):
    assert_keys_are_rounded_after_norm_and_rotation(ops, INT8)


@pytest.mark.parametrize("kv_dtype", [INT8, FP8], ids=str)
def test_every_code_and_every_tie_is_stored_as_the_reference_stores_it(ops, reference, kv_dtype):
    magnitudes = MAGNITUDES[kv_dtype].float()
    numbers = torch.cat([magnitudes, (magnitudes[1:] + magnitudes[:-1]) / 2, torch.zeros(3)])[:256]
    qkv = torch.cat([numbers, numbers, -numbers])[None].to(ops.device)
    layout = layout_of([Piece(0, 0, 1)], shuffled_tables(1, 1), 1, ops.device)
    pages = []
    for one in (ops, reference):
        cache = one.allocate_kv(KVShape(1, 1, 256, 1, torch.float32, quantized=kv_dtype), 1)
        pages.append(one.pages(cache).zero_())
        one.rotate_and_store(qkv.clone(), rotation_table(1, 256).to(ops.device), None, layout, cache, 0)
    assert torch.equal(*pages)


@pytest.mark.parametrize(("kv_dtype", "deterministic"), KINDS[1:3], ids=str)
def test_accepted_drafts_take_their_scales_along(ops, reference, kv_dtype, deterministic):
    ops.deterministic = deterministic
    shape = replace(SHAPE, dtype=torch.float16, block_size=4, kv_dtype=kv_dtype)
    attention.compact_kv(Specimens(ops, shape), reference)


def test_a_token_has_the_same_bits_in_a_prefill_and_on_a_later_branch(ops, monkeypatch):
    ops.deterministic = True
    if ops.device.type == "cpu":
        multiply_like_tensor_cores(monkeypatch)
        ops.tuning = replace(ops.tuning, processors=0)  # so that one program has all the splits
    tables, angles = shuffled_tables(1, 4), rotation_table(16, 16).to(ops.device)
    qkv = torch.randn(13, 48).to(ops.device, torch.float16)

    def attend(piece, rows):
        layout = layout_of([piece], tables, 4, ops.device)
        cache = ops.allocate_kv(KVShape(1, 1, 16, 4, torch.float16, quantized=INT8), 4)
        return ops.attend(ops.rotate_and_store(rows, angles, None, layout, cache, 0), layout, cache, 0, 0)

    branch = [*range(9), 10, 12]
    assert torch.equal(attend(Piece(0, 0, 9, (0, 0, 1, 2)), qkv)[branch], attend(Piece(0, 0, 11), qkv[branch]))
