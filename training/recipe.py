"""The sizes and rates of training, which follow from the model and the device."""

import math
from dataclasses import dataclass

import torch

from ..workers.checkpoint.model_config import ModelConfig


@dataclass(frozen=True)
class HeadShape:
    """Attention has a KV head for each query head, since the newest token's embedding must pass through it whole."""

    hidden: int
    inner: int
    head_dim: int
    taps: tuple[int, ...]  # layers whose inputs it reads; one past the last is what leaves that
    norm_eps: float
    rope_theta: float = 10_000.0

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


def recipe_for(model: ModelConfig, device: torch.device) -> Recipe:
    """A CPU has time for little text, so it takes small steps, and a small head that also drafts cheaply."""
    hidden = model.hidden_size
    layers = model.num_layers
    gpu = device.type == "cuda"
    head_dim = model.layers[0].attention.head_dim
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


def _taps(layers: int) -> tuple[int, ...]:
    """Later than EAGLE-3's own, since a short run has no time to make use of early states."""
    return tuple(sorted({layers // 2, max(0, layers - max(1, layers // 10)), layers}))


def _has_bfloat16(device: torch.device) -> bool:
    """Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()
