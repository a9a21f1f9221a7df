"""How one key head's state and records are laid out, and how a record moves a state on.

A state is the convolution's window, [conv_size - 1, channels] with the oldest first, and then each value head's panels.
A record is a row's inputs to the convolution, its query, key and values, and then each value head's delta.
"""

from typing import NamedTuple

from ..states import NO_SLOT
from .compiling import Pointer, inlined
from .scalars import advance
from .state_panels import PANEL, update

DECAY, BETA, OVERLAP, CORRECTION, SKIP = range(5)
"""What follows a value head's delta in a record. The overlap is the query's product with the key.

The delta is BETA * (value - CORRECTION * key @ state), and the output has SKIP times the value.
"""


class StateLayout(NamedTuple):
    """Sizes and offsets are in floats."""

    group: int
    key_dim: int
    value_dim: int
    conv_size: int
    channels: int
    panels: int  # of each value head
    panels_at: int
    state_size: int
    deltas_at: int
    delta_size: int
    record_size: int


def state_layout(group: int, key_dim: int, value_dim: int, conv_size: int) -> StateLayout:
    channels = 2 * key_dim + group * value_dim
    panels = -(-value_dim // PANEL)
    panels_at = -(-(conv_size - 1) * channels // PANEL) * PANEL
    state_size = panels_at + group * panels * key_dim * PANEL
    deltas_at = -(-2 * channels // PANEL) * PANEL
    delta_size = (panels + 1) * PANEL
    record_size = deltas_at + group * delta_size
    return StateLayout(
        group,
        key_dim,
        value_dim,
        conv_size,
        channels,
        panels,
        panels_at,
        state_size,
        deltas_at,
        delta_size,
        record_size,
    )


native_state_layout = inlined(state_layout)


@inlined
def panel_offset(value_head: int, panel: int, layout: StateLayout) -> int:
    return layout.panels_at + (value_head * layout.panels + panel) * layout.key_dim * PANEL


@inlined
def delta_of(record: Pointer, value_head: int, layout: StateLayout) -> Pointer:
    return advance(record, layout.deltas_at + value_head * layout.delta_size)


@inlined
def factors_of(record: Pointer, value_head: int, layout: StateLayout) -> Pointer:
    """Indexed by DECAY and the others."""
    return advance(delta_of(record, value_head, layout), layout.panels * PANEL)


@inlined
def shift_window(window: Pointer, record: Pointer, layout: StateLayout) -> None:
    channels = layout.channels
    for tap in range(layout.conv_size - 2):
        copy(advance(window, tap * channels), advance(window, (tap + 1) * channels), channels)
    copy(advance(window, (layout.conv_size - 2) * channels), record, channels)


@inlined
def update_panel(
    target: Pointer, source: Pointer, record: Pointer, value_head: int, panel: int, layout: StateLayout
) -> None:
    key = advance(record, layout.channels + layout.key_dim)
    delta = advance(delta_of(record, value_head, layout), panel * PANEL)
    update(target, source, factors_of(record, value_head, layout)[DECAY], key, delta, layout.key_dim)


@inlined
def checkpoint_slot(checkpoints: Pointer, length: int, block_size: int) -> int:
    """`checkpoints` is one request's row of the table."""
    return NO_SLOT if length % block_size else checkpoints[length // block_size - 1]


@inlined
def copy(target: Pointer, source: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@inlined
def clear(x: Pointer, count: int) -> None:
    for index in range(count):
        x[index] = 0
