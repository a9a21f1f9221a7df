"""What a layer keeps of each sequence. Layers with equal specs form a group, which has tensors of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values. The sizes are the whole model's, so that every rank forms the same groups."""

    num_kv_heads: int
    head_dim: int
    dtype: str
    window: int = 0  # 0 sees everything
    latent_dim: int = 0  # if not 0, only keys are kept: a value is the first so many elements of its key


@dataclass(frozen=True)
class StateSpec:
    """A recurrent state, which does not grow with the sequence."""

    num_kv_heads: int  # key heads
    group: int  # value heads of each
    key_dim: int
    value_dim: int
    conv_size: int
    num_norm_groups: int = 0  # of key heads that are normed together. A rank has whole groups, or a part of one.


CacheSpec = AttentionSpec | StateSpec
