"""The models that put a vision tower before one of our decoders."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from .model_config import HFConfig


@dataclass(frozen=True)
class VisionFamily:
    model_type: str
    text_config: Callable[[HFConfig], HFConfig]
    image_token: int | None = None  # if config.json has no image_token_id. With None, only text is served.


def _qwen_text(model_type: str, defaults: HFConfig, config: HFConfig) -> HFConfig:
    text = config.get("text_config") or config
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return defaults | text | {"model_type": model_type, "tie_word_embeddings": tied}


def _nested_text(model_type: str, config: HFConfig) -> HFConfig:
    """Their heads are tied unless the outer config says otherwise."""
    return (
        {"model_type": model_type}
        | config["text_config"]
        | {"tie_word_embeddings": config.get("tie_word_embeddings", True)}
    )


def _kimi_text(config: HFConfig) -> HFConfig:
    return {"model_type": "deepseek_v3"} | config["text_config"]


_QWEN2_VL = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
_QWEN3_VL = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True, "norm_topk_prob": True}
_QWEN3_5 = {"mrope_section": [11, 11, 10], "mrope_interleaved": True}

VISION_FAMILIES = {
    "Idefics3ForConditionalGeneration": VisionFamily(
        "idefics3",
        lambda config: (
            {"model_type": "llama"} | config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings")}
        ),
        image_token=128257,
    ),
    "Qwen2_5_VLForConditionalGeneration": VisionFamily("qwen2_5_vl", partial(_qwen_text, "qwen2", _QWEN2_VL), 151655),
    "Qwen3VLForConditionalGeneration": VisionFamily("qwen3_vl", partial(_qwen_text, "qwen3", _QWEN3_VL), 151655),
    "Qwen3VLMoeForConditionalGeneration": VisionFamily(
        "qwen3_vl_moe", partial(_qwen_text, "qwen3_moe", _QWEN3_VL), 151655
    ),
    "Qwen3_5ForConditionalGeneration": VisionFamily("qwen3_5", partial(_qwen_text, "qwen3_5_text", _QWEN3_5), 248056),
    "Qwen3_5MoeForConditionalGeneration": VisionFamily(
        "qwen3_5_moe", partial(_qwen_text, "qwen3_5_moe_text", _QWEN3_5), 248056
    ),
    "Gemma3ForConditionalGeneration": VisionFamily("gemma3", partial(_nested_text, "gemma3_text"), 262144),
    "Gemma4ForConditionalGeneration": VisionFamily("gemma4", partial(_nested_text, "gemma4_text"), 258880),
    "Gemma4UnifiedForConditionalGeneration": VisionFamily(
        "gemma4_unified", partial(_nested_text, "gemma4_unified_text"), 258880
    ),
    "Mistral3ForConditionalGeneration": VisionFamily("mistral3", partial(_nested_text, "mistral"), 10),
    "KimiK25ForConditionalGeneration": VisionFamily("kimi_k25", _kimi_text),
}
# Checkpoints have these with "model." before them, or without.
UNNESTED_TOWERS = ("visual.", "vision_tower.", "multi_modal_projector.", "vision_embedder.", "embed_vision.")
_OTHER_TOWERS = ("vision_model.", "connector.", "audio_tower.", "embed_audio.", "mm_projector.")
TOWER_PREFIXES = (*UNNESTED_TOWERS, *_OTHER_TOWERS, *(f"model.{tower}" for tower in _OTHER_TOWERS))


@dataclass(frozen=True)
class Vision:
    model_type: str
    image_token: int


def split_config(config: HFConfig) -> tuple[HFConfig, Vision | None]:
    """The decoder's part, as a text model's config.json would have it."""
    for family in VISION_FAMILIES.values():
        if config.get("model_type") == family.model_type:
            outer = {key: config[key] for key in ("dtype", "torch_dtype", "quantization_config") if config.get(key)}
            text = family.text_config(config) | outer | {"architectures": None}
            if family.image_token is None or config.get("vision_config", True) is None:
                return text, None
            token = config.get("image_token_id") or config.get("image_token_index") or family.image_token
            return text, Vision(family.model_type, token)
    return config, None
