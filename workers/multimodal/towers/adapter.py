"""What the engine asks of a family that sees images."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn


class Placeholders(NamedTuple):
    """What stands for an image in a prompt."""

    text: str
    grid: tuple[int, int] | None = None  # of its tokens, if they have positions in two dimensions


def image_of_size(height: int, width: int) -> np.ndarray:
    """For functions that take an image and read only its shape. It holds one byte."""
    return np.broadcast_to(np.uint8(0), (3, height, width))


class VisionAdapter(ABC):
    """`inputs` is what the image processor made of one image."""

    processor: str  # the name of its class in transformers

    def __init__(self, config: Any) -> None:
        self._config = config

    @property
    def options(self) -> dict[str, Any]:
        """Of a call to the processor."""
        return {}

    def marker(self, image_token: int) -> int:
        """What the chat template leaves for an image."""
        return image_token

    @abstractmethod
    def spell(self, processor: Any, height: int, width: int, placeholder: str) -> Placeholders:
        """From the size alone, by the processor's own arithmetic, so that only the rank works on the pixels."""

    @abstractmethod
    def new_tower(self) -> dict[str, nn.Module]:
        """Its modules, by the prefix of their tensors in the checkpoint."""

    @abstractmethod
    def encode(self, inputs: Any, *tower: nn.Module) -> Iterator[Tensor]:
        """A row for each placeholder, in pieces: its embedding, and then any DeepStack states.

        It copies the pixels, since a product's bits vary with alignment.
        """
