"""EAGLE 1 and 2: a block over the next token and the target's final state, read by the target's own head."""

from functools import partial

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.families import Config
from ..checkpoint.model_config import ModelConfig
from ..layers.decoder_layer import DecoderLayer, ForwardBatch, allocate_cache, plain_layer
from ..layers.weight_loader import WeightLoader
from ..models.decoder import Decoder
from .drafter import Drafter
from .head_config import embedding_of, read_block, refuse_unless


class Eagle:
    def __init__(self, block: ModelConfig, target: Decoder, loader: WeightLoader, nested: bool) -> None:
        self._ops = loader.ops
        hidden = block.hidden_size
        self.logits = target.head.logits
        fusion, first = ("fusion_fc", "transformer") if nested else ("fc", "layers.0")
        cos_sin = loader.rotations(block.rope, target.max_length)
        self._fusion = loader.whole(fusion, hidden, 2 * hidden, bias=f"{fusion}.bias" in loader.weights)
        self._first = DecoderLayer(block, 0, first, cos_sin, loader)
        self._rest = [plain_layer(block, at, f"layers.{at}", cos_sin, loader) for at in range(1, len(block.windows))]

    def forward(self, embedded: Tensor, before: Tensor, inputs: ForwardBatch) -> Tensor:
        residual = self._ops.linear(torch.cat([embedded, before], 1), *self._fusion)
        update = self._first.forward(residual, residual, inputs)
        for norm, layer in self._rest:
            update = layer.forward(norm(residual, update), residual, inputs)
        return residual.add_(update)


def load_eagle(config: Config, target: Decoder, loader: WeightLoader) -> Drafter:
    refuse_unless(config, "layernorms", False)
    block = read_block(config, target)
    module = Eagle(block, target, loader, nested="transformer_layer_config" in config)
    embedding = embedding_of(block, target, loader)
    loader.weights.leave("lm_head.")  # a copy of the target's
    loader.weights.check_all_taken()
    allocate = partial(allocate_cache, block, loader)
    return Drafter([module], embedding, allocate, target.max_length, HiddenStateTap(block.hidden_size))
