"""All that a forward pass reads beside its hidden states."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.interface import AttentionMetadata
from .kv_cache import ModelCache


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    layout: AttentionMetadata
    cache: ModelCache
    group_rows: int  # the largest batch among the DP ranks that share experts
    adapters: Tensor | None = None  # each token's LoRA slot, or -1
    rotations: tuple[Tensor, AttentionMetadata] | None = None  # if they do not follow from the layout's positions
    window_layout: AttentionMetadata | None = None  # for layers with a window, if they have a pool of their own
