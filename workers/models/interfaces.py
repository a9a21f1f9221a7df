"""What the engine asks of a model family."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from ..checkpoint.model_config import HFConfig, ModelConfig
from ..core.cache_spec import CacheSpec
from ..layers.embedding import LMHead, VocabParallelEmbedding
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import ModelCache
from ..layers.linear import Linear
from ..layers.weight_loader import WeightLoader


@dataclass(frozen=True, slots=True)
class ModelOutput:
    final: Tensor  # after the last norm
    tapped: dict[int, Tensor]  # the residual as it enters some layers; one past the last is what leaves it


class CausalLM(Protocol):
    """One rank's part of a model, built as `cls(model_config, loader)`."""

    model_config: ModelConfig
    loader: WeightLoader
    max_length: int
    embedding: VocabParallelEmbedding
    head: LMHead
    cache_specs: dict[str, CacheSpec]  # by layer name
    linears: list[Linear]  # that a LoRA adapter may change
    cos_sin: Tensor  # the rotary table that an image's positions index
    rope_axes: Tensor | None  # the axis of each of its columns, if positions have several
    is_batch_invariant: bool  # on kernels that are; without this, speculation could change a token

    @staticmethod
    def describe(hf_config: HFConfig) -> ModelConfig:
        """Reads config.json, or raises `StartupError`. It runs before any weights are fetched, in the ingress too."""

    def allocate_cache(
        self, num_blocks: int, block_size: int, num_window_blocks: int = 0, num_state_slots: int = 0, num_nodes: int = 0
    ) -> ModelCache: ...

    def forward(self, hidden: Tensor, batch: ForwardBatch, tap_layers: tuple[int, ...] = ()) -> ModelOutput:
        """`hidden` holds the embedded tokens, and may be overwritten."""
