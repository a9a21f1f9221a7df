import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from tests.kernels.gpu.offline_compile import SHARED_BYTES

KERNELS = {
    "_act_and_mul",
    "_accept",
    "_add_children",
    "_add_parts",
    "_add_rms_norm",
    "_attend",
    "_attend_by_position",
    "_choose_experts",
    "_commit_states",
    "_compact_kv",
    "_convolve",
    "_dense_product",
    "_draft_in_chunk",
    "_draw_in_chunk",
    "_embed",
    "_fill_tree",
    "_find_chunk_peaks",
    "_find_kept_range",
    "_fold_splits",
    "_gate",
    "_grouped_product",
    "_log_sum_exp",
    "_merge_drafts",
    "_merge_splits",
    "_pick_frontier",
    "_pick_winner",
    "_project_down",
    "_project_up",
    "_recur",
    "_rotate_and_store",
    "_router_product",
    "_mul_gates",
    "_sort_pairs",
    "_sum_choices",
}


@pytest.fixture(scope="module", params=[pytest.param(80, marks=pytest.mark.slow), 90], ids="sm_{}".format)
def capability(request):
    return request.param


@pytest.fixture(scope="module")
def report(capability):
    """From a process of its own, since Triton cannot compile where it has interpreted."""
    result = subprocess.run(
        [sys.executable, "-m", "tests.kernels.gpu.offline_compile", str(capability)],
        cwd=Path(__file__).parents[3],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_every_kernel_compiles(report):
    assert {kernel["name"] for kernel in report["warm_up"] if kernel["cubin_bytes"]} == KERNELS
    assert [kernel["name"] for kernel in report["partial_rotation"] if kernel["cubin_bytes"]] == ["_rotate_and_store"]


def test_shared_memory_fits(report, capability):
    kernels = [kernel for launched in report.values() for kernel in launched]
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES[capability]] == []


def test_only_attention_spills_registers(report):
    spills = {kernel["name"]: kernel["spilled_bytes"] for kernel in report["warm_up"] if kernel["spilled_bytes"]}
    assert set(spills) <= {"_attend", "_attend_by_position"}
    assert max(spills.values(), default=0) < 1024, spills


def test_float8_compiles_with_or_without_a_type_for_it(report, capability):
    assert [(kernel["name"], kernel["tensor_cores"]) for kernel in report["float8"]] == [
        *[("_round_row", False)] * (capability == 90),
        ("_dense_product", True),
        ("_add_parts", False),
        ("_embed", False),
    ]


def test_a_steps_kernels_wait_for_the_one_before_where_they_are_chained(report, capability):
    names = {"_add_rms_norm", "_dense_product", "_add_parts", "_act_and_mul", "_rotate_and_store"}
    names |= {"_attend_by_position", "_fold_splits"}
    for trait in ("is_chained", "waits_first"):
        assert {kernel["name"] for kernel in report["warm_up"] if kernel[trait]} == (
            names if capability == 90 else set()
        )


def test_4_bit_weights_are_unpacked_in_registers(report):
    *products, embedding = report["blocks"]
    assert [kernel["name"] for kernel in products] == ["_dense_product"] * 3 and embedding["name"] == "_embed_blocks"
    for kernel in products:
        assert kernel["loop"] and not kernel["spilled_bytes"]
        assert not {"STS", "STSM", "LDG"} & set(kernel["loop"])  # every load is a copy in the background
        assert sum(kernel["loop"].values()) < 8 * 64  # a thread takes 64 weights in a pass


def test_what_single_families_need_compiles(report):
    names = {kernel["name"] for kernel in report["families"] if kernel["cubin_bytes"]}
    assert names >= {"_attend_by_position", "_add_and_scale", "_sum_squares", "_norm_by", "_grouped_product"}
    assert {kernel["name"] for kernel in report["latent"]} >= {"_head_product", "_store_latent", "_attend_by_position"}
    assert {kernel["name"] for kernel in report["hybrids"]} >= {"_recur", "_short_conv", "_commit_states", "_relu2"}


def test_an_8_bit_cache_compiles(report):
    assert [kernel["name"] for kernel in report["8_bit_cache"]] == ["_rotate_and_store", "_attend", "_compact_kv"]


def test_every_tile_of_attention_uses_tensor_cores(report):
    assert [kernel["tensor_cores"] for kernel in report["warm_up"] if "_attend" in kernel["name"]] == [True] * 5


def test_float32_attention_is_not_rounded_to_tf32(report):
    assert {kernel["tensor_cores"] for kernel in report["float32"]} == {False}


def test_products_use_tensor_cores_except_in_float32(report):
    for launch, expected in (("warm_up", [True] * 8), ("float32_experts", [False] * 3)):
        assert [kernel["tensor_cores"] for kernel in report[launch] if kernel["name"].endswith("_product")] == expected


def test_no_later_batch_causes_a_recompile(report):
    assert report["later_steps"] == []
