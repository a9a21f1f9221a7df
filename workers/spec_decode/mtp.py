"""The multi-token prediction modules in a model's own checkpoint."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..checkpoint.model_config import Architecture
from ..layers.decoder_layer import Norm, PassInputs, kv_shape, plain_layer
from ..layers.weight_loader import Parameters
from ..models.decoder import Decoder
from .drafter import Drafter, Features


class MtpModule:
    def __init__(self, block: Architecture, index: int, target: Decoder, parameters: Parameters) -> None:
        assert block.mtp is not None
        self._ops, self._format, self._index, self.logits = parameters.ops, block.mtp, index, target.head.logits
        prefix, hidden, names = target.architecture.mtp_prefixes[index], block.hidden_size, block.mtp
        self._embedding_norm, self._state_norm, self._final_norm = (
            Norm(f"{prefix}.{name}", hidden, block.norm_eps, parameters)
            for name in (names.embedding_norm, names.state_norm, names.final_norm)
        )
        self._projection = parameters.whole(f"{prefix}.{names.projection}", hidden, 2 * hidden)
        self._norm, self._layer = plain_layer(block, index, prefix, target.cos_sin, parameters)
        parameters.weights.leave(*(f"{prefix}.{name}." for name in names.copies))
        parameters.weights.check_all_taken(f"{prefix}.")

    def forward(self, embedded: Tensor, before: Tensor, inputs: PassInputs) -> Tensor:
        if self._format.zeroes_first_embedding:
            embedded.masked_fill_((inputs.layout.positions == self._index + 1)[:, None], 0)
        parts = [self._embedding_norm(embedded), self._state_norm(before)]
        residual = self._ops.linear(torch.cat(parts[::-1] if self._format.state_first else parts, 1), *self._projection)
        return self._final_norm(residual, self._layer.forward(self._norm(residual), residual, inputs))


def load_mtp(target: Decoder, parameters: Parameters) -> Drafter:
    model, count = target.architecture, target.architecture.mtp_modules
    mixture = model.mixture and replace(model.mixture, layers=tuple(range(count)))
    block = replace(model, windows=model.windows[-1:] * count, mixture=mixture)
    modules = [MtpModule(block, index, target, parameters) for index in range(count)]
    shape = partial(kv_shape, block, parameters)
    return Drafter(modules, target.embedding, shape, target.max_length, Features(model.hidden_size))
