"""Mistral 3's tower. An image's tokens come row by row, with a break after each."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

from .adapter import Placeholders, VisionAdapter, image_of_size


class PixtralVision(VisionAdapter):
    processor = "PixtralImageProcessor"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._token_side = config.vision_config.patch_size * config.spatial_merge_size
        if config.vision_feature_layer != -1:
            raise ValueError("only the vision_feature_layer -1 is supported")

    @property
    def options(self) -> dict[str, Any]:
        return {"patch_size": {"height": self._token_side, "width": self._token_side}}

    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        if processor.do_resize:
            size = processor.size
            most = size.longest_edge or (size.height, size.width)
            height, width = get_resize_output_image_size(
                image_of_size(height, width), most, self._token_side, "channels_first"
            )
        rows, columns = height // self._token_side, width // self._token_side
        return Placeholders("[IMG_BREAK]".join([placeholder * columns] * rows) + "[IMG_END]")

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers import PixtralVisionModel
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        vision = PixtralVisionModel(self._config.vision_config)
        return {"vision_tower.": vision, "multi_modal_projector.": Mistral3MultiModalProjector(self._config)}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        vision, projector = tower
        sizes = torch.as_tensor(inputs["image_sizes"])
        pixels = inputs["pixel_values"].to(next(vision.parameters()), copy=True)
        yield projector(vision(pixels, image_sizes=sizes).last_hidden_state[0], sizes)
