"""EAGLE 1 and 2: a block over the next token and the target's final state, read by the target's head."""

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.model_config import HFConfig, ModelConfig
from ..layers.forward_batch import ForwardBatch
from ..layers.linear import ReplicatedLinear
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM
from ..models.llama import LlamaBlock, LlamaDecoderLayer
from .drafter import Drafter, cache_allocator, rope_with_axes
from .head_config import embedding_of, head_layers, read_block, refuse_unless


class Eagle:
    def __init__(self, block: ModelConfig, target: CausalLM, loader: WeightLoader, nested: bool) -> None:
        self.logits = target.head.logits
        hidden = block.hidden_size
        fusion = "fusion_fc" if nested else "fc"
        first, *rest = head_layers(block, first_prefix="transformer" if nested else "layers.0")
        self._fusion = ReplicatedLinear(fusion, 2 * hidden, hidden, loader, bias=f"{fusion}.bias" in loader.weights)
        self._first = LlamaBlock(block, first, loader)
        self._rest = [LlamaDecoderLayer(block, layer, loader) for layer in rest]
        self.attentions = [self._first.attention, *(layer.attention for layer in self._rest)]

    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        residual = self._fusion(torch.cat([embedded, before], 1))
        update = self._first.forward(residual, residual, batch)
        for layer in self._rest:
            update = layer.forward(layer.input_norm(residual, update), residual, batch)
        return residual.add_(update)


def load_eagle(config: HFConfig, target: CausalLM, loader: WeightLoader) -> Drafter:
    refuse_unless(config, "layernorms", False)
    refuse_unless(config, "target_hidden_size", config.get("hidden_size"))
    block = read_block(config, target)
    module = Eagle(block, target, loader, nested="transformer_layer_config" in config)
    embedding = embedding_of(block, target, loader)
    loader.weights.leave("lm_head.")  # a copy of the target's
    loader.weights.check_all_taken()
    return Drafter(
        modules=[module],
        embedding=embedding,
        allocate_cache=cache_allocator(module.attentions, loader),
        max_length=target.max_length,
        tap=HiddenStateTap(block.hidden_size),
        rope_with_axes=rope_with_axes(block.attentions[0].rope, target),
    )
