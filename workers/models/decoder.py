"""The frame that the families share: an embedding, a stack of layers, a final norm and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from ..checkpoint.model_config import HFConfig, ModelConfig
from ..layers.decoder_layer import DecoderLayer, cache_specs_of
from ..layers.embedding import LMHead, VocabParallelEmbedding
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import ModelCache
from ..layers.norm import RMSNorm
from ..layers.rotary import column_axes
from ..layers.weight_loader import WeightLoader
from .interfaces import ModelOutput


class Decoder(ABC):
    """A `CausalLM` made of the parts that a family loads."""

    def __init__(
        self,
        model_config: ModelConfig,
        loader: WeightLoader,
        *,
        embedding: VocabParallelEmbedding,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        head: LMHead,
    ) -> None:
        self.model_config = model_config
        self.loader = loader
        self.max_length = loader.max_length
        self.embedding = embedding
        self.head = head
        self._layers = layers
        self._norm = norm
        self.cache_specs = cache_specs_of(layer.attention for layer in layers)
        self.linears = [linear for layer in layers for linear in layer.attention.linears + layer.mlp.linears]
        self.cos_sin = layers[0].attention.cos_sin
        self.rope_axes = column_axes(model_config.layers[0].attention.rope, loader.ops.device)

    @staticmethod
    @abstractmethod
    def describe(hf_config: HFConfig) -> ModelConfig: ...

    def allocate_cache(self, num_blocks: int, block_size: int, num_window_blocks: int = 0) -> ModelCache:
        return ModelCache(self.cache_specs, self.loader, num_blocks, block_size, num_window_blocks)

    def forward(self, hidden: Tensor, batch: ForwardBatch, tap_layers: tuple[int, ...] = ()) -> ModelOutput:
        residual = hidden
        update = None
        tapped = {}
        for index, layer in enumerate(self._layers):
            x = layer.input_norm(residual, update)
            if index in tap_layers:
                tapped[index] = residual.clone()
            update = layer.forward(x, residual, batch)
        final = self._norm(residual, update)
        tapped[len(self._layers)] = residual
        return ModelOutput(final, tapped)
