"""What a stack asks of its layers. Each family arranges the norms, the attention and the MLP within one."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from ..core.cache_spec import AttentionSpec
from .attention import Attention
from .forward_batch import ForwardBatch
from .mlp import GatedMLP
from .moe import FusedMoE
from .norm import RMSNorm


class DecoderLayer(Protocol):
    """A layer leaves its last update for the next norm to add to the residual, which saves a kernel."""

    @property
    def input_norm(self) -> RMSNorm:
        """The stack calls it, and can then tap the residual that enters this layer."""

    @property
    def attention(self) -> Attention: ...

    @property
    def mlp(self) -> GatedMLP | FusedMoE: ...

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """`x` is the normed `residual`, which the layer adds to in place. Returns the update that is still to add."""


def cache_specs_of(attentions: Iterable[Attention]) -> dict[str, AttentionSpec]:
    return {attention.name: attention.cache_spec for attention in attentions}
