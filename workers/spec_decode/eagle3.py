"""EAGLE-3: a block over the next token and the states of several target layers, with a small output head."""

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.model_config import HFConfig, ModelConfig
from ..layers.embedding import LMHead
from ..layers.forward_batch import ForwardBatch
from ..layers.linear import ReplicatedLinear
from ..layers.norm import RMSNorm
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM, ModelOutput
from ..models.llama import LlamaDecoderLayer
from .drafter import Drafter, cache_allocator, rope_with_axes
from .head_config import checked_taps, draft_token_ids, embedding_of, head_layers, read_block, refuse_unless

_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3:
    def __init__(self, config: HFConfig, block: ModelConfig, loader: WeightLoader) -> None:
        hidden = block.hidden_size
        first_prefix = "layers.0" if "layers.0.hidden_norm.weight" in loader.weights else "midlayer"
        first, *rest = head_layers(block, first_prefix)
        self._state_norm = RMSNorm(f"{first_prefix}.hidden_norm", hidden, block.norm_eps, loader)
        self._first = LlamaDecoderLayer(block, first, loader, input_size=2 * hidden)
        self._rest = [LlamaDecoderLayer(block, layer, loader) for layer in rest]
        self._norm = RMSNorm("norm", hidden, block.norm_eps, loader)
        self.attentions = [layer.attention for layer in (self._first, *self._rest)]
        self.vocab_size = config.get("draft_vocab_size") or block.vocab_size
        self._head = LMHead("lm_head", self.vocab_size, hidden, loader)
        self._normed_residual = config.get("norm_before_residual")
        self._normed_output = config.get("norm_output")

    def forward(self, embedded: Tensor, before: Tensor, batch: ForwardBatch) -> Tensor:
        normed = self._state_norm(before)
        residual = normed if self._normed_residual else before
        x = torch.cat([self._first.input_norm(embedded), normed], 1)
        update = self._first.forward(x, residual, batch)
        for layer in self._rest:
            update = layer.forward(layer.input_norm(residual, update), residual, batch)
        return self._norm(residual, update) if self._normed_output else residual.add_(update)

    def logits(self, states: Tensor) -> Tensor:
        return self._head.logits(states if self._normed_output else self._norm(states))


class TapFusion:
    """Reduces the tapped states to one. It runs with the target, so that only its narrow result is kept."""

    def __init__(self, config: HFConfig, taps: tuple[int, ...], block: ModelConfig, loader: WeightLoader) -> None:
        self._taps = taps
        tap_size = config.get("target_hidden_size") or block.hidden_size
        joined_size = len(taps) * tap_size
        self._joined_norm = None
        if config.get("norm_before_fc"):
            self._joined_norm = RMSNorm("input_norm", joined_size, block.norm_eps, loader)
        self._tap_norms = []
        if config.get("fc_norm"):
            self._tap_norms = [
                RMSNorm(f"fc_norm.{index}", tap_size, block.norm_eps, loader) for index in range(len(taps))
            ]
        self._fc = ReplicatedLinear("fc", joined_size, block.hidden_size, loader, bias="fc.bias" in loader.weights)

    def __call__(self, output: ModelOutput) -> Tensor:
        parts = [output.tapped[layer] for layer in self._taps]
        if self._tap_norms:
            parts = [norm(part) for norm, part in zip(self._tap_norms, parts, strict=True)]
        joined = torch.cat(parts, 1)
        if self._joined_norm:
            joined = self._joined_norm(joined)
        return self._fc(joined)


def load_eagle3(stored: HFConfig, target: CausalLM, loader: WeightLoader) -> Drafter:
    config = stored | (stored.get("eagle_config") or {})
    block = read_block(stored, target)
    refuse_unless(config, "use_aux_hidden_state", True)
    refuse_unless(config, "use_aux_norm", False)
    refuse_unless(config, "logit_scale", 1)
    if config.get("norm_before_fc"):
        refuse_unless(config, "fc_norm", False)
    taps = checked_taps(_taps(stored, target.model_config.num_layers), target)
    module = Eagle3(config, block, loader)
    fusion = TapFusion(config, taps, block, loader)
    embedding = embedding_of(block, target, loader)
    token_ids = draft_token_ids(module.vocab_size, block, loader)
    loader.weights.check_all_taken()
    return Drafter(
        modules=[module],
        embedding=embedding,
        allocate_cache=cache_allocator(module.attentions, loader),
        max_length=target.max_length,
        tap=HiddenStateTap(block.hidden_size, taps, fusion),
        token_ids=token_ids,
        rope_with_axes=rope_with_axes(block.attentions[0].rope, target),
    )


def _taps(config: HFConfig, num_layers: int) -> list[int]:
    """The original layout and DeepSpec's name the layers whose outputs are read, and speculators' the next ones."""
    outputs = (config.get("eagle_config") or {}).get(_TAPS) or config.get("target_layer_ids")
    return [layer + 1 for layer in outputs] if outputs else config.get(_TAPS) or [2, num_layers // 2, num_layers - 3]
