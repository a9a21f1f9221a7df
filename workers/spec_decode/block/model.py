"""DFlash: Qwen3 layers over the newest token and some masks, whose context is made of the target's states."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...batch.hidden_states import HiddenStateTap
from ...checkpoint.model_config import HFConfig, LayerConfig
from ...layers.embedding import LMHead
from ...layers.forward_batch import ForwardBatch
from ...layers.norm import RMSNorm
from ...layers.weight_loader import WeightLoader
from ...models.interfaces import CausalLM
from ...models.llama import LlamaDecoderLayer
from ..drafter import cache_allocator
from ..eagle3 import TapFusion
from ..head_config import draft_token_ids, embedding_of
from .config import BlockDrafterConfig, BlockMask, read_block_drafter
from .convolution import BlockConvolution, around
from .rescoring import load_rescorer


class DFlashLayer(LlamaDecoderLayer):
    def __init__(self, config: BlockDrafterConfig, layer: LayerConfig, loader: WeightLoader) -> None:
        super().__init__(config.model, layer, loader)
        self._attention_conv = None
        self._mlp_conv = None
        if loader.weights.has_module(f"{layer.prefix}.attention_conv.kernel_projection"):
            self._attention_conv = BlockConvolution(f"{layer.prefix}.attention_conv", config, loader)
            self._mlp_conv = BlockConvolution(f"{layer.prefix}.mlp_conv", config, loader)

    def forward_behind(self, context: Tensor, x: Tensor, residual: Tensor, batch: ForwardBatch) -> Tensor:
        """The context's rows get no norm, and give only keys and values."""
        update = around(self._attention_conv, lambda x: self.attention.forward(torch.cat([context, x]), batch), x)
        return around(self._mlp_conv, lambda x: self.mlp.forward(x, batch), self._mlp_norm(residual, update))


class DFlashModel:
    def __init__(self, config: BlockDrafterConfig, target: CausalLM, loader: WeightLoader) -> None:
        model = config.model
        hidden_size = model.hidden_size
        self.config = config
        self.max_length = target.max_length
        self.cos_sin = loader.rotary_tables.cos_sin(model.attentions[0].rope, loader.max_length, loader.ops.device)
        self._embedding = embedding_of(model, target, loader)
        self._layers = [DFlashLayer(config, layer, loader) for layer in model.layers]
        self._norm = RMSNorm("norm", hidden_size, model.norm_eps, loader)
        self.allocate_cache = cache_allocator([layer.attention for layer in self._layers], loader)

        fusion = TapFusion({}, config.taps, model, loader)
        context_norm = RMSNorm("hidden_norm", hidden_size, model.norm_eps, loader)
        self.tap = HiddenStateTap(hidden_size, config.taps, lambda output: context_norm(fusion(output)))

        self.head = target.head
        self.token_ids = None
        vocab_size = model.vocab_size
        if loader.weights.has_module("lm_head"):
            vocab_size = config.settings.get("draft_vocab_size") or vocab_size
            self.head = LMHead("lm_head", vocab_size, hidden_size, loader)
            self.token_ids = draft_token_ids(vocab_size, model, loader)
        self.rescorer = load_rescorer(config, vocab_size, loader)

    def forward(self, anchors: Tensor, context: Tensor, batches: Mapping[BlockMask, ForwardBatch]) -> Tensor:
        """Stores the KV of the new `context`, and returns [blocks, block_size, hidden_size]."""
        config = self.config
        masks = anchors.new_full((len(anchors), config.block_size - 1), config.mask_token_id)
        residual = self._embedding.embed(torch.cat([anchors[:, None], masks], 1).flatten())
        context = context.to(residual)
        update = None
        for layer, mask in zip(self._layers, config.masks, strict=True):
            update = layer.forward_behind(context, layer.input_norm(residual, update), residual, batches[mask])
        return self._norm(residual, update).view(len(anchors), config.block_size, -1)


@dataclass(frozen=True)
class BlockDrafter:
    model: DFlashModel
    name: str = "a block drafter"


def load_block_drafter(stored: HFConfig, target: CausalLM, loader: WeightLoader) -> BlockDrafter:
    config = read_block_drafter(stored, target)
    model = DFlashModel(config, target, replace(loader, max_length=target.max_length + config.block_size))
    # DSpark's confidence is in rejection sampling. The trust that is learnt for each level stands in for it.
    loader.weights.leave("confidence_head.", "verifier_")
    loader.weights.check_all_taken()
    return BlockDrafter(model)
