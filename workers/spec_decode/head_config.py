"""What EAGLE heads of all versions share: their block's description, and their ties to the target."""

from dataclasses import replace
from typing import Any

from ..checkpoint.model_config import HFConfig, LayerConfig, ModelConfig
from ..checkpoint.registry import read_model_config
from ..core.errors import StartupError
from ..layers.embedding import VocabParallelEmbedding
from ..layers.weight_loader import WeightLoader
from ..models.interfaces import CausalLM


def read_block(config: HFConfig, target: CausalLM) -> ModelConfig:
    """The speculators layout nests it. The head's context length is no limit: it is only what it was trained on."""
    nested = config.get("transformer_layer_config")
    described = {"model_type": "qwen3"} | nested if nested else config
    block = read_model_config(described | {"architectures": None})
    for name in ("hidden_size", "vocab_size"):
        if (ours := getattr(block, name)) != (theirs := getattr(target.model_config, name)):
            raise StartupError(f"it was made for another model: its {name} is {ours}, and the model's {theirs}")
    block.fit(target.loader.mesh.layout)
    return block


def head_layers(block: ModelConfig, first_prefix: str) -> list[LayerConfig]:
    """The block's layers under a head's names. The layouts disagree only on the first."""
    prefixes = [first_prefix, *(f"layers.{index}" for index in range(1, block.num_layers))]
    return [replace(layer, prefix=prefix) for layer, prefix in zip(block.layers, prefixes, strict=True)]


def refuse_unless(config: HFConfig, name: str, *harmless: Any) -> None:
    if config.get(name) not in (None, *harmless):
        raise StartupError(f"{name} {config[name]!r} in its config.json is not supported")


def embedding_of(block: ModelConfig, target: CausalLM, loader: WeightLoader) -> VocabParallelEmbedding:
    if not loader.weights.has_module("embed_tokens"):
        return target.embedding
    return VocabParallelEmbedding("embed_tokens", block.vocab_size, block.hidden_size, loader)
