"""The sizes and rates of training, which follow from the model and the device."""

import math
from dataclasses import dataclass, replace

import torch

from ..workers.checkpoint.model_config import ModelConfig

_BLOCK_SIZE = 8


@dataclass(frozen=True)
class HeadShape:
    """Attention has a KV head for each query head, since the newest token's embedding must pass through it whole."""

    hidden: int
    inner: int
    head_dim: int
    taps: tuple[int, ...]  # layers whose inputs it reads; one past the last is what leaves that
    norm_eps: float
    rope_theta: float = 10_000.0
    block_size: int = 0  # of a block drafter
    layers: int = 1

    @property
    def heads(self) -> int:
        return self.hidden // self.head_dim


@dataclass(frozen=True)
class Recipe:
    shape: HeadShape
    batch_tokens: int
    learning_rate: float
    depths: tuple[int, ...]  # how far steps unroll, in turn
    common_tokens: int  # that every step's softmax covers
    draft_tokens: int
    dtype: torch.dtype  # of the products
    level_weight: float = 0.6  # of each level's loss beside the one before it


def recipe_for(model: ModelConfig, device: torch.device) -> Recipe:
    """A CPU has time for little text, so it takes small steps, and a small head that also drafts cheaply."""
    hidden = model.hidden_size
    layers = model.num_layers
    gpu = device.type == "cuda"
    head_dim = model.attentions[0].head_dim
    if hidden % head_dim:
        head_dim = math.gcd(hidden, 64)
    shape = HeadShape(hidden, (3 if gpu else 2) * hidden, head_dim, _taps(layers), model.norm_eps)
    batch_tokens = 4096 if gpu else 300
    return Recipe(
        shape,
        batch_tokens,
        learning_rate=0.23 / hidden * math.sqrt(batch_tokens / 300),
        depths=(3, 4, 5) if gpu else (1, 2, 3),
        common_tokens=32_000 if gpu else 1536,
        draft_tokens=32_000 if gpu else 8192,
        dtype=torch.bfloat16 if _has_bfloat16(device) else torch.float32,
    )


def block_recipe_for(model: ModelConfig, device: torch.device) -> Recipe:
    """Every token costs a block's rows in each layer. Published drafters have more layers, and far more text."""
    usual = recipe_for(model, device)
    return replace(
        usual,
        shape=replace(usual.shape, block_size=_BLOCK_SIZE, layers=2),
        batch_tokens=usual.batch_tokens // 4,
        learning_rate=usual.learning_rate / 2,
        depths=(_BLOCK_SIZE - 1,),
        level_weight=math.exp(-1 / 4),
    )


def _taps(layers: int) -> tuple[int, ...]:
    """Later than EAGLE-3's own, since a short run has no time to make use of early states."""
    return tuple(sorted({layers // 2, max(0, layers - max(1, layers // 10)), layers}))


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
