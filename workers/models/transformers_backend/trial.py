"""Learns a model's attention and its head from one pass with no weights, and refuses what we could not run alike."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor

from ...checkpoint.model_config import AttentionConfig, HFConfig, LayerConfig, ModelConfig
from ...checkpoint.rope import Rope
from ...core.errors import StartupError
from .skeleton import TRIAL_ATTENTION, Skeleton, sizes_of

_HARMLESS = ("dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "is_causal")
_FAR = 1 << 22  # a position beyond any window
_LOGITS = (1e-3, 3.0, -20.0, 1e6)


class _Mask:
    """Stands for a mask. A model that computes with it fails."""

    def __init__(self, *, mask_function: Callable[..., Tensor], **_: Any) -> None:
        self._sees = partial(mask_function, torch.tensor([0]), torch.tensor([0]))

    def window(self) -> int:
        keys = torch.arange(_FAR + 2)
        seen, seen_before = (
            self._sees(torch.tensor([position]), keys).expand_as(keys) for position in (_FAR, _FAR - 1)
        )
        count = int(seen.sum())
        is_full = count == _FAR + 1
        if seen[-1] or not seen[_FAR + 1 - count : _FAR + 1].all() or seen_before.sum() != count - is_full:
            raise StartupError("its attention is neither causal nor a sliding window")
        return 0 if is_full else count


transformers.AttentionMaskInterface.register(TRIAL_ATTENTION, _Mask)


def describe(hf_config: HFConfig) -> ModelConfig:
    skeleton = Skeleton(hf_config, torch.float32, torch.device("cpu"))
    config = skeleton.config
    _check_settings(config)
    vocab_size, hidden_size = skeleton.embedding.weight.shape
    context_length = config.max_position_embeddings
    rope = Rope((0.0,), 1.0, context_length)  # the model has rotated them itself
    attentions: list[AttentionConfig] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any) -> Tensor:
        attentions.append(_read_call(query, key, value, attention_mask, rope, **keywords))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])

    skeleton.attend_with(attend)
    for name, linear in skeleton.linears.items():
        skeleton.put(name, partial(_zeros, sizes_of(linear)[0]))
    for name in skeleton.experts:
        skeleton.put(name, lambda x, *_: x)
    skeleton.put(skeleton.embedding_name, lambda tokens: torch.zeros(*tokens.shape, hidden_size))
    skeleton.put(skeleton.head_name, lambda _: torch.tensor([[_LOGITS]]))
    logits = skeleton.run(torch.zeros(3), torch.arange(3), TRIAL_ATTENTION)
    if not attentions:
        raise StartupError("it does not call transformers' attention interface")
    logit_scale, logit_cap = _read_head(logits.flatten())
    return ModelConfig(
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        context_length=context_length,
        dtype=hf_config.get("dtype") or hf_config.get("torch_dtype") or "float32",
        norm_eps=0.0,
        logit_scale=logit_scale,
        logit_cap=logit_cap,
        tied_embeddings=bool(getattr(config, "tie_word_embeddings", False)),
        has_head=True,
        head_bias=skeleton.head.bias is not None,
        layers=tuple(LayerConfig(f"calls.{index}", attention, None) for index, attention in enumerate(attentions)),
        embedding_name=skeleton.embedding_name,
        head_name=skeleton.head_name,
        foreign_parameters=skeleton.num_parameters,
        hf_config=hf_config,
    )


def _check_settings(config: Any) -> None:
    if unknown := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"it has layers of the type {unknown.pop()!r}")
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in (ropes, *(own for own in ropes.values() if isinstance(own, dict))):
        if rope.get("rope_type") in ("dynamic", "longrope") and not rope.get("alpha"):  # which fixes the scaling
            raise StartupError(f"its {rope['rope_type']} rope changes with the length")


def _zeros(width: int, x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:-1], width)


def _read_call(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    rope: Rope,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> AttentionConfig:
    for name, argument in others.items():
        if name not in _HARMLESS and argument is not None and argument is not False:
            raise StartupError(f"its attention takes a {name}")
    if not isinstance(mask, _Mask):
        raise StartupError("it makes its own attention mask")
    head_dim = max(query.shape[3], value.shape[3])
    return AttentionConfig(
        num_heads=query.shape[1],
        num_kv_heads=key.shape[1],
        head_dim=head_dim + head_dim % 2,
        rope=rope,
        window=mask.window(),
        scale=float(scaling or query.shape[3] ** -0.5),
        sinks=s_aux is not None,
    )


def _read_head(logits: Tensor) -> tuple[float, float]:
    """The scale and the cap that made these of _LOGITS."""
    scale = float(f"{logits[0].item() / _LOGITS[0]:.6g}")
    scaled = torch.tensor(_LOGITS) * scale
    cap = 0.0 if math.isclose(logits[-1], scaled[-1], rel_tol=1e-4) else logits[-1].item()
    if not torch.allclose(logits, cap * (scaled / cap).tanh() if cap else scaled, rtol=1e-4):
        raise StartupError("it does more to its logits than scale and cap them")
    return scale, cap
