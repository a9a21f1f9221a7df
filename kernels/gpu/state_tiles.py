"""What the pass and the commit share of the plain layout of states. A program holds [VALUE_TILE, key_dim] of one."""

import triton
import triton.language as tl

from ..states import NO_SLOT, StateCache, StateTables

VALUE_TILE = tl.constexpr(16)
_NO_SLOT = tl.constexpr(NO_SLOT)


def state_constants(cache: StateCache, tables: StateTables) -> dict[str, int]:
    shape = cache.shape
    return {
        "HEADS": shape.heads,
        "GROUP": shape.group,
        "KEY_DIM": shape.key_dim,
        "VALUE_DIM": shape.value_dim,
        "CONV_SIZE": shape.conv_size,
        "CHANNELS": shape.channels,
        "STATE_SIZE": cache.states.shape[-1],
        "RECORD_SIZE": cache.records.shape[-1],
        "BLOCK_SIZE": tables.block_size,
    }


@triton.jit
def matrix_offsets(
    member: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    WINDOW_SIZE: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Within a key head's state, and which of them exist. `member` counts its value heads."""
    offsets = WINDOW_SIZE + (member * VALUE_DIM + values[:, None]) * KEY_DIM + keys[None, :]
    return offsets, (values[:, None] < VALUE_DIM) & (keys[None, :] < KEY_DIM)


@triton.jit
def apply_record(
    matrix: tl.tensor,
    record: tl.tensor,
    member: tl.tensor,
    values: tl.tensor,
    keys: tl.tensor,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A product and then an explicit fused multiply-add, as in the pass: no compiler can contract that otherwise."""
    key = tl.load(record + CHANNELS + keys, keys < KEY_DIM, other=0.0)
    delta = tl.load(record + CHANNELS + KEY_DIM + member * VALUE_DIM + values, values < VALUE_DIM, other=0.0)
    decay = tl.load(record + CHANNELS + KEY_DIM + GROUP * VALUE_DIM + member)
    return tl.fma(delta[:, None], key[None, :], matrix * decay)


@triton.jit
def checkpoint_slot(checkpoints: tl.tensor, length: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """`checkpoints` is one request's row of the table."""
    return tl.load(checkpoints + length // BLOCK_SIZE - 1, length % BLOCK_SIZE == 0, other=_NO_SLOT).to(tl.int64)
