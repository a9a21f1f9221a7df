"""What EAGLE heads of all versions share: their block's description, and their ties to the target."""

from typing import Any

from ..checkpoint.families import Config
from ..checkpoint.model_config import Architecture, read_architecture
from ..core.errors import StartupError
from ..layers.embedding import TokenTable, load_token_table
from ..layers.weight_loader import Parameters
from ..models.decoder import Decoder


def read_block(config: Config, target: Decoder) -> Architecture:
    """The speculators layout nests it. The head's own context length is no limit: it is only what it was trained on."""
    nested = config.get("transformer_layer_config")
    described = {"model_type": "qwen3"} | nested if nested else config
    block = read_architecture(described | {"architectures": None})
    for name in ("hidden_size", "vocab_size"):
        if (ours := getattr(block, name)) != (theirs := getattr(target.architecture, name)):
            raise StartupError(f"it was made for another model: its {name} is {ours}, and the model's {theirs}")
    block.fit(target.parameters.mesh.layout)
    return block


def refuse_unless(config: Config, name: str, *harmless: Any) -> None:
    if config.get(name) not in (None, *harmless):
        raise StartupError(f"{name} {config[name]!r} in its config.json is not supported")


def embedding_of(block: Architecture, target: Decoder, parameters: Parameters) -> TokenTable:
    if "embed_tokens.weight" not in parameters.weights:
        return target.embedding
    return load_token_table("embed_tokens.weight", block.vocab_size, block.hidden_size, parameters, is_head=False)
