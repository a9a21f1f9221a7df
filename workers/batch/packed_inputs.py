"""Arrays of whole numbers that reach the device in one copy."""

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor


class PackedInputs:
    def __init__(self, device: torch.device, dtype: npt.DTypeLike, **arrays: np.ndarray) -> None:
        self._shapes = {name: array.shape for name, array in arrays.items()}
        self._sizes = [array.size for array in arrays.values()]
        self.data = upload(np.concatenate(list(arrays.values()), axis=None, dtype=dtype), device)

    def views(self) -> dict[str, Tensor]:
        parts = zip(self._shapes.items(), self.data.split_with_sizes(self._sizes), strict=True)
        return {name: part if len(shape) == 1 else part.view(shape) for (name, shape), part in parts}


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def spread(sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For runs of these sizes laid end to end: their starts and the end, and each element's run and place in it."""
    starts = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=starts[1:])
    runs = np.arange(len(sizes)).repeat(sizes)
    return starts, runs, np.arange(len(runs)) - starts[runs]
