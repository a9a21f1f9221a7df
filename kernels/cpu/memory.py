"""Long-lived tensors on huge pages: streaming the weights through 4 KB pages costs a TLB miss each."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_REGION_BYTES = 256 << 20
_ALIGNMENT = 4096


class Arena:
    """Hands out zeroed memory, which becomes resident only when written. A region goes with its last tensor."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            region = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has huge pages
                region.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(region, dtype=torch.uint8)
        taken = self._free[:size]
        self._free = self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(shape)
