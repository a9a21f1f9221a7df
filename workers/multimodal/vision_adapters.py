"""How each family sees an image, through transformers' own image processor and vision tower."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
import transformers
from torch import Tensor, nn

from ..checkpoint.checkpoint import Checkpoint
from ..core.errors import StartupError
from .image_file import read_photo


class Placeholders(NamedTuple):
    """What stands for an image in a prompt."""

    text: str
    grid: tuple[int, int] | None = None  # of its tokens, if they have positions in two dimensions


class VisionAdapter(Protocol):
    """`inputs` is what the image processor made of one image."""

    def spell(self, inputs: Any, placeholder: str) -> Placeholders: ...

    def new_tower(self) -> dict[str, nn.Module]:
        """Its modules, by the prefix of their tensors in the checkpoint."""

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        """A row for each placeholder, in pieces. It copies the pixels, since a product's bits vary with alignment."""


class ImageProcessor:
    def __init__(self, checkpoint: Checkpoint) -> None:
        assert checkpoint.vision is not None
        try:
            config = transformers.AutoConfig.from_pretrained(checkpoint.folder, attn_implementation="sdpa")
            kind = _ADAPTERS[checkpoint.vision.model_type]
            self._processor = _processor_class(kind.processor).from_pretrained(checkpoint.folder)
        except Exception as error:  # transformers raises many kinds
            raise StartupError(f"cannot load the image processor: {' '.join(str(error).split())}") from None
        self.adapter: VisionAdapter = kind(config)
        self._options = kind.options

    def inputs_for(self, data: bytes) -> Any:
        """Raises a ValueError that says what is wrong with the image."""
        photo = read_photo(data)
        try:
            return self._processor(images=[photo], return_tensors="pt", **self._options)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"does not suit this model: {error}") from None


class _Idefics3:
    """Tiles of the image, row by row, and then all of it in one."""

    processor = "Idefics3ImageProcessor"
    options = {"return_row_col_info": True}  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        self._config = config
        vision = config.vision_config
        self._tile_tokens = (vision.image_size // vision.patch_size) ** 2 // config.scale_factor**2

    def spell(self, inputs: Any, placeholder: str) -> Placeholders:
        rows = int(inputs["rows"][0][0])
        columns = int(inputs["cols"][0][0])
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


class _Qwen:
    processor = "Qwen2VLImageProcessor"
    options = dict[str, bool]()  # noqa: RUF012

    def __init__(self, config: Any) -> None:
        self._config = config.vision_config

    def spell(self, inputs: Any, placeholder: str) -> Placeholders:
        rows, columns = (inputs["image_grid_thw"][0, 1:] // self._config.spatial_merge_size).tolist()
        return Placeholders(placeholder * (rows * columns), (rows, columns))

    def new_tower(self) -> dict[str, nn.Module]:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel

        return {"visual.": Qwen2_5_VisionTransformerPretrainedModel(self._config)}

    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        [vision] = tower
        weight = next(tower[0].parameters())
        out = vision(inputs["pixel_values"].to(weight, copy=True), grid_thw=inputs["image_grid_thw"].to(weight.device))
        yield out if isinstance(out, torch.Tensor) else out.pooler_output


_ADAPTERS: dict[str, Any] = {"idefics3": _Idefics3, "qwen2_5_vl": _Qwen}


def _processor_class(name: str) -> Any:
    """The one on Pillow, so that the pixels do not depend on whether a node has torchvision."""
    return getattr(transformers, f"{name}Pil", None) or getattr(transformers, name)
