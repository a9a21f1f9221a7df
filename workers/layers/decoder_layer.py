"""What a stack asks of its layers. Each family arranges the norms, the attention and the MLP within one."""

from collections.abc import Iterable
from typing import Protocol

from torch import Tensor

from ..checkpoint.model_config import AttentionConfig, LatentAttentionConfig, ModelConfig
from ..checkpoint.recurrent_config import DeltaNetConfig, Mamba2Config, RecurrentConfig, ShortConvConfig
from ..core.cache_spec import CacheSpec
from .attention import Attention
from .convolution import ShortConv
from .delta_net import GatedDeltaNet
from .forward_batch import ForwardBatch
from .latent_attention import LatentAttention
from .mamba import Mamba2
from .mlp import MLP
from .moe import FusedMoE
from .norm import NoNorm, RMSNorm
from .weight_loader import WeightLoader

AnyAttention = Attention | LatentAttention | GatedDeltaNet | Mamba2 | ShortConv


class DecoderLayer(Protocol):
    """A layer leaves its last update for the next norm to add to the residual, which saves a kernel."""

    @property
    def input_norm(self) -> RMSNorm | NoNorm:
        """The stack calls it, and can then tap the residual that enters this layer."""

    @property
    def attention(self) -> AnyAttention | None: ...

    @property
    def mlp(self) -> MLP | FusedMoE | None: ...

    def forward(self, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor | None:
        """`x` is the normed `residual`, which the layer adds to in place. Returns any update that is still to add."""


def build_attention(
    model: ModelConfig,
    config: AttentionConfig | RecurrentConfig,
    prefix: str,
    loader: WeightLoader,
    input_size: int | None = None,
) -> AnyAttention:
    match config:
        case DeltaNetConfig():
            return GatedDeltaNet(model, config, prefix, loader)
        case Mamba2Config():
            return Mamba2(model, config, prefix, loader)
        case ShortConvConfig():
            return ShortConv(model, config, prefix, loader)
        case LatentAttentionConfig():
            return LatentAttention(model, config, prefix, loader)
    return Attention(model, config, prefix, loader, input_size, model.norm_offset)


def cache_specs_of(attentions: Iterable[AnyAttention | None]) -> dict[str, CacheSpec]:
    return {attention.cache_name: attention.cache_spec for attention in attentions if attention}
