"""Built-in models that are only sizes: they run on dummy weights and token ids, with no tokenizer and no download."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..workers.core.errors import StartupError


@dataclass(frozen=True)
class ModelShape:
    name: str
    config: dict[str, Any]
    draft_vocab_size: int = 32_000
    # The sizes of the loads that it is timed under.
    streams: int = 64
    context: int = 512
    prefill: int = 2048
    steps: int = 128

    @property
    def eagle3_config(self) -> dict[str, Any]:
        """One Llama block of the model's width, as published heads have."""
        block = {key: self.config[key] for key in (*_SIZES, "max_position_embeddings", "rope_theta")}
        return block | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": self.draft_vocab_size}

    @property
    def dflash_config(self) -> dict[str, Any]:
        """Five Qwen3 layers of the model's width and blocks of 16, as published ones have."""
        block = {key: self.config[key] for key in (*_SIZES, "max_position_embeddings", "rope_theta")}
        taps = [index * self.config["num_hidden_layers"] // 5 for index in range(5)]
        own = {"block_size": 16, "dflash_config": {"mask_token_id": 0, "target_layer_ids": taps}}
        return block | own | {"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "num_hidden_layers": 5}

    @property
    def parameters(self) -> int:
        """In the matrices, which is nearly all."""
        config = self.config
        heads = 2 * (config["num_attention_heads"] + config["num_key_value_heads"]) * config["head_dim"]
        inner = config.get("num_experts", 1) * config.get("moe_intermediate_size", config["intermediate_size"])
        return config["hidden_size"] * (config["num_hidden_layers"] * (heads + 3 * inner) + 2 * config["vocab_size"])

    @contextmanager
    def folders(self) -> Iterator[tuple[str, str]]:
        """The model's folder and that of an EAGLE-3 head for it. A block drafter's is `dflash` beside them."""
        with TemporaryDirectory(prefix="outrider-shape-") as root:
            model = Path(root, self.name)
            head = Path(root, "eagle3")
            configs = {model: self.config, head: self.eagle3_config, Path(root, "dflash"): self.dflash_config}
            for folder, config in configs.items():
                folder.mkdir()
                (folder / "config.json").write_text(json.dumps(config))
            yield str(model), str(head)


_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
_LLAMA = {"model_type": "llama", "dtype": "bfloat16", "max_position_embeddings": 131_072, "rope_theta": 500_000.0}
_QWEN3_MOE = {"model_type": "qwen3_moe", "dtype": "bfloat16", "max_position_embeddings": 40_960, "rope_theta": 1e6}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}


def _sized(layers: int, *sizes: int) -> dict[str, int]:
    return dict(zip(_SIZES, sizes, strict=True), num_hidden_layers=layers)


REFERENCE_SHAPE = ModelShape("llama-3.1-8b", _LLAMA | _sized(32, 4096, 14_336, 32, 8, 128, 128_256))
TINY_SHAPE = ModelShape(
    "tiny",
    _LLAMA | _sized(3, 128, 256, 4, 2, 64, 2048) | {"max_position_embeddings": 128},
    draft_vocab_size=512,
    streams=4,
    context=16,
    prefill=32,
    steps=8,
)
SHAPES = {
    shape.name: shape
    for shape in (
        REFERENCE_SHAPE,
        ModelShape("llama-3.1-70b", _LLAMA | _sized(80, 8192, 28_672, 64, 8, 128, 128_256)),
        ModelShape("qwen3-30b-a3b", _QWEN3_MOE | _EXPERTS | _sized(48, 2048, 6144, 32, 4, 128, 151_936)),
        TINY_SHAPE,
    )
}


def shape_named(name: str) -> ModelShape:
    if name not in SHAPES:
        raise StartupError(f"there is no built-in shape {name!r}; these are: {', '.join(SHAPES)}")
    return SHAPES[name]
