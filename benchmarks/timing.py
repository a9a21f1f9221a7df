"""Times one operation on a device."""

import statistics
import time
from collections.abc import Callable

import torch

_ROUNDS = 5
_FEWEST_CALLS_IN_GRAPH = 8  # so that launching the graph is a small part of the time
_PAST_THE_CACHE = 4  # times its size
_CPU_CACHE_BYTES = 32 << 20
_MOST_COPIES = 256


def copies_past_cache(nbytes: int, device: torch.device) -> int:
    """How many copies of some data must take turns for each to come from memory, as a model's layers do."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _CPU_CACHE_BYTES
    needed = -(-_PAST_THE_CACHE * cache // nbytes)
    return needed if needed <= _MOST_COPIES else 1  # so little would stay in the cache in any case


def seconds_per_call(call: Callable[[int], object], device: torch.device, copies: int = 1) -> float:
    """The median. `call` is told which copy of its data to use. On a GPU it runs in a graph, as it does in a step."""
    call(0)  # compiles
    if device.type == "cuda":
        return _replayed(call, copies)
    seconds = []
    for turn in range(1, _ROUNDS + 1):
        start = time.perf_counter()
        call(turn % copies)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def _replayed(call: Callable[[int], object], copies: int) -> float:
    graph = torch.cuda.CUDAGraph()
    calls = copies * -(-_FEWEST_CALLS_IN_GRAPH // copies)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0)  # cuBLAS sets up a workspace for each stream
        stream.synchronize()
        graph.capture_begin()  # `torch.cuda.graph` would also empty the allocator, for each of a hundred cases
        try:
            for turn in range(calls):
                call(turn % copies)
        finally:
            graph.capture_end()
    graph.replay()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(_ROUNDS + 1)]
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return statistics.median(marks[turn].elapsed_time(marks[turn + 1]) for turn in range(_ROUNDS)) / 1000 / calls
