"""EAGLE-3: a block over the next token and the states of several target layers, with a small head of its own."""

from functools import partial

import torch
from torch import Tensor

from ..batch.hidden_states import HiddenStateTap
from ..checkpoint.families import Config
from ..checkpoint.model_config import ModelConfig
from ..core.errors import StartupError
from ..layers.decoder_layer import DecoderLayer, ForwardBatch, RMSNorm, allocate_cache, plain_layer
from ..layers.embedding import load_token_table
from ..layers.weight_loader import WeightLoader
from ..models.decoder import Decoder, ModelOutput
from .drafter import Drafter
from .head_config import embedding_of, read_block, refuse_unless

_TAPS = "eagle_aux_hidden_state_layer_ids"


class Eagle3:
    def __init__(self, config: Config, block: ModelConfig, target: Decoder, loader: WeightLoader) -> None:
        hidden = block.hidden_size
        cos_sin = loader.rotations(block.rope, target.max_length)
        first = "layers.0" if "layers.0.hidden_norm.weight" in loader.weights else "midlayer"
        self._embedding_norm, self._state_norm, self._norm = (
            RMSNorm(name, hidden, block.norm_eps, loader)
            for name in (f"{first}.input_layernorm", f"{first}.hidden_norm", "norm")
        )
        self._first = DecoderLayer(block, 0, first, cos_sin, loader, inputs=2 * hidden)
        self._rest = [plain_layer(block, at, f"layers.{at}", cos_sin, loader) for at in range(1, len(block.windows))]
        self.vocab_size = config.get("draft_vocab_size") or block.vocab_size
        self._head = load_token_table("lm_head.weight", self.vocab_size, hidden, loader, is_head=True)
        self._normed_residual = config.get("norm_before_residual")
        self._normed_output = config.get("norm_output")

    def forward(self, embedded: Tensor, before: Tensor, inputs: ForwardBatch) -> Tensor:
        normed = self._state_norm(before)
        residual = normed if self._normed_residual else before
        update = self._first.forward(torch.cat([self._embedding_norm(embedded), normed], 1), residual, inputs)
        for norm, layer in self._rest:
            update = layer.forward(norm(residual, update), residual, inputs)
        return self._norm(residual, update) if self._normed_output else residual.add_(update)

    def logits(self, states: Tensor) -> Tensor:
        return self._head.logits(states if self._normed_output else self._norm(states))


class Fusion:
    """Reduces the tapped states to one. It runs with the target, so that only its narrow result is kept."""

    def __init__(self, config: Config, taps: tuple[int, ...], block: ModelConfig, loader: WeightLoader) -> None:
        self._ops = loader.ops
        self._taps = taps
        hidden = block.hidden_size
        eps = block.norm_eps
        self._whole_norm = (
            RMSNorm("input_norm", len(taps) * hidden, eps, loader) if config.get("norm_before_fc") else None
        )
        self._norms = [
            RMSNorm(f"fc_norm.{at}", hidden, eps, loader) for at in range(len(taps)) if config.get("fc_norm")
        ]
        self._fc = loader.whole("fc", hidden, len(taps) * hidden, bias="fc.bias" in loader.weights)

    def __call__(self, states: ModelOutput) -> Tensor:
        parts = [states.tapped[layer] for layer in self._taps]
        joined = torch.cat([norm(part) for norm, part in zip(self._norms, parts, strict=False)] or parts, 1)
        return self._ops.linear(self._whole_norm(joined) if self._whole_norm else joined, *self._fc)


def load_eagle3(stored: Config, target: Decoder, loader: WeightLoader) -> Drafter:
    config = stored | (stored.get("eagle_config") or {})
    block = read_block(stored, target)
    refuse_unless(config, "use_aux_hidden_state", True)
    refuse_unless(config, "use_aux_norm", False)
    refuse_unless(config, "target_hidden_size", block.hidden_size)
    refuse_unless(config, "logit_scale", 1)
    if config.get("norm_before_fc"):
        refuse_unless(config, "fc_norm", False)
    taps = _taps(stored, len(target.model_config.windows))
    module = Eagle3(config, block, target, loader)
    fusion = Fusion(config, taps, block, loader)
    embedding = embedding_of(block, target, loader)
    token_ids = _token_ids(module.vocab_size, block, loader)
    loader.weights.leave("t2d")
    loader.weights.check_all_taken()
    allocate = partial(allocate_cache, block, loader)
    features = HiddenStateTap(block.hidden_size, taps, fusion)
    return Drafter([module], embedding, allocate, target.max_length, features, token_ids)


def _taps(config: Config, layers: int) -> tuple[int, ...]:
    """The original layout names the layers whose outputs it reads, and speculators those whose inputs it reads."""
    outputs = (config.get("eagle_config") or {}).get(_TAPS)
    taps = [layer + 1 for layer in outputs] if outputs else config.get(_TAPS) or [2, layers // 2, layers - 3]
    if not all(isinstance(layer, int) and 0 <= layer <= layers for layer in taps):
        raise StartupError(f"it reads the inputs of layers {taps}, and the model has {layers} layers")
    return tuple(taps)


def _token_ids(size: int, block: ModelConfig, loader: WeightLoader) -> Tensor | None:
    if size == block.vocab_size and "d2t" not in loader.weights:
        return None
    ids = torch.arange(size) + loader.weights.take_ids("d2t", size)  # it holds offsets
    if ids.min() < 0 or ids.max() >= block.vocab_size or len(ids.unique()) < size:
        raise StartupError("its d2t does not map draft tokens to distinct tokens of the model")
    return ids.to(loader.ops.device, torch.int32)
