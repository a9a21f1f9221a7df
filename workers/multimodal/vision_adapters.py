"""A checkpoint's image processor, and the adapter of its family."""

from typing import Any

import transformers

from ..checkpoint.checkpoint import Checkpoint
from ..core.errors import StartupError
from .image_file import read_photo
from .towers.adapter import Placeholders, VisionAdapter
from .towers.gemma import Gemma3Vision, Gemma4UnifiedVision, Gemma4Vision
from .towers.idefics3 import Idefics3Vision
from .towers.pixtral import PixtralVision
from .towers.qwen import QWEN_TOWERS, QwenVision

_ADAPTERS: dict[str, type[VisionAdapter]] = {
    "idefics3": Idefics3Vision,
    "gemma3": Gemma3Vision,
    "gemma4": Gemma4Vision,
    "gemma4_unified": Gemma4UnifiedVision,
    "mistral3": PixtralVision,
    **dict.fromkeys(QWEN_TOWERS, QwenVision),
}


class ImageProcessor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.vision is not None
        try:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, attn_implementation="sdpa")
            self.adapter = _ADAPTERS[checkpoint.vision.model_type](config)
            self._processor = _processor_class(self.adapter.processor).from_pretrained(checkpoint.folder)
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"cannot load the image processor: {' '.join(str(error).split())}") from None

    def placeholders_for(self, data: bytes, placeholder: str) -> Placeholders:
        """It decodes the file, to find a broken one, and leaves the pixels alone. It raises as `inputs_for` does."""
        width, height = read_photo(data).size
        try:
            placeholders = self.adapter.spell(self._processor, height, width, placeholder)
        except (ValueError, ZeroDivisionError) as error:
            raise ValueError(f"does not suit this model: {error}") from None
        if placeholder not in placeholders.text:
            raise ValueError("does not suit this model: it is too narrow")
        return placeholders

    def inputs_for(self, data: bytes) -> Any:
        """Raises a ValueError that says what is wrong with the image."""
        photo = read_photo(data)
        try:
            return self._processor(images=[photo], return_tensors="pt", **self.adapter.options)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"does not suit this model: {error}") from None


def _processor_class(name: str) -> Any:
    """The one on Pillow, so that the pixels do not depend on whether a node has torchvision."""
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
