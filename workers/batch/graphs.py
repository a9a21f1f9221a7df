"""Replays a pass as a CUDA graph once its shape has come twice."""

from collections.abc import Callable, Hashable
from typing import Protocol

import torch
from torch import Tensor

Outputs = tuple[Tensor, ...]
GRAPH_BYTES = 1 << 30  # set aside for all graphs of a rank: their activations, their outputs and the driver's share
_MOST_GRAPHS = 192  # of one kind of pass; shapes that come later run eagerly
_MOST_SEEN = 4096


class GraphBackend(Protocol):
    def record(self, work: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Returns what replays the device's part of `work`. Its outputs hold until this recorder's next replay."""


class CudaGraphBackend:
    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        with torch.cuda.stream(self._stream):  # cuBLAS sets up a workspace for each stream, and must not in a graph
            ones = torch.ones(16, 16, device="cuda", dtype=torch.float16)
            torch.nn.functional.linear(ones @ ones, ones, ones[0])
        self._stream.synchronize()

    def record(self, work: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """Unlike `torch.cuda.graph`, it neither waits for the step in flight nor empties the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL's watchdog polls events
            try:
                outputs = work()
            finally:
                graph.capture_end()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay


class GraphRunner:
    """Ranks that share a pass's collectives must give the same keys in the same order, so that they record together."""

    def __init__(self, backend: GraphBackend | None) -> None:
        self._backend = backend
        self._seen: set[Hashable] = set()
        self._recorded: dict[Hashable, tuple[Tensor, Callable[[], Outputs]]] = {}

    def run(self, key: Hashable | None, work: Callable[[Tensor], Outputs], inputs: Tensor) -> Outputs:
        """With a key, all that `work` takes from the host must be in `inputs`, or follow from that key."""
        if key in self._recorded:
            buffer, replay = self._recorded[key]
            buffer.copy_(inputs)
            return replay()
        if key is None or self._backend is None or len(self._recorded) == _MOST_GRAPHS:
            return work(inputs)
        if key not in self._seen:  # the first run compiles its kernels
            self._seen = {key} if len(self._seen) == _MOST_SEEN else self._seen | {key}
            return work(inputs)
        buffer = inputs.clone()
        replay = self._backend.record(lambda: work(buffer))
        self._recorded[key] = buffer, replay
        return replay()
