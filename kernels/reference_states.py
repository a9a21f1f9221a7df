"""The reference's recurrent layers, one row at a time."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from .interface import AttentionMetadata, Trees
from .states import (
    L2_EPS,
    NO_SLOT,
    Convolution,
    DeltaRule,
    LinearAttentionWeights,
    StateCache,
    StateShape,
    StateTables,
    by_key_head,
)

_Step = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From the state before a row: the row's output and its record."""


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
    rule = weights.rule
    inputs = by_key_head(qkv.float(), weights.columns, shape)
    ba = ba.float().unflatten(1, (-1, shape.heads, shape.group))
    steps = functional.softplus(ba[:, -1] + weights.dt_bias.view(shape.heads, -1))
    if not isinstance(rule, DeltaRule):
        steps = steps.clamp(*rule.step_limits)
    decays = (-weights.decay_rates.view(shape.heads, -1) * steps).exp()

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        mixed = functional.silu(_convolve(state, inputs[row], weights.conv, shape))
        query, key, values = mixed.tensor_split([shape.key_dim, 2 * shape.key_dim], -1)
        values = values.unflatten(1, (shape.group, -1))
        decayed = decays[row, ..., None, None] * _parts(state, shape)[1]
        if isinstance(rule, DeltaRule):
            query = _unit(query) * shape.key_dim**-0.5
            key = _unit(key)
            deltas = ba[row, 0, ..., None].sigmoid() * (values - torch.einsum("hgvk,hk->hgv", decayed, key))
        else:
            deltas = steps[row, ..., None] * values
        out = torch.einsum("hgvk,hk->hgv", decayed + deltas[..., None] * key[:, None, None], query)
        if not isinstance(rule, DeltaRule):
            out += rule.skip.view(shape.heads, -1, 1) * values
        return out, torch.cat([inputs[row], key, deltas.flatten(1), decays[row]], 1)

    out = _run(step, layout, tables, cache, layer)
    if isinstance(rule, DeltaRule):
        out = functional.rms_norm(out, (shape.value_dim,), rule.norm, rule.eps)
    is_sigmoid = isinstance(rule, DeltaRule) and rule.sigmoid_gate
    return out.flatten(1) * (z.float().sigmoid() if is_sigmoid else functional.silu(z.float()))


def short_conv(
    bcx: Tensor, conv: Convolution, layout: AttentionMetadata, tables: StateTables, cache: StateCache, layer: int
) -> Tensor:
    b, c, x = bcx.float().unflatten(1, (3, cache.shape.heads, -1)).unbind(1)

    def step(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        inputs = b[row] * x[row]
        out = c[row] * _convolve(state, inputs, conv, cache.shape)
        return out[:, None], functional.pad(inputs, (0, cache.records.shape[-1] - inputs.shape[-1]))

    return _run(step, layout, tables, cache, layer).flatten(1)


def commit_states(
    cache: StateCache, tables: StateTables, trees: Trees, paths: Tensor, req_indices: Tensor, lengths: Tensor
) -> None:
    for tree, (start, end) in enumerate(pairwise(trees.starts.tolist())):
        if end - start < 2:
            continue
        req_index = int(req_indices[start])
        state = cache.states[:, int(tables.slots[req_index])]
        for row in paths[start + 1 : end].tolist():
            if row < 0:
                break
            _apply(state, cache.records[:, start - tree + row - 1], cache.shape)
            if (slot := _checkpoint(tables, req_index, int(lengths[start + row]))) != NO_SLOT:
                cache.states[:, slot] = state


def _run(step: _Step, layout: AttentionMetadata, tables: StateTables, cache: StateCache, layer: int) -> Tensor:
    """[rows, key heads, group, value_dim]"""
    shape = cache.shape
    out = cache.states.new_zeros(len(layout.positions), shape.heads, shape.group, shape.value_dim)
    records = iter(cache.records[layer])
    for segment, (first, end) in enumerate(pairwise(layout.row_starts.tolist())):
        req_index = int(layout.req_indices[segment])
        if tables.slots[req_index] == NO_SLOT:
            continue
        root = cache.states[layer, tables.slots[req_index]]
        if layout.kv_starts[segment] == 0:
            root.zero_()
        by_ancestors = {0: root}
        for row in range(first, end):
            ancestors = int(layout.ancestors[row])
            state = root
            if ancestors:
                own_bit = 1 << ancestors.bit_length() - 1
                state = by_ancestors[ancestors] = by_ancestors[ancestors ^ own_bit].clone()
            out[row], record = step(state, row)
            _apply(state, record, shape)
            if ancestors:
                next(records).copy_(record)
            elif (slot := _checkpoint(tables, req_index, int(layout.positions[row]) + 1)) != NO_SLOT:
                cache.states[layer, slot] = root
    return out


def _convolve(state: Tensor, inputs: Tensor, conv: Convolution, shape: StateShape) -> Tensor:
    window, _ = _parts(state, shape)
    return (torch.cat([window, inputs[:, None]], 1) * conv.taps).sum(1) + conv.bias


def _apply(state: Tensor, record: Tensor, shape: StateShape) -> None:
    window, matrices = _parts(state, shape)
    inputs, key, deltas, decays = record.split(
        [shape.channels, shape.key_dim, shape.group * shape.value_dim, shape.group], -1
    )
    window.copy_(torch.cat([window[..., 1:, :], inputs[..., None, :]], -2))
    matrices *= decays[..., None, None]
    matrices += deltas.unflatten(-1, (shape.group, -1, 1)) * key[..., None, None, :]


def _parts(state: Tensor, shape: StateShape) -> tuple[Tensor, Tensor]:
    window, matrices = state.tensor_split([shape.window_size], -1)
    window = window.unflatten(-1, (-1, shape.channels))
    return window, matrices.unflatten(-1, (shape.group, shape.value_dim, shape.key_dim))


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _checkpoint(tables: StateTables, req_index: int, length: int) -> int:
    blocks, rest = divmod(length, tables.block_size)
    return NO_SLOT if rest else int(tables.checkpoints[req_index, blocks - 1])
