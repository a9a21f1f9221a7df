"""What single families need of the kernels: sinks, shared or latent KV, images, and experts of other kinds."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.checks import attention, layers
from outrider.kernels.checks.specimens import Specimens, Stretch
from tests.kernels.test_checks import CLAMPED, LATENT, MAMBA, UNUSUAL

SMALL_EXPERTS = replace(CLAMPED, experts=replace(CLAMPED.experts, held=2))
FEW_LATENT_HEADS = replace(LATENT, query_heads=3)


@pytest.mark.parametrize(
    ("check", "shape"),
    [
        (layers.mul_gates, CLAMPED),
        (layers.add_and_scale, CLAMPED),
        (layers.sum_squares, CLAMPED),
        (layers.norm_by, CLAMPED),
        (layers.route, CLAMPED),
        (layers.mix_experts, SMALL_EXPERTS),
        (layers.mix_experts, UNUSUAL),
        (attention.rotate_and_store, UNUSUAL),
        (layers.relu2, MAMBA),
        (layers.mix_experts, MAMBA),
        (layers.linear_by_head, FEW_LATENT_HEADS),
        (attention.rotate_and_store, FEW_LATENT_HEADS),
        (attention.compact_kv, FEW_LATENT_HEADS),
        (attention.compact_kv, replace(FEW_LATENT_HEADS, kv_dtype=torch.int8)),
    ],
)
def test_against_the_reference(ops, reference, check, shape):
    check(Specimens(ops, replace(shape, dtype=torch.float16)), reference)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_sink_counts_once_however_the_keys_are_split(ops, reference, deterministic):
    ops.deterministic = deterministic
    shape = replace(CLAMPED, dtype=torch.float16, kv_heads=1, head_norms=True, value_norm=True)
    caches = attention._Caches(Specimens(ops, shape), reference, 160)
    caches.store(0, Stretch(0, 0, 140))
    caches.compare_attention("in splits", 0, Stretch(0, 140, 1, (0, 0, 1)))
    ops.tuning = replace(ops.tuning, processors=0)
    caches.compare_attention("whole", 0, Stretch(0, 140, 1, (0, 0, 1)))


@pytest.mark.parametrize(("shape", "deterministic"), [(MAMBA, False), (MAMBA, True), (FEW_LATENT_HEADS, True)])
def test_an_images_rows_see_ahead_and_a_tree_after_them_does_not(ops, reference, shape, deterministic):
    ops.deterministic = deterministic
    caches = attention._Caches(Specimens(ops, replace(shape, dtype=torch.float16, kv_heads=1)), reference, 160)
    caches.store(0, Stretch(0, 0, 120))
    caches.compare_attention("an image", 0, Stretch(0, 120, 14, (0, 0, 1)), image=range(122, 132))
