"""Qwen2.5-VL and its successors, whose images have positions in two dimensions."""

from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from .adapter import Placeholders, VisionAdapter

QWEN_TOWERS = {
    "qwen2_5_vl": "Qwen2_5_VisionTransformerPretrainedModel",
    "qwen3_vl": "Qwen3VLVisionModel",
    "qwen3_vl_moe": "Qwen3VLMoeVisionModel",
    "qwen3_5": "Qwen3_5VisionModel",
    "qwen3_5_moe": "Qwen3_5MoeVisionModel",
}


class QwenVision(VisionAdapter):
    processor = "Qwen2VLImageProcessor"

    def __init__(self, config: Any) -> None:
        super().__init__(config.vision_config)
        self._model_type = config.model_type

    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        side = processor.patch_size * processor.merge_size
        if processor.do_resize:
            height, width = smart_resize(height, width, side, processor.size.shortest_edge, processor.size.longest_edge)
        rows, columns = height // side, width // side
        return Placeholders(placeholder * (rows * columns), (rows, columns))

    def new_tower(self) -> dict[str, nn.Module]:
        modeling = import_module(f"transformers.models.{self._model_type}.modeling_{self._model_type}")
        return {"visual.": getattr(modeling, QWEN_TOWERS[self._model_type])(self._config)}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        [vision] = tower
        weight = next(tower[0].parameters())
        out = vision(inputs["pixel_values"].to(weight, copy=True), grid_thw=inputs["image_grid_thw"].to(weight.device))
        yield torch.cat([out.pooler_output, *out.get("deepstack_features", ())], 1)
