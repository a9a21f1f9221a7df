"""What a layer keeps of each sequence. Layers with equal specs form a group, which has tensors of its own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionSpec:
    """Keys and values. The sizes are the whole model's, so that every rank forms the same groups."""

    num_kv_heads: int
    head_dim: int
    dtype: str
    window: int = 0  # 0 sees everything
