"""The forward pass of every supported family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checkpoint.model_config import ModelConfig
from ..checkpoint.vision_families import TOWER_PREFIXES
from ..layers.decoder_layer import ForwardBatch, RMSNorm, allocate_cache, plain_layer
from ..layers.embedding import embedding_and_head
from ..layers.kv_cache import ModelCache
from ..layers.weight_loader import WeightLoader


@dataclass(frozen=True, slots=True)
class ModelOutput:
    final: Tensor  # after the last norm
    tapped: dict[int, Tensor]  # the residual as it enters some layers; one past the last is what leaves it


class Decoder:
    def __init__(self, model: ModelConfig, loader: WeightLoader, max_length: int) -> None:
        self.model_config = model
        self.loader = loader
        self.max_length = max_length
        self.embedding, self.head = embedding_and_head(model, loader)
        self.cos_sin = loader.rotations(model.rope, max_length)
        self._layers = [
            plain_layer(model, index, f"model.layers.{index}", self.cos_sin, loader)
            for index in range(len(model.windows))
        ]
        self._norm = RMSNorm("model.norm", model.hidden_size, model.norm_eps, loader)
        self.linears = list(loader.linears)
        axes = model.rope.axes
        self.rope_axes = torch.tensor(axes * 2, device=loader.ops.device) if axes else None  # by column of cos_sin
        loader.weights.leave(*(f"{prefix}." for prefix in model.mtp_prefixes), *TOWER_PREFIXES)
        loader.weights.check_all_taken()

    def allocate_cache(self, num_blocks: int, block_size: int) -> ModelCache:
        return allocate_cache(self.model_config, self.loader, num_blocks, block_size)

    def forward(self, residual: Tensor, inputs: ForwardBatch, taps: tuple[int, ...] = ()) -> ModelOutput:
        """`residual` starts as the embedded tokens."""
        update = None
        tapped = {}
        for index, (norm, layer) in enumerate(self._layers):
            x = norm(residual, update)
            if index in taps:
                tapped[index] = residual.clone()
            update = layer.forward(x, residual, inputs)
        return ModelOutput(self._norm(residual, update), tapped | {len(self._layers): residual})
