"""Replays a pass as a graph once its shape has come twice."""

import contextlib
import logging
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

logger = logging.getLogger(__name__)

T = TypeVar("T")
GRAPH_BYTES = 1 << 30  # set aside for all CUDA graphs of a rank: their activations, outputs and the driver's share
MOST_UNPADDED_ROWS = 128  # beside more, launching costs a CPU next to nothing
_MOST_SEEN = 4096


class CaptureFailed(Exception):
    """And none of the work was done."""


class GraphBackend(Protocol):
    most_graphs: int  # of one kind of pass; shapes that come later run eagerly

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Does `work`. Returns its outputs, which hold until this backend's next graph runs, and what renews them."""

    def on_host(self, function: Callable[[], None]) -> None:
        """Calls `function` now, and if a graph is being recorded, at this point of each replay. Or else never."""


class CudaGraphBackend:
    most_graphs = 192

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        with torch.cuda.stream(self._stream):  # cuBLAS sets up a workspace for each stream, and must not in a graph
            ones = torch.ones(16, 16, device="cuda", dtype=torch.float16)
            torch.nn.functional.linear(ones @ ones, ones, ones[0])
        self._stream.synchronize()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Unlike `torch.cuda.graph`, it neither waits for the step in flight nor empties the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events
            try:
                outputs = work()
                graph.capture_end()
            except RuntimeError as error:
                self._abandon(graph)
                raise CaptureFailed(str(error)) from error
        graph.replay()
        return outputs, graph.replay

    def on_host(self, function: Callable[[], None]) -> None:
        if not torch.cuda.is_current_stream_capturing():
            function()

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """Ending a spoilt capture raises too, before torch has stopped allocating from its pool."""
        with contextlib.suppress(RuntimeError):
            graph.capture_end()
        with contextlib.suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        self._pool = torch.cuda.graph_pool_handle()


class GraphRunner:
    """Ranks that share a pass's collectives must give the same keys in the same order, so that they record together."""

    def __init__(self, backend: GraphBackend | None) -> None:
        self._backend = backend
        self._seen: set[Hashable] = set()
        self._failed: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Tensor, Any, Callable[[], None]]] = {}

    def run(self, key: Hashable | None, work: Callable[[], T], inputs: Tensor) -> T:
        """With a key, all that `work` takes from the host must be in `inputs`, or follow from that key."""
        if graph := self._graphs.get(key):
            recorded_inputs, outputs, replay = graph
            recorded_inputs.copy_(inputs)
            replay()
            return outputs
        if key is None or self._backend is None or len(self._graphs) == self._backend.most_graphs:
            return work()
        if key in self._failed:
            return work()
        if key not in self._seen:  # the first run compiles its kernels
            self._seen = {key} if len(self._seen) == _MOST_SEEN else self._seen | {key}
            return work()
        try:
            outputs, replay = self._backend.record(work)
        except CaptureFailed as error:
            logger.error("a graph could not be captured, so steps of its shape run eagerly: %s", error)
            self._failed.add(key)
            return work()
        self._graphs[key] = inputs, outputs, replay
        return outputs

    def on_host(self, function: Callable[[], None]) -> None:
        """As `GraphBackend.on_host`."""
        if self._backend:
            self._backend.on_host(function)
        else:
            function()
