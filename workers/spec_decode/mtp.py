"""The multi-token prediction modules that come in a model's checkpoint."""

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.model_config import MTPConfig
from ..layers.forward_batch import ForwardBatch
from ..layers.linear import ReplicatedLinear
from ..layers.norm import hidden_norm
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from ..models.llama import LlamaDecoderLayer
from .drafter import Drafter, cache_allocator, rope_with_axes


class MTPModule:
    def __init__(self, config: MTPConfig, index: int, target: CausalLM, loader: WeightLoader) -> None:
        self._config = config
        self._index = index
        self.logits = target.head.logits
        model = target.model_config
        hidden = model.hidden_size
        prefix = config.prefixes[index]
        self._embedding_norm = hidden_norm(f"{prefix}.{config.embedding_norm}", model, loader)
        self._state_norm = hidden_norm(f"{prefix}.{config.state_norm}", model, loader)
        self._final_norm = hidden_norm(f"{prefix}.{config.final_norm}", model, loader)
        self._projection = ReplicatedLinear(f"{prefix}.{config.projection}", 2 * hidden, hidden, loader)
        self.layer = LlamaDecoderLayer(model, config.layers[index], loader)
        loader.weights.leave(*(f"{prefix}.{name}." for name in config.copies))
        loader.weights.check_all_taken(f"{prefix}.")

    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        if self._config.zeroes_first_embedding:
            is_first = batch.layout.positions == self._index + 1
            embedded.masked_fill_(is_first[:, None], 0)
        parts = [self._embedding_norm(embedded), self._state_norm(before)]
        if self._config.state_first:
            parts.reverse()
        residual = self._projection(torch.cat(parts, 1))
        update = self.layer.forward(self.layer.input_norm(residual), residual, batch)
        return self._final_norm(residual, update)


def load_mtp(config: MTPConfig, target: CausalLM, loader: WeightLoader) -> Drafter:
    modules = [MTPModule(config, index, target, loader) for index in range(len(config.layers))]
    return Drafter(
        modules=modules,
        embedding=target.embedding,
        allocate_cache=cache_allocator([module.layer.attention for module in modules], loader),
        max_length=target.max_length,
        tap=HiddenStateTap(target.model_config.hidden_size),
        rope_with_axes=rope_with_axes(target.model_config.attentions[0].rope, target),
    )
