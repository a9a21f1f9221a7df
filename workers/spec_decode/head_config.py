"""What EAGLE heads of all versions share: their block's description, and their ties to the target."""

from typing import Any

from ..checkpoint.families import Config
from ..checkpoint.model_config import ModelConfig, read_model_config
from ..core.errors import StartupError
from ..layers.embedding import TokenTable, load_token_table
from ..layers.weight_loader import WeightLoader
from ..models.decoder import Decoder


def read_block(config: Config, target: Decoder) -> ModelConfig:
    """The speculators layout nests it. The head's own context length is no limit: it is only what it was trained on."""
    nested = config.get("transformer_layer_config")
    described = {"model_type": "qwen3"} | nested if nested else config
    block = read_model_config(described | {"architectures": None})
    for name in ("hidden_size", "vocab_size"):
        if (ours := getattr(block, name)) != (theirs := getattr(target.model_config, name)):
            raise StartupError(f"it was made for another model: its {name} is {ours}, and the model's {theirs}")
    block.fit(target.loader.mesh.layout)
    return block


def refuse_unless(config: Config, name: str, *harmless: Any) -> None:
    if config.get(name) not in (None, *harmless):
        raise StartupError(f"{name} {config[name]!r} in its config.json is not supported")


def embedding_of(block: ModelConfig, target: Decoder, loader: WeightLoader) -> TokenTable:
    if "embed_tokens.weight" not in loader.weights:
        return target.embedding
    return load_token_table("embed_tokens.weight", block.vocab_size, block.hidden_size, loader, is_head=False)
