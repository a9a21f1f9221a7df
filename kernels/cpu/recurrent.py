"""The operations on recurrent states."""

import math

import torch
from torch import Tensor, float32

from ..interface import AttentionMetadata, Trees
from ..states import (
    NO_SLOT,
    Convolution,
    DeltaRule,
    LinearAttentionWeights,
    SelectiveScan,
    StateCache,
    StateShape,
    StateTables,
)
from . import causal_conv, linear_attention
from .compiling import FLOATS, INT, INTS, Pointer, kernel
from .memory import Arena
from .pool import ThreadPool, addresses_of
from .scalars import advance
from .state_layout import (
    checkpoint_slot,
    copy,
    native_state_layout,
    panel_offset,
    shift_window,
    state_layout,
    update_panel,
)


class Recurrent:
    def __init__(self, pool: ThreadPool) -> None:
        self._run = pool.run

    def allocate_states(self, shape: StateShape, slots: int, nodes: int) -> StateCache:
        layout = state_layout(*_sizes(shape))
        states = Arena().zeros((shape.layers, slots, shape.heads, layout.state_size), float32)
        records = Arena().zeros((shape.layers, nodes, shape.heads, layout.record_size), float32)
        return StateCache(states, records, shape)

    def linear_attention(
        self,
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
        out = torch.empty(z.shape, dtype=float32)
        self._run(
            linear_attention.linear_attention,
            float32,
            len(layout.req_indices) * shape.heads,
            *addresses_of(out, qkv, z, ba, weights.columns, weights.conv.taps, weights.conv.bias),
            *addresses_of(weights.decay_rates, weights.dt_bias),
            *_pass_addresses(layout, tables, cache, layer),
            qkv.stride(0),
            z.stride(0),
            ba.stride(0),
            tables.checkpoints.shape[1],
            tables.block_size,
            shape.heads,
            *_sizes(shape),
            *_rule_arguments(weights.rule),
        )
        return out

    def short_conv(
        self,
        bcx: Tensor,
        conv: Convolution,
        layout: AttentionMetadata,
        tables: StateTables,
        cache: StateCache,
        layer: int,
    ) -> Tensor:
        shape = cache.shape
        out = torch.empty(len(bcx), shape.heads * shape.channels, dtype=float32)
        self._run(
            causal_conv.short_conv,
            float32,
            len(layout.req_indices) * shape.heads,
            *addresses_of(out, bcx, conv.taps, conv.bias),
            *_pass_addresses(layout, tables, cache, layer),
            tables.checkpoints.shape[1],
            tables.block_size,
            shape.heads,
            shape.channels,
            shape.conv_size,
        )
        return out

    def commit_states(
        self, cache: StateCache, tables: StateTables, trees: Trees, paths: Tensor, req_indices: Tensor, lengths: Tensor
    ) -> None:
        shape = cache.shape
        self._run(
            _commit,
            float32,
            (len(trees.starts) - 1) * shape.layers * shape.heads,
            *addresses_of(cache.states, cache.records, trees.starts, paths, req_indices, lengths),
            *addresses_of(tables.slots, tables.checkpoints),
            tables.checkpoints.shape[1],
            tables.block_size,
            cache.states.shape[1],
            cache.records.shape[1],
            shape.layers,
            shape.heads,
            *_sizes(shape),
        )


def _pass_addresses(layout: AttentionMetadata, tables: StateTables, cache: StateCache, layer: int) -> list[int]:
    segments = layout.row_starts, layout.kv_starts, layout.tree_starts, layout.req_indices
    stores = cache.states[layer], cache.records[layer]
    return [*addresses_of(*stores, layout.ancestors, *segments, tables.slots, tables.checkpoints)]


def _rule_arguments(rule: DeltaRule | SelectiveScan) -> tuple[float, ...]:
    if isinstance(rule, DeltaRule):
        return rule.norm.data_ptr(), True, rule.sigmoid_gate, rule.eps, 0.0, math.inf
    return rule.skip.data_ptr(), False, False, 0.0, *rule.step_limits


def _sizes(shape: StateShape) -> tuple[int, int, int, int]:
    return shape.group, shape.key_dim, shape.value_dim, shape.conv_size


@kernel(FLOATS, FLOATS, *[INTS] * 6, *[INT] * 10)
def _commit(task: int, arguments: Pointer) -> None:
    (
        states,
        records,
        starts,
        paths,
        req_indices,
        lengths,
        slots,
        checkpoints,
        table_width,
        block_size,
        num_slots,
        num_records,
        layers,
        heads,
        group,
        key_dim,
        value_dim,
        conv_size,
    ) = arguments[0]
    layout = native_state_layout(group, key_dim, value_dim, conv_size)
    tree, place = divmod(task, layers * heads)
    layer, head = divmod(place, heads)
    root = starts[tree]
    req_index = req_indices[root]
    states = advance(states, (layer * num_slots * heads + head) * layout.state_size)
    state = advance(states, slots[req_index] * heads * layout.state_size)
    for depth in range(1, starts[tree + 1] - root):
        row = paths[root + depth]
        if row < 0:
            break
        node = root - tree + row - 1
        record = advance(records, ((layer * num_records + node) * heads + head) * layout.record_size)
        shift_window(state, record, layout)
        for value_head in range(group):
            for panel in range(layout.panels):
                matrix = advance(state, panel_offset(value_head, panel, layout))
                update_panel(matrix, matrix, record, value_head, panel, layout)
        slot = checkpoint_slot(advance(checkpoints, req_index * table_width), lengths[root + row], block_size)
        if slot != NO_SLOT:
            copy(advance(states, slot * heads * layout.state_size), state, layout.state_size)
