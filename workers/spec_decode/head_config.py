"""What EAGLE heads and block drafters share: their block's description, and their ties to the target."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.model_config import HFConfig, LayerConfig, ModelConfig
from ..checkpoint.registry import read_model_config
from ..checkpoint.rope import read_rope, rope_settings
from ..core.errors import StartupError
from ..layers.embedding import VocabParallelEmbedding
from ..layers.weight_loader import WeightLoader
from ..models.hf_config import sliding_layers
from ..models.interfaces import CausalLM
from .drafter import refuse_recurrent

_ROPE_KEYS = ("rope_scaling", "rope_parameters", "partial_rotary_factor")


def read_block(config: HFConfig, target: CausalLM) -> ModelConfig:
    """The speculators layout nests it. The head's context length is no limit: it is only what it was trained on."""
    nested = config.get("transformer_layer_config")
    described = {"model_type": "qwen3"} | nested if nested else config
    block = read_model_config(described | dict.fromkeys(("architectures", *_ROPE_KEYS)))
    if block.is_foreign:
        raise StartupError(f"a head of the model_type {described['model_type']!r} is not supported")
    sizes = {"hidden_size": config.get("target_hidden_size") or block.hidden_size, "vocab_size": block.vocab_size}
    for name, size in sizes.items():
        if size != (theirs := getattr(target.model_config, name)):
            raise StartupError(f"it was made for another model: its {name} is {size}, and the model's {theirs}")
    refuse_recurrent(block)
    block.fit(target.loader.mesh.layout)
    return _with_own_attention(block, block.hf_config | described, target.model_config)


def _with_own_attention(block: ModelConfig, config: HFConfig, target: ModelConfig) -> ModelConfig:
    """A trainer gives its layers the target's rope, and a window, even where their family has no such thing."""
    settings = rope_settings(config)
    if sections := settings.get("mrope_section"):
        is_interleaved = settings.get("mrope_interleaved", target.hf_config.get("mrope_interleaved"))
        config = config | {"mrope_section": sections, "mrope_interleaved": is_interleaved}
    rope = read_rope(config, block.attentions[0].head_dim, partial=True)
    windows = block.windows
    if config.get("layer_types") and config.get("sliding_window"):
        windows = tuple(config["sliding_window"] * slides for slides in sliding_layers(config))
    if len(windows) != block.num_layers:
        raise StartupError("its layer_types and num_hidden_layers disagree")
    layers = [
        replace(layer, attention=replace(attention, rope=rope, window=window))
        for layer, attention, window in zip(block.layers, block.attentions, windows, strict=True)
    ]
    return replace(block, layers=tuple(layers))


def checked_taps(taps: Sequence[int], target: CausalLM) -> tuple[int, ...]:
    """They name the layers whose inputs are read."""
    num_layers = target.model_config.num_layers
    if not all(isinstance(layer, int) and 0 <= layer <= num_layers for layer in taps):
        raise StartupError(f"it reads the inputs of layers {taps}, and the model has {num_layers} layers")
    return tuple(taps)


def draft_token_ids(size: int, block: ModelConfig, loader: WeightLoader) -> Tensor | None:
    """As `Drafter.token_ids`."""
    loader.weights.leave("t2d")
    if size == block.vocab_size and "d2t" not in loader.weights:
        return None
    ids = torch.arange(size) + loader.weights.take_ids("d2t", size)  # it holds offsets
    if ids.min() < 0 or ids.max() >= block.vocab_size or len(ids.unique()) < size:
        raise StartupError("its d2t does not map draft tokens to distinct tokens of the model")
    return ids.to(loader.ops.device, torch.int32)


def head_layers(block: ModelConfig, first_prefix: str) -> list[LayerConfig]:
    """The block's layers under a head's names. The layouts disagree only on the first."""
    prefixes = [first_prefix, *(f"layers.{index}" for index in range(1, block.num_layers))]
    return [replace(layer, prefix=prefix) for layer, prefix in zip(block.layers, prefixes, strict=True)]


def refuse_unless(config: HFConfig, name: str, *harmless: Any) -> None:
    if config.get(name) not in (None, *harmless):
        raise StartupError(f"{name} {config[name]!r} in its config.json is not supported")


def embedding_of(block: ModelConfig, target: CausalLM, loader: WeightLoader) -> VocabParallelEmbedding:
    if not loader.weights.has_module("embed_tokens") and block.hidden_size == target.model_config.hidden_size:
        return target.embedding
    return VocabParallelEmbedding("embed_tokens", block.vocab_size, block.hidden_size, loader)
