"""Replays the records of the accepted paths onto the states of every layer."""

import triton
import triton.language as tl
from torch import Tensor

from ..interface import Trees
from ..states import StateCache, StateTables
from .state_tiles import VALUE_TILE, apply_record, checkpoint_slot, matrix_offsets, state_constants

_WINDOW_TILE = tl.constexpr(128)


def commit_states(
    cache: StateCache, tables: StateTables, trees: Trees, paths: Tensor, req_indices: Tensor, lengths: Tensor
) -> None:
    shape = cache.shape
    tiles = shape.group * triton.cdiv(shape.value_dim, VALUE_TILE.value) if shape.key_dim else 0
    _commit_states[len(trees.starts) - 1, shape.layers * shape.heads, tiles + 1](
        cache.states,
        cache.records,
        trees.starts,
        paths,
        req_indices,
        lengths,
        tables.slots,
        tables.checkpoints,
        tables.checkpoints.shape[1],
        cache.states.shape[1],
        cache.records.shape[1],
        KEY_TILE=triton.next_power_of_2(shape.key_dim or 1),
        num_warps=1,
        **state_constants(cache, tables),
    )


@triton.jit(do_not_specialize=["starts", "req_indices", "lengths", "table_width", "num_slots", "num_records"])
def _commit_states(
    states: tl.tensor,
    records: tl.tensor,
    starts: tl.tensor,
    paths: tl.tensor,
    req_indices: tl.tensor,
    lengths: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    table_width: tl.int32,
    num_slots: tl.int32,
    num_records: tl.int32,
    KEY_TILE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    RECORD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """One tree, layer and key head. The last program along the third axis has the window, and the others a tile."""
    WINDOW_SIZE: tl.constexpr = (CONV_SIZE - 1) * CHANNELS
    tree = tl.program_id(0)
    layer = (tl.program_id(1) // HEADS).to(tl.int64)
    head = tl.program_id(1) % HEADS
    root = tl.load(starts + tree)
    depths = tl.arange(0, 64)
    path = tl.load(paths + root + depths, root + depths < tl.load(starts + tree + 1), other=-1)
    num_accepted = tl.sum((path > 0).to(tl.int32))
    if num_accepted == 0:
        return
    req_index = tl.load(req_indices + root).to(tl.int64)
    checkpoints += req_index * table_width
    length = tl.load(lengths + root)
    states += (layer * num_slots * HEADS + head) * STATE_SIZE
    state = states + tl.load(slots + req_index).to(tl.int64) * HEADS * STATE_SIZE
    records += ((layer * num_records + root - tree - 1) * HEADS + head) * RECORD_SIZE  # by the row in the tree

    if tl.program_id(2) == tl.num_programs(2) - 1:
        for depth in range(1, num_accepted + 1):
            saved = checkpoint_slot(checkpoints, length + depth, BLOCK_SIZE)
            if saved >= 0:
                target = states + saved * HEADS * STATE_SIZE
                _write_window(target, state, records, paths + root, depth, HEADS * RECORD_SIZE, CONV_SIZE, CHANNELS)
        _write_window(state, state, records, paths + root, num_accepted, HEADS * RECORD_SIZE, CONV_SIZE, CHANNELS)
    else:
        member = tl.program_id(2) % GROUP
        values = tl.program_id(2) // GROUP * VALUE_TILE + tl.arange(0, VALUE_TILE)
        keys = tl.arange(0, KEY_TILE)
        offsets, inside = matrix_offsets(member, values, keys, WINDOW_SIZE, KEY_DIM, VALUE_DIM)
        matrix = tl.load(state + offsets, inside, other=0.0)
        for depth in range(1, num_accepted + 1):
            record = records + tl.load(paths + root + depth) * HEADS * RECORD_SIZE
            matrix = apply_record(matrix, record, member, values, keys, GROUP, KEY_DIM, VALUE_DIM, CHANNELS)
            saved = checkpoint_slot(checkpoints, length + depth, BLOCK_SIZE)
            if saved >= 0:
                tl.store(states + saved * HEADS * STATE_SIZE + offsets, matrix, inside)
        tl.store(state + offsets, matrix, inside)


@triton.jit
def _write_window(
    target: tl.tensor,
    window: tl.tensor,
    records: tl.tensor,
    path: tl.tensor,
    depth: tl.tensor,
    RECORD_STRIDE: tl.constexpr,
    CONV_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """The window after the path's node at `depth`, from the root's. The oldest tap goes first, so both may be one."""
    for tap in tl.static_range(CONV_SIZE - 1):
        source = depth + tap - (CONV_SIZE - 2)  # a depth; the root's window ends at 0
        record = records + tl.load(path + source, source > 0, other=1) * RECORD_STRIDE
        tl.debug_barrier()
        for first in range(0, CHANNELS, _WINDOW_TILE):
            channels = first + tl.arange(0, _WINDOW_TILE)
            inside = channels < CHANNELS
            drafted = tl.load(record + channels, inside & (source > 0), other=0.0)
            known = tl.load(window + (depth + tap) * CHANNELS + channels, inside & (source <= 0), other=0.0)
            tl.store(target + tap * CHANNELS + channels, tl.where(source > 0, drafted, known), inside)
