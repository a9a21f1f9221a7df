"""Gemma 3 and Gemma 4. An image is one run of tokens between two markers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from .adapter import Placeholders, VisionAdapter


class Gemma3Vision(VisionAdapter):
    processor = "Gemma3ImageProcessor"

    @property
    def options(self) -> dict[str, Any]:
        return {"do_pan_and_scan": False}

    def marker(self, image_token: int) -> int:
        return self._config.boi_token_index

    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        return Placeholders(f"\n\n<start_of_image>{placeholder * self._config.mm_tokens_per_image}<end_of_image>\n\n")

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers import SiglipVisionModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        vision = SiglipVisionModel(self._config.vision_config)
        return {"vision_tower.": vision, "multi_modal_projector.": Gemma3MultiModalProjector(self._config)}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        vision, projector = tower
        yield projector(vision(inputs["pixel_values"].to(next(vision.parameters()), copy=True)).last_hidden_state)[0]


class Gemma4Vision(VisionAdapter):
    processor = "Gemma4ImageProcessor"

    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        patch = self.options.get("patch_size", processor.patch_size)
        pooling = self.options.get("pooling_kernel_size", processor.pooling_kernel_size)
        if processor.do_resize:
            most_patches = processor.max_soft_tokens * pooling**2
            height, width = get_aspect_ratio_preserving_size(height, width, patch, most_patches, pooling)
        count = (height // patch) * (width // patch) // pooling**2
        return Placeholders(f"<|image>{placeholder * count}<image|>")

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        config = self._config
        embedder = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        return {"vision_tower.": Gemma4VisionModel(config.vision_config), "embed_vision.": embedder}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        vision, embedder = tower
        patches, positions = _unpadded(inputs, next(vision.parameters()))
        yield embedder(vision(patches[None], positions[None]).last_hidden_state)


class Gemma4UnifiedVision(Gemma4Vision):
    """It has no tower, and embeds larger patches. Gemma 4's processor cuts them, as its own needs torchvision."""

    @property
    def options(self) -> dict[str, Any]:
        return {"patch_size": self._config.vision_config.model_patch_size, "pooling_kernel_size": 1}

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers.models.gemma4_unified.modeling_gemma4_unified import Gemma4UnifiedVisionEmbedder

        patch_embedder: nn.Module = Gemma4UnifiedVisionEmbedder(self._config.vision_config, self._config.text_config)
        embedder = patch_embedder.get_submodule("multimodal_embedder")
        patch_embedder.set_submodule("multimodal_embedder", nn.Identity())
        return {"vision_embedder.": patch_embedder, "embed_vision.": embedder}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        patch_embedder, embedder = tower
        patches, positions = _unpadded(inputs, next(patch_embedder.parameters()))
        yield embedder(patch_embedder(patches[None], positions[None], return_dict=True).last_hidden_state)[0]


def _unpadded(inputs: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The patches, and each one's column and row."""
    [positions] = inputs["image_position_ids"]
    is_real = positions[:, 0] >= 0
    return inputs["pixel_values"][0, is_real].to(like), positions[is_real].to(like.device)
