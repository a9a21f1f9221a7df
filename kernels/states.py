"""The arguments of the operations on recurrent layers, which keep a state for each sequence in place of KV.

Every row, whether of a prompt or a draft, takes the same float32 step from its parent's state. So a state's bits depend
only on its tokens. A pass stores the state after a segment's known tokens, and only a small record for each draft
node. `Ops.commit_states` then replays the records of the accepted path.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

NO_SLOT = -1

L2_EPS = 1e-6
"""Added to the sum of squares of a query or a key."""

SOFTPLUS_THRESHOLD = 20.0
"""Above this, softplus(x) is x."""


@dataclass(frozen=True, slots=True)
class StateShape:
    """A short convolution has no keys: its state is the window alone, over one value head's channels."""

    layers: int
    heads: int  # key heads
    group: int  # value heads of each
    key_dim: int
    value_dim: int
    conv_size: int

    @property
    def channels(self) -> int:
        """That one key head convolves: its query, its key and its values."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def window_size(self) -> int:
        """Of one key head's earlier inputs to the convolution."""
        return (self.conv_size - 1) * self.channels


@dataclass(frozen=True, slots=True)
class StateCache:
    """Both tensors are float32. Their last dimension has the layout of the back end that allocated them."""

    states: Tensor  # [layers, slots, key heads, ...]
    records: Tensor  # [layers, draft nodes of a whole step, key heads, ...]
    shape: StateShape


@dataclass(frozen=True, slots=True)
class StateTables:
    """Tensors are int32 and contiguous."""

    slots: Tensor  # [requests] of the running state. With NO_SLOT the rows are padding, and give zeros.
    checkpoints: Tensor  # [requests, blocks] the slot that gets a copy of the state as that block ends, or NO_SLOT
    block_size: int


@dataclass(frozen=True, slots=True)
class Convolution:
    """Over time, each channel by itself. Here and below, tensors are contiguous, and float32 unless marked."""

    taps: Tensor  # [key heads, conv_size, channels]; the last meets the row itself
    bias: Tensor  # [key heads, channels]


@dataclass(frozen=True, slots=True)
class DeltaRule:
    """Keys and queries get unit length. A row adds sigmoid(b) times what the state lacks of its value.

    Each value head's output is normed, and then gated.
    """

    norm: Tensor  # [value_dim]
    eps: float
    sigmoid_gate: bool = False  # else SiLU


@dataclass(frozen=True, slots=True)
class SelectiveScan:
    """Mamba-2, whose C, B and x are the query, the key and the value. A row adds its value times its time step.

    The output is gated by SiLU. Its norm spans several heads, and is left to the caller.
    """

    skip: Tensor  # [value heads] the share of a row's own value in its output
    step_limits: tuple[float, float] = (0.0, math.inf)


@dataclass(frozen=True, slots=True)
class LinearAttentionWeights:
    """A row's time step is softplus(a + dt_bias), and it decays the state by exp(-step * decay rate)."""

    columns: Tensor  # [key heads, 3] int32: where the query, the key and the values start in a row of the inputs
    conv: Convolution
    decay_rates: Tensor  # [value heads] exp(A_log)
    dt_bias: Tensor  # [value heads]
    rule: DeltaRule | SelectiveScan


def allocate_plain_states(shape: StateShape, slots: int, nodes: int, device: torch.device) -> StateCache:
    """The layout that the reference and the GPU share.

    A state is the window, [conv_size - 1, channels] with the oldest first, and then [group, value_dim, key_dim].
    A record is the node's inputs to the convolution, its key, each value head's delta, and then each one's decay.
    """
    state_size = shape.window_size + shape.group * shape.value_dim * shape.key_dim
    record_size = shape.channels + shape.key_dim + shape.group * (shape.value_dim + 1)
    states = torch.empty(shape.layers, slots, shape.heads, state_size, dtype=torch.float32, device=device)
    return StateCache(states, states.new_empty(shape.layers, nodes, shape.heads, record_size), shape)


def head_columns(shape: StateShape) -> Tensor:
    """`LinearAttentionWeights.columns` for a row of all queries, all keys and all values."""
    heads = torch.arange(shape.heads, dtype=torch.int32)
    keys = (shape.heads + heads) * shape.key_dim
    values = 2 * shape.heads * shape.key_dim + heads * shape.group * shape.value_dim
    return torch.stack([heads * shape.key_dim, keys, values], 1)


def by_key_head(inputs: Tensor, columns: Tensor, shape: StateShape) -> Tensor:
    """From rows whose parts start at `columns` to [..., key heads, channels]."""
    widths = shape.key_dim, shape.key_dim, shape.group * shape.value_dim
    parts = [columns[:, [kind]] + torch.arange(width, device=columns.device) for kind, width in enumerate(widths)]
    return inputs[..., torch.cat(parts, 1)]
