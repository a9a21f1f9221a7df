"""Idefics3 and SmolVLM."""

import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from transformers.models.idefics3.image_processing_pil_idefics3 import get_resize_output_image_size

from .adapter import Placeholders, VisionAdapter, image_of_size


class Idefics3Vision(VisionAdapter):
    """Tiles of the image, row by row, and then all of it in one."""

    processor = "Idefics3ImageProcessor"

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        vision = config.vision_config
        self._tile_tokens = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2

    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        rows, columns = _tiles_of(processor, height, width)
        fence = "<fake_token_around_image>"
        tile = placeholder * self._tile_tokens
        lines = ["".join(f"{fence}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) for y in range(rows)]
        return Placeholders("\n".join([*lines, *[""] * bool(lines), f"{fence}<global-img>{tile}{fence}"]))

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers.models.idefics3.modeling_idefics3 import Idefics3Connector, Idefics3VisionTransformer

        vision = Idefics3VisionTransformer(self._config.vision_config)
        return {"model.vision_model.": vision, "model.connector.": Idefics3Connector(self._config)}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        vision, connector = tower
        for tile in inputs["pixel_values"][0].split(1):  # they are all square, so none is padded
            yield connector(vision(pixel_values=tile.to(next(vision.parameters()), copy=True)).last_hidden_state)[0]


def _tiles_of(processor: Any, height: int, width: int) -> tuple[int, int]:
    """Rows and columns. The processor's `get_number_of_image_patches` rounds the short side otherwise than it cuts."""
    size = processor.size
    if processor.do_resize and size.longest_edge:
        height, width = get_resize_output_image_size(image_of_size(height, width), size.longest_edge)
    elif processor.do_resize:
        height, width = size.height, size.width
    side = processor.max_image_size["longest_edge"]
    along = math.ceil(max(height, width) / side)
    if along == 1 or not processor.do_image_splitting:
        return 0, 0
    aspect_ratio = width / height
    if width >= height:
        return math.ceil(int(along * side / aspect_ratio) / side), along
    return along, math.ceil(int(along * side * aspect_ratio) / side)
