"""Reads a block drafter's config.json, in the layout of z-lab and JetSpec, of DeepSpec, or of speculators."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from ...checkpoint.model_config import HFConfig, ModelConfig
from ...core.config import require_count
from ...core.errors import StartupError
from ...models.interfaces import CausalLM
from ..head_config import checked_taps, head_layers, read_block, refuse_unless

BLOCK_KINDS = {"dflash": "dflash", "dflash2": "dflash", "dspark": "dspark"}
"""vLLM's method for each `speculators_model_type`."""

_ARCHITECTURES = {"DFlashDraftModel": "dflash", "DFlash2DraftModel": "dflash", "Qwen3DSparkModel": "dspark"}
_MAX_BLOCK_SIZE = 63  # the block tables reach so far past a context's end


class BlockMask(NamedTuple):
    """What the rows of a block see in one layer."""

    window: int  # tokens before the anchor; 0 is all
    is_causal: bool  # within the block


@dataclass(frozen=True)
class BlockDrafterConfig:
    model: ModelConfig
    masks: tuple[BlockMask, ...]  # of each layer
    taps: tuple[int, ...]
    block_size: int
    mask_token_id: int
    first_draft_row: int  # 0 if each row predicts the token after its own, else 1
    settings: HFConfig  # all of them, at one level


def block_kind(config: HFConfig) -> str | None:
    """Of a layout that has no `speculators_model_type`."""
    names = config.get("architectures") or ()
    if kind := next((_ARCHITECTURES[name] for name in names if name in _ARCHITECTURES), None):
        return kind
    if "dflash_config" in config or "markov_rank" in config:
        raise StartupError(
            f"the block drafter {', '.join(names)} is not supported; these are: {', '.join(_ARCHITECTURES)}"
        )
    return None


def read_block_drafter(config: HFConfig, target: CausalLM) -> BlockDrafterConfig:
    settings = config | (config.get("dflash_config") or {})
    for name in ("attention_sink_bias", "add_swa_attention_sink_bias"):
        refuse_unless(settings, name, False)
    refuse_unless(settings, "attention_value_scale", 1)
    refuse_unless(settings, "is_neox_style", True)
    model = read_block(_as_qwen3(config.get("transformer_layer_config") or config), target)
    for name, lowest, highest in (("block_size", 2, _MAX_BLOCK_SIZE), ("mask_token_id", 0, model.vocab_size - 1)):
        require_count(name, settings.get(name) if settings.get(name) is not None else "absent", lowest, highest)
    taps = settings.get("aux_hidden_state_layer_ids") or [
        layer + 1 for layer in _tapped_outputs(settings, model, target)
    ]
    from_anchor = settings.get("sample_from_anchor", "markov_rank" in settings)
    layers = [  # a block's window does not move with its rows, so the masks hold it
        replace(layer, attention=replace(attention, window=0))
        for layer, attention in zip(head_layers(model, "layers.0"), model.attentions, strict=True)
    ]
    return BlockDrafterConfig(
        model=replace(model, layers=tuple(layers)),
        masks=tuple(_mask(settings, window, model) for window in model.windows),
        taps=checked_taps(taps, target),
        block_size=settings["block_size"],
        mask_token_id=settings["mask_token_id"],
        first_draft_row=0 if from_anchor else 1,
        settings=settings,
    )


def _as_qwen3(layers: HFConfig) -> HFConfig:
    """Its layers are Qwen3's, whatever family their settings came from."""
    if layers.get("model_type", "qwen3") != "qwen3":
        heads = layers["num_attention_heads"]
        layers = {"head_dim": layers["hidden_size"] // heads, "num_key_value_heads": heads} | layers
    return layers | {"model_type": "qwen3", "is_causal": None}


def _tapped_outputs(settings: HFConfig, model: ModelConfig, target: CausalLM) -> list[int]:
    """z-lab's default is one for each of its own layers, evenly spread."""
    if outputs := settings.get("target_layer_ids"):
        return outputs
    num_layers = target.model_config.num_layers
    if model.num_layers == 1:
        return [num_layers // 2]
    return [round(1 + index * (num_layers - 4) / (model.num_layers - 1)) for index in range(model.num_layers)]


def _mask(settings: HFConfig, window: int, model: ModelConfig) -> BlockMask:
    two_way_windows = settings.get("sliding_window_non_causal", settings.get("speculators_model_type") == "dflash2")
    stated = (settings[name] for name in ("is_causal", "causal", "causal_head") if settings.get(name) is not None)
    is_causal = bool(next(stated, window > 0 and not two_way_windows))
    if window or (settings.get("use_swa") and not any(model.windows)):
        window = settings.get("swa_window_size") or window or settings.get("sliding_window") or 0
    return BlockMask(window, is_causal)
