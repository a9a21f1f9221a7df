"""The multi-token prediction modules in a model's own checkpoint."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.model_config import ModelConfig
from ..layers.decoder_layer import ForwardBatch, RMSNorm, allocate_cache, plain_layer
from ..layers.weight_loader import WeightLoader
from ..models.decoder import Decoder
from .drafter import Drafter


class MtpModule:
    def __init__(self, block: ModelConfig, index: int, target: Decoder, loader: WeightLoader) -> None:
        assert block.mtp is not None
        self._ops = loader.ops
        self._format = block.mtp
        self._index = index
        self.logits = target.head.logits
        prefix = target.model_config.mtp_prefixes[index]
        hidden = block.hidden_size
        names = block.mtp
        self._embedding_norm, self._state_norm, self._final_norm = (
            RMSNorm(f"{prefix}.{name}", hidden, block.norm_eps, loader)
            for name in (names.embedding_norm, names.state_norm, names.final_norm)
        )
        self._projection = loader.whole(f"{prefix}.{names.projection}", hidden, 2 * hidden)
        self._norm, self._layer = plain_layer(block, index, prefix, target.cos_sin, loader)
        loader.weights.leave(*(f"{prefix}.{name}." for name in names.copies))
        loader.weights.check_all_taken(f"{prefix}.")

    def forward(self, embedded: Tensor, before: Tensor, inputs: ForwardBatch) -> Tensor:
        if self._format.zeroes_first_embedding:
            embedded.masked_fill_((inputs.layout.positions == self._index + 1)[:, None], 0)
        parts = [self._embedding_norm(embedded), self._state_norm(before)]
        residual = self._ops.linear(torch.cat(parts[::-1] if self._format.state_first else parts, 1), *self._projection)
        return self._final_norm(residual, self._layer.forward(self._norm(residual), residual, inputs))


def load_mtp(target: Decoder, loader: WeightLoader) -> Drafter:
    model = target.model_config
    count = target.model_config.mtp_modules
    mixture = model.mixture and replace(model.mixture, layers=tuple(range(count)))
    block = replace(model, windows=model.windows[-1:] * count, mixture=mixture)
    modules = [MtpModule(block, index, target, loader) for index in range(count)]
    allocate = partial(allocate_cache, block, loader)
    return Drafter(modules, target.embedding, allocate, target.max_length, HiddenStateTap(model.hidden_size))
