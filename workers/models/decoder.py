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

    is_batch_invariant = True

    def __init__(
        self,
        model_config: ModelConfig,
        loader: WeightLoader,
        *,
        embedding: VocabParallelEmbedding,
        layers: Sequence[DecoderLayer],
        norm: RMSNorm,
        head: LMHead,
        input_scale: float = 1.0,
    ) -> None:
        """`input_scale` multiplies the embeddings. A draft head that shares them gets them without it."""
        self._input_scale = input_scale
        self.model_config = model_config
        self.loader = loader
        self.max_length = loader.max_length
        self.embedding = embedding
        self.head = head
        self._layers = layers
        self._norm = norm
        self.cache_specs = cache_specs_of(layer.attention for layer in layers)
        parts = [part for layer in layers for part in (layer.attention, layer.mlp) if part]
        self.linears = [linear for part in parts for linear in part.linears]
        rope = model_config.attentions[0].rope
        self.cos_sin = loader.rotary_tables.cos_sin(rope, loader.max_length, loader.ops.device)
        self.rope_axes = column_axes(rope, loader.ops.device)

    @staticmethod
    @abstractmethod
    def describe(hf_config: HFConfig) -> ModelConfig: ...

    def allocate_cache(
        self, num_blocks: int, block_size: int, num_window_blocks: int = 0, num_state_slots: int = 0, num_nodes: int = 0
    ) -> ModelCache:
        sizes = num_blocks, block_size, num_window_blocks, num_state_slots, num_nodes
        return ModelCache(self.cache_specs, self.loader, *sizes)

    def forward(self, hidden: Tensor, batch: ForwardBatch, tap_layers: tuple[int, ...] = ()) -> ModelOutput:
        batch = self._prepare(hidden, batch)
        residual = hidden
        update = None
        tapped = {}
        for index, layer in enumerate(self._layers):
            x = layer.input_norm(residual, update)
            if index in tap_layers:
                tapped[index] = residual.clone()
            update = layer.forward(x, residual, batch)
            if batch.images and index + 1 < batch.images.states.shape[1]:
                residual[batch.images.rows] += batch.images.states[:, index + 1]
        final = self._norm(residual, update)
        tapped[len(self._layers)] = residual
        return ModelOutput(final, tapped)

    def _prepare(self, embedded: Tensor, batch: ForwardBatch) -> ForwardBatch:
        """Makes the embeddings into the first layer's input, in place. Returns the batch as the layers get it."""
        if self._input_scale != 1:
            self.loader.ops.add_and_scale(embedded, None, self._input_scale)
        if batch.images:
            embedded[batch.images.rows] = batch.images.states[:, 0]
        return batch
