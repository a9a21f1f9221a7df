"""The models that put a vision tower before one of our decoders."""

from collections.abc import Callable
from dataclasses import dataclass

from .model_config import HFConfig


@dataclass(frozen=True)
class VisionFamily:
    model_type: str
    text_config: Callable[[HFConfig], HFConfig]
    image_token: int  # if config.json has no image_token_id


def _qwen_text(config: HFConfig) -> HFConfig:
    text = config.get("text_config") or config
    tied = config.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    forced = {"model_type": "qwen2", "tie_word_embeddings": tied}
    return {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "mrope_section": [16, 24, 24]} | text | forced


VISION_FAMILIES = {
    "Idefics3ForConditionalGeneration": VisionFamily(
        "idefics3",
        lambda config: (
            {"model_type": "llama"} | config["text_config"] | {"tie_word_embeddings": config.get("tie_word_embeddings")}
        ),
        image_token=128257,
    ),
    "Qwen2_5_VLForConditionalGeneration": VisionFamily("qwen2_5_vl", _qwen_text, image_token=151655),
}
TOWER_PREFIXES = ("model.vision_model.", "model.connector.", "visual.")


@dataclass(frozen=True)
class Vision:
    model_type: str
    image_token: int


def split_config(config: HFConfig) -> tuple[HFConfig, Vision | None]:
    """The decoder's part, as a text model's config.json would have it."""
    for family in VISION_FAMILIES.values():
        if config.get("model_type") == family.model_type:
            outer = {key: config[key] for key in ("dtype", "torch_dtype", "quantization_config") if config.get(key)}
            vision = Vision(family.model_type, config.get("image_token_id", family.image_token))
            return family.text_config(config) | outer | {"architectures": None}, vision
    return config, None
