from dataclasses import replace

import pytest
import torch

from outrider.kernels.interface import KVShape
from tests.kernels.scenes import Piece, layout_of, shuffled_tables

pytest.importorskip("triton")

from outrider.kernels.gpu.attention_plan import plan_launches
from outrider.kernels.gpu.tuning import AMPERE, HOPPER, tuning_for

SHAPE = KVShape(layers=1, heads=8, head_dim=128, block_size=256, dtype=torch.bfloat16)


def plan(pieces, **bounds):
    layout = replace(layout_of(pieces, shuffled_tables(len(pieces), 16), SHAPE.block_size), **bounds)
    return plan_launches(layout, SHAPE, SHAPE.dtype, 4, 10**6, HOPPER)


def test_a_long_chunk_does_not_inflate_the_grid_of_the_decodes_beside_it():
    narrow, wide = plan(
        [*(Piece(req_index, 900, 1) for req_index in range(255)), Piece(255, 0, 2000), Piece(256, 0, 4000)]
    )
    assert (narrow.tile, narrow.tiles, narrow.splits) == (HOPPER.decode, 257, 1)
    assert (wide.tile, wide.splits) == (HOPPER.prefill, 1)
    assert wide.tiles <= 6255 * 4 / 128 + 257


@pytest.mark.parametrize(("known", "tile"), [(1, HOPPER.decode), (8, HOPPER.verify), (500, HOPPER.prefill)])
def test_a_uniform_batch_takes_one_launch(known, tile):
    assert [launch.tile for launch in plan([Piece(req_index, 0, known) for req_index in range(4)])] == [tile]


def test_a_small_padded_step_takes_one_launch():
    [launch] = plan([Piece(0, 500, 7), Piece(1, 0, 1)], max_segment_rows=8, max_kv_length=131_072)
    assert (launch.tile, launch.tiles) == (HOPPER.verify, 2)


def test_one_stream_with_a_short_context_is_spread():
    [launch] = plan([Piece(0, 511, 1)])
    assert launch.tiles * SHAPE.heads * launch.splits == 64


def test_only_hopper_gets_the_tiles_that_need_its_shared_memory():
    assert [tuning_for(one) for one in ((8, 0), (8, 9), (9, 0), (12, 0))] == [AMPERE, AMPERE, HOPPER, AMPERE]
