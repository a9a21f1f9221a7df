"""EAGLE 1 and 2: a block over the next token and the target's final state, read by the target's own head."""

from functools import partial

import torch
from torch import Tensor

from ..checkpoint.families import Config
from ..checkpoint.model_config import Architecture
from ..layers.decoder_layer import DecoderLayer, PassInputs, kv_shape, plain_layer
from ..layers.weight_loader import Parameters
from ..models.decoder import Decoder
from .drafter import Drafter, Features
from .head_config import embedding_of, read_block, refuse_unless


class Eagle:
    def __init__(self, block: Architecture, target: Decoder, parameters: Parameters, nested: bool) -> None:
        self._ops, hidden, self.logits = parameters.ops, block.hidden_size, target.head.logits
        fusion, first = ("fusion_fc", "transformer") if nested else ("fc", "layers.0")
        cos_sin = parameters.rotations(block.rope, target.max_length)
        self._fusion = parameters.whole(fusion, hidden, 2 * hidden, bias=f"{fusion}.bias" in parameters.weights)
        self._first = DecoderLayer(block, 0, first, cos_sin, parameters)
        self._rest = [
            plain_layer(block, at, f"layers.{at}", cos_sin, parameters) for at in range(1, len(block.windows))
        ]

    def forward(self, embedded: Tensor, before: Tensor, inputs: PassInputs) -> Tensor:
        residual = self._ops.linear(torch.cat([embedded, before], 1), *self._fusion)
        update = self._first.forward(residual, residual, inputs)
        for norm, layer in self._rest:
            update = layer.forward(norm(residual, update), residual, inputs)
        return residual.add_(update)


def load_eagle(config: Config, target: Decoder, parameters: Parameters) -> Drafter:
    refuse_unless(config, "layernorms", False)
    block = read_block(config, target)
    module = Eagle(block, target, parameters, nested="transformer_layer_config" in config)
    embedding = embedding_of(block, target, parameters)
    parameters.weights.leave("lm_head.")  # a copy of the target's
    parameters.weights.check_all_taken()
    shape = partial(kv_shape, block, parameters)
    return Drafter([module], embedding, shape, target.max_length, Features(block.hidden_size))
