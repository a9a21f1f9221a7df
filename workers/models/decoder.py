"""The forward pass of every supported family."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.interface import KVShape
from ..checkpoint.model_config import Architecture
from ..checkpoint.vision_families import TOWER_PREFIXES
from ..layers.decoder_layer import Norm, PassInputs, kv_shape, plain_layer
from ..layers.embedding import embedding_and_head
from ..layers.weight_loader import Parameters


@dataclass(frozen=True, slots=True)
class States:
    final: Tensor  # after the last norm
    tapped: dict[int, Tensor]  # the residual as it enters some layers; one past the last is what leaves it


class Decoder:
    def __init__(self, model: Architecture, parameters: Parameters, max_length: int) -> None:
        self.architecture, self.parameters, self.max_length = model, parameters, max_length
        self.embedding, self.head = embedding_and_head(model, parameters)
        self.cos_sin = parameters.rotations(model.rope, max_length)
        self._layers = [
            plain_layer(model, index, f"model.layers.{index}", self.cos_sin, parameters)
            for index in range(len(model.windows))
        ]
        self._norm = Norm("model.norm", model.hidden_size, model.norm_eps, parameters)
        self.linears, axes = list(parameters.linears), model.rope.axes
        self.rope_axes = torch.tensor(axes * 2, device=parameters.ops.device) if axes else None  # by column of cos_sin
        parameters.weights.leave(*(f"{prefix}." for prefix in model.mtp_prefixes), *TOWER_PREFIXES)
        parameters.weights.check_all_taken()

    def kv_shape(self, block_size: int) -> KVShape:
        return kv_shape(self.architecture, self.parameters, block_size)

    def forward(self, residual: Tensor, inputs: PassInputs, taps: tuple[int, ...] = ()) -> States:
        """`residual` starts as the embedded tokens."""
        update, tapped = None, {}
        for index, (norm, layer) in enumerate(self._layers):
            x = norm(residual, update)
            if index in taps:
                tapped[index] = residual.clone()
            update = layer.forward(x, residual, inputs)
        return States(self._norm(residual, update), tapped | {len(self._layers): residual})
