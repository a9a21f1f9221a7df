"""Gated DeltaNet and Mamba-2: all rows convolve at once, each segment recurs in order, and all rows are gated.

The recurrence takes a prompt's rows one by one as well, since a chunked form would round otherwise than decoding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..interface import AttentionMetadata
from ..states import L2_EPS, SOFTPLUS_THRESHOLD, DeltaRule, LinearAttentionWeights, StateCache, StateTables
from .causal_conv import INDICES, convolve_row, copy_window, nodes_before, pass_arguments, segment_of
from .state_tiles import VALUE_TILE, apply_record, checkpoint_slot, matrix_offsets, state_constants

_L2_EPS = tl.constexpr(L2_EPS)
_SOFTPLUS_THRESHOLD = tl.constexpr(SOFTPLUS_THRESHOLD)


def linear_attention(
    qkv: Tensor,
    z: Tensor,
    ba: Tensor,
    weights: LinearAttentionWeights,
    layout: AttentionMetadata,
    tables: StateTables,
    cache: StateCache,
    layer: int,
) -> Tensor:
    shape = cache.shape
    rows = len(qkv)
    segments = len(layout.req_indices)
    value_heads = shape.heads * shape.group
    # A row's query, key and values for each key head, and then each value head's decay and beta.
    mixed = qkv.new_empty(rows, shape.heads, shape.channels + 2 * shape.group, dtype=torch.float32)
    windows = mixed.new_empty(segments, shape.heads, shape.window_size)
    recalled = mixed.new_empty(rows, value_heads, shape.value_dim)
    out = z.new_empty(z.shape)
    rule = weights.rule
    delta_rule = rule if isinstance(rule, DeltaRule) else None
    scan = None if isinstance(rule, DeltaRule) else rule
    arguments = pass_arguments(layout, tables, cache, layer)
    constants = state_constants(cache, tables)
    _convolve[rows, shape.heads](
        qkv,
        ba,
        weights.columns,
        weights.conv.taps,
        weights.conv.bias,
        weights.decay_rates,
        weights.dt_bias,
        mixed,
        windows,
        *arguments,
        segments,
        *(scan.step_limits if scan else (0.0, math.inf)),
        DELTA_RULE=scan is None,
        QKV_STRIDE=qkv.stride(0),
        BA_STRIDE=ba.stride(0),
        GROUP_TILE=triton.next_power_of_2(shape.group),
        CHANNEL_TILE=triton.next_power_of_2(shape.channels),
        **constants,
    )
    _recur[segments, value_heads, triton.cdiv(shape.value_dim, VALUE_TILE.value)](
        mixed,
        windows,
        recalled,
        scan and scan.skip,
        *arguments,
        KEY_TILE=triton.next_power_of_2(shape.key_dim),
        num_warps=1,
        **constants,
    )
    _gate[rows, value_heads](
        recalled,
        z,
        delta_rule and delta_rule.norm,
        out,
        delta_rule.eps if delta_rule else 0.0,
        Z_STRIDE=z.stride(0),
        VALUE_DIM=shape.value_dim,
        TILE=triton.next_power_of_2(shape.value_dim),
        SIGMOID=bool(delta_rule and delta_rule.sigmoid_gate),
        num_warps=1,
    )
    return out


@triton.jit(do_not_specialize=[*INDICES, "table_width", "segments"])
def _convolve(
    qkv: tl.tensor,
    ba: tl.tensor,
    columns: tl.tensor,
    taps: tl.tensor,
    conv_bias: tl.tensor,
    decay_rates: tl.tensor,
    dt_bias: tl.tensor,
    mixed: tl.tensor,
    windows: tl.tensor,
    ancestors: tl.tensor,
    row_starts: tl.tensor,
    kv_starts: tl.tensor,
    tree_starts: tl.tensor,
    req_indices: tl.tensor,
    states: tl.tensor,
    records: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    table_width: tl.int32,
    segments: tl.int32,
    least_step: tl.float32,
    most_step: tl.float32,
    DELTA_RULE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    CHANNEL_TILE: tl.constexpr,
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
    """One row and key head."""
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    segment = segment_of(row, row_starts, segments)
    req_index = tl.load(req_indices + segment).to(tl.int64)
    slot = tl.load(slots + req_index).to(tl.int64)
    if slot < 0:
        return

    channels = tl.arange(0, CHANNEL_TILE)
    inside = channels < CHANNELS
    is_query = channels < KEY_DIM
    is_value = channels >= 2 * KEY_DIM
    kinds = tl.minimum(channels // KEY_DIM, 2)
    total, record = convolve_row(
        qkv + tl.load(columns + 3 * head + kinds) + channels - kinds * KEY_DIM,
        (taps, conv_bias, windows),
        (segment, ancestors, row_starts, kv_starts, tree_starts),
        (states, records, slot, checkpoints + req_index * table_width),
        QKV_STRIDE,
        0,
        HEADS,
        CONV_SIZE,
        CHANNELS,
        STATE_SIZE,
        RECORD_SIZE,
        BLOCK_SIZE,
    )
    total *= tl.sigmoid(total)
    if DELTA_RULE:
        squares = total * total
        query_scale = tl.rsqrt(tl.sum(tl.where(is_query, squares, 0.0)) + _L2_EPS) * KEY_DIM**-0.5
        key_scale = tl.rsqrt(tl.sum(tl.where(is_query | is_value, 0.0, squares)) + _L2_EPS)
        total *= tl.where(is_value, 1.0, tl.where(is_query, query_scale, key_scale))
    mixed += (row * HEADS + head) * (CHANNELS + 2 * GROUP)
    tl.store(mixed + channels, total, inside)

    members = tl.arange(0, GROUP_TILE)
    in_group = members < GROUP
    value_heads = head * GROUP + members
    ba += row * BA_STRIDE + value_heads
    logits = tl.load(ba + (HEADS * GROUP if DELTA_RULE else 0), in_group, other=0.0).to(tl.float32)
    steps = _softplus(logits + tl.load(dt_bias + value_heads, in_group, other=0.0))
    steps = tl.where(steps < least_step, least_step, tl.where(steps > most_step, most_step, steps))
    decays = tl.exp(-tl.load(decay_rates + value_heads, in_group, other=0.0) * steps)
    betas = tl.sigmoid(tl.load(ba, in_group, other=0.0).to(tl.float32)) if DELTA_RULE else steps
    tl.store(mixed + CHANNELS + members, decays, in_group)
    tl.store(mixed + CHANNELS + GROUP + members, betas, in_group)

    if tl.load(ancestors + row) != 0:  # the node's record lacks only the deltas then
        tl.store(record + CHANNELS - KEY_DIM + channels, total, ~(is_query | is_value))
        tl.store(record + RECORD_SIZE - GROUP + members, decays, in_group)


@triton.jit(do_not_specialize=[*INDICES, "table_width"])
def _recur(
    mixed: tl.tensor,
    windows: tl.tensor,
    recalled: tl.tensor,
    skip: tl.tensor,
    ancestors: tl.tensor,
    row_starts: tl.tensor,
    kv_starts: tl.tensor,
    tree_starts: tl.tensor,
    req_indices: tl.tensor,
    states: tl.tensor,
    records: tl.tensor,
    slots: tl.tensor,
    checkpoints: tl.tensor,
    table_width: tl.int32,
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
    """Some values of one head, for one segment. Known tokens and nodes share the loop, and so its order of sums."""
    WINDOW_SIZE: tl.constexpr = (CONV_SIZE - 1) * CHANNELS
    segment = tl.program_id(0)
    head = tl.program_id(1) // GROUP
    member = tl.program_id(1) % GROUP
    values = tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    keys = tl.arange(0, KEY_TILE)
    has_value = values < VALUE_DIM
    first_row = tl.load(row_starts + segment).to(tl.int64)
    num_rows = tl.load(row_starts + segment + 1) - tl.load(row_starts + segment)
    recalled += (first_row * HEADS * GROUP + tl.program_id(1)) * VALUE_DIM + values
    req_index = tl.load(req_indices + segment).to(tl.int64)
    slot = tl.load(slots + req_index).to(tl.int64)
    if slot < 0:
        for place in range(num_rows):
            tl.store(recalled + place * HEADS * GROUP * VALUE_DIM, 0.0, has_value)
        return

    state = states + (slot * HEADS + head) * STATE_SIZE
    if (member == 0) & (tl.program_id(2) == 0):
        copy_window(state, windows + (segment.to(tl.int64) * HEADS + head) * WINDOW_SIZE, WINDOW_SIZE)
    start = tl.load(kv_starts + segment)
    num_known = tl.load(tree_starts + segment) - start
    offsets, inside = matrix_offsets(member, values, keys, WINDOW_SIZE, KEY_DIM, VALUE_DIM)
    matrix = tl.load(state + offsets, inside & (start > 0), other=0.0)
    records += (nodes_before(segment, row_starts, kv_starts, tree_starts) * HEADS + head) * RECORD_SIZE
    mixed += (first_row * HEADS + head) * (CHANNELS + 2 * GROUP)
    checkpoints += req_index * table_width
    applied = tl.zeros([], tl.int64)  # the nodes whose records `matrix` has
    for place in range(num_rows):
        lineage = tl.load(ancestors + first_row + place)
        node = place - num_known
        if (node >= 0) & (lineage != (applied | (tl.full([], 1, tl.int64) << tl.maximum(node, 0)))):
            tl.debug_barrier()  # other threads stored some of what this one loads
            matrix = tl.load(state + offsets, inside, other=0.0)
            for earlier in range(node):
                if (lineage >> earlier & 1) != 0:
                    record = records + earlier * HEADS * RECORD_SIZE
                    matrix = apply_record(matrix, record, member, values, keys, GROUP, KEY_DIM, VALUE_DIM, CHANNELS)
        applied = lineage

        query = tl.load(mixed + keys, keys < KEY_DIM, other=0.0)
        key = tl.load(mixed + KEY_DIM + keys, keys < KEY_DIM, other=0.0)
        value = tl.load(mixed + 2 * KEY_DIM + member * VALUE_DIM + values, has_value, other=0.0)
        matrix *= tl.load(mixed + CHANNELS + member)
        lacking = value - tl.sum(matrix * key[None, :], 1) if skip is None else value
        delta = tl.load(mixed + CHANNELS + GROUP + member) * lacking
        matrix = tl.fma(delta[:, None], key[None, :], matrix)
        output = tl.sum(matrix * query[None, :], 1)
        if skip is not None:
            output = tl.fma(value, tl.load(skip + tl.program_id(1)), output)
        tl.store(recalled, output, has_value)
        mixed += HEADS * (CHANNELS + 2 * GROUP)
        recalled += HEADS * GROUP * VALUE_DIM

        if node >= 0:
            deltas = records + node * HEADS * RECORD_SIZE + CHANNELS + KEY_DIM + member * VALUE_DIM
            tl.store(deltas + values, delta, has_value)
        else:
            if node == -1:
                tl.store(state + offsets, matrix, inside)
            saved = checkpoint_slot(checkpoints, start + place + 1, BLOCK_SIZE)
            if saved >= 0:
                tl.store(states + (saved * HEADS + head) * STATE_SIZE + offsets, matrix, inside)


@triton.jit
def _gate(
    recalled: tl.tensor,
    z: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.float32,
    Z_STRIDE: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILE: tl.constexpr,
    SIGMOID: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    values = tl.arange(0, TILE)
    inside = values < VALUE_DIM
    offsets = (row * tl.num_programs(1) + tl.program_id(1)) * VALUE_DIM + values
    x = tl.load(recalled + offsets, inside, other=0.0)
    logits = tl.load(z + row * Z_STRIDE + tl.program_id(1) * VALUE_DIM + values, inside, other=0.0).to(tl.float32)
    gates = tl.sigmoid(logits) if SIGMOID else logits * tl.sigmoid(logits)
    if weight is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / VALUE_DIM + eps) * tl.load(weight + values, inside)
    tl.store(out + offsets, x * gates, inside)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """The series keeps the digits that 1 + exp(x) would lose."""
    power = tl.exp(tl.minimum(x, _SOFTPLUS_THRESHOLD))
    series = power * (1 - power * (0.5 - power / 3))
    return tl.where(x > _SOFTPLUS_THRESHOLD, x, tl.where(power < 0.01, series, tl.log(1 + power)))
