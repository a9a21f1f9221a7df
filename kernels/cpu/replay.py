"""The CPU's counterpart of CUDA graphs: it notes a pass's launches, and later runs them all in one native call.

What torch computes between launches is noted too, and replayed from Python. What numpy computes is not.
"""

import math
import mmap
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .pool import ThreadPool

T = TypeVar("T")
aten = torch.ops.aten

_ALLOCATIONS = (aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
_REGION_BYTES = 64 << 20
_ALIGNMENT = 64


class CpuGraphBackend:
    """All its graphs keep their activations in the same memory, which therefore stays in the processor's caches."""

    most_graphs = 512

    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._regions: list[mmap.mmap] = []
        self._recorder: _Recorder | None = None

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        recorder = self._recorder = _Recorder(self._pool, _Allocator(self._regions))
        try:
            with self._pool.noting(recorder.launches), recorder:
                outputs = work()
        finally:
            self._recorder = None
        return outputs, partial(self._replay, recorder.finish())

    def on_host(self, function: Callable[[], None]) -> None:
        function()
        if self._recorder:
            self._recorder.add(function)

    def _replay(self, steps: list[Callable[[], Any]]) -> None:
        """As a method, it keeps the regions alive."""
        for step in steps:
            step()


class _Allocator:
    """Hands out the regions from their start. A tensor's memory is used again once nothing refers to it."""

    def __init__(self, regions: list[mmap.mmap]) -> None:
        self._regions = regions
        self._num_regions_used = 0
        self._rest = memoryview(b"")
        self._free: defaultdict[int, list[memoryview]] = defaultdict(list)

    def empty(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        size = count * dtype.itemsize
        size += -size % _ALIGNMENT
        memory = self._free[size].pop() if self._free[size] else self._fresh(size)
        owner = np.frombuffer(memory, np.uint8)
        weakref.finalize(owner, self._free[size].append, memory)
        return torch.frombuffer(owner, dtype=dtype, count=count).view(shape)

    def _fresh(self, size: int) -> memoryview:
        while size > len(self._rest):
            if self._num_regions_used == len(self._regions):
                self._regions.append(mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE))
            self._rest = memoryview(self._regions[self._num_regions_used])
            self._num_regions_used += 1
        memory = self._rest[:size]
        self._rest = self._rest[size:]
        return memory


class _Recorder(TorchDispatchMode):
    def __init__(self, pool: ThreadPool, allocator: _Allocator) -> None:
        super().__init__()
        self.launches: list[bytes] = []  # since the last step
        self._pool = pool
        self._allocator = allocator
        self._steps: list[Callable[[], Any]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would spend seconds on importing its compiler

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if function in _ALLOCATIONS:
            return self._allocator.empty(result.shape, result.dtype) if result.numel() else result
        call = partial(function, *args, **kwargs)
        if function._schema.is_mutable:
            self.add(call)
        elif function is aten._local_scalar_dense.default:
            raise RuntimeError("a recorded pass must not read a tensor's value")
        elif function is aten.lift_fresh.default:  # a constant, which a kernel may know only by its address
            self.add(call)
        elif not _are_views(result, args):
            if isinstance(result, Tensor) and result.numel() and result.is_contiguous():  # or each graph would own one
                result = self._allocator.empty(result.shape, result.dtype).copy_(result)
            self.add(partial(_recompute, call, list(_tensors_in(result))))
        return result

    def add(self, step: Callable[[], Any]) -> None:
        self._end_launches()
        self._steps.append(step)

    def finish(self) -> list[Callable[[], Any]]:
        self._end_launches()
        return self._steps

    def _end_launches(self) -> None:
        if self.launches:
            self._steps.append(partial(self._pool.run_noted, np.frombuffer(bytearray().join(self.launches), np.int64)))
            self.launches.clear()


def _recompute(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    for output, fresh in zip(outputs, _tensors_in(call()), strict=True):
        output.copy_(fresh)


def _are_views(result: Any, args: Any) -> bool:
    sources = {tensor.untyped_storage().data_ptr() for tensor in _tensors_in(args)}
    return all(tensor.untyped_storage().data_ptr() in sources for tensor in _tensors_in(result))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from _tensors_in(item)
