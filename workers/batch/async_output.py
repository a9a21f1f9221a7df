"""All that the host needs of a step, so that it reads from the device once."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..core.scheduler_output import ModelRunnerOutput

Reader = Callable[[np.ndarray, ModelRunnerOutput], None]


class AsyncOutput:
    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._readers: list[tuple[Reader, torch.Size]] = []
        self._sent: Tensor | None = None

    def add(self, part: Tensor, read: Reader) -> None:
        """`part` is int32. Readers run in the order in which they were added."""
        self._parts.append(part.flatten())
        self._readers.append((read, part.shape))

    def extend(self, other: "AsyncOutput") -> None:
        self._parts += other._parts
        self._readers += other._readers

    def send(self) -> None:
        """Into pinned memory, with no wait."""
        if self._parts:
            self._sent = torch.cat(self._parts).to("cpu", non_blocking=True)
            self._parts = []

    def read(self, result: ModelRunnerOutput) -> ModelRunnerOutput:
        """Once the device has got past `send`."""
        rest = np.empty(0) if self._sent is None else self._sent.numpy()
        for read, shape in self._readers:
            read(rest[: shape.numel()].reshape(shape), result)
            rest = rest[shape.numel() :]
        return result


def bits(values: Tensor) -> Tensor:
    return values.float().view(torch.int32)


def floats(words: np.ndarray) -> list[float]:
    return words.view(np.float32).tolist()
