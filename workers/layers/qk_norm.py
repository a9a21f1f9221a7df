"""An RMS norm over all of a token's query heads at once, and one over its key heads, though ranks share them out."""

from torch import Tensor

from ...parallel.layout import scaled, shard_heads
from ..checkpoint.model_config import AttentionConfig
from .weight_loader import WeightLoader


class NormAcrossHeads:
    def __init__(self, name: str, config: AttentionConfig, eps: float, loader: WeightLoader) -> None:
        """`name` is the attention's."""
        self._ops = loader.ops
        self._tp = tp = loader.mesh.tp
        self._eps = eps
        ranks = [shard_heads(config.num_heads, config.num_kv_heads, rank, tp.size) for rank in range(tp.size)]
        self._parts: list[tuple[slice, Tensor, float]] = []  # the columns, their weights, and their share of the mean
        first = 0
        for kind, num_heads in enumerate((config.num_heads, config.num_kv_heads)):
            heads = ranks[tp.rank][kind]
            num_holders = sum(held[kind] == heads for held in ranks)  # a repeated KV head must count once
            width = num_heads * config.head_dim
            weight = loader.vector(f"{name}.{config.qk_norm_names[kind]}.weight", width, scaled(heads, config.head_dim))
            self._parts.append((slice(first, first + len(weight)), weight, 1 / (width * num_holders)))
            first += len(weight)

    def __call__(self, qkv: Tensor) -> None:
        """In place."""
        for columns, weight, share in self._parts:
            mean_squares = self._tp.all_reduce(self._ops.sum_squares(qkv[:, columns], share))
            self._ops.norm_by(qkv[:, columns], mean_squares, weight, self._eps)
