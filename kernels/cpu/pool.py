"""A pool of native threads that share out a kernel's tasks.

A step is some 300 short kernels on cores that Ray also uses, so nothing here waits for a thread to turn up:
each owns a run of the tasks, and whoever is done takes from the far end of another's run.
"""

import os
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compiling import INT, LONGS, Kernel, Pointer, inlined, kernel_cache
from .scalars import advance

# Words of the shared state. Those that different threads write lie on different cache lines.
_THREADS, _WAKE_READ, _WAKE_WRITE, _STOP = range(4)
_KERNEL = 16
_ARGUMENTS = 17
_GENERATION = 48
_UNFINISHED = 64
_SLEEPERS = 80
_RUNS = 96
_LINE = 16

# A thread that waits spins, then offers its core to others between looks, and at last sleeps.
_IDLE_SPIN_NS = 20_000
_STRAGGLER_SPIN_NS = 50_000  # a thread later than this has probably lost its core, so offer it ours
_AWAKE_NS = 2_000_000  # longer than the gap between two steps: a thread that is woken often lands on the waker's core
_NOTE_HEADER = struct.Struct("qqq")  # the kernel, its tasks, and the number of arguments that follow
_CLOCK = time.CLOCK_MONOTONIC

_read = types.ExternalFunction("read", INT(types.int32, LONGS, INT))
_write = types.ExternalFunction("write", INT(types.int32, LONGS, INT))
_sched_yield = types.ExternalFunction("sched_yield", types.int32())
_usleep = types.ExternalFunction("usleep", types.int32(types.int32))


class ThreadPool:
    """Runs one kernel at a time, on the calling thread and `threads - 1` others."""

    def __init__(self, threads: int) -> None:
        with kernel_cache():
            self._launch = numba.njit(types.void(INT, INT, INT), nogil=True, cache=True)(_launch_one)
            self._launch_all = numba.njit(types.void(INT, INT[::1]), nogil=True, cache=True)(_launch_all)
            serve = numba.njit(types.void(INT, INT), nogil=True, cache=True)(_serve)
        memory = torch.zeros(_RUNS + _LINE * threads, dtype=torch.int64)
        self._address = memory.data_ptr()
        self._state = memory.numpy()
        self._buffer = self._state.data
        self._noted: list[bytes] | None = None
        self._state[[_THREADS, _WAKE_READ, _WAKE_WRITE]] = threads, *os.pipe()
        weakref.finalize(self._state, os.close, int(self._state[_WAKE_READ])).atexit = False
        workers = [
            threading.Thread(
                target=_run_worker, args=(serve, self._state, index), name=f"outrider-kernel-{index}", daemon=True
            )
            for index in range(1, threads)
        ]
        for worker in workers:
            worker.start()
        weakref.finalize(self, _stop, self._state, workers)

    def run(self, kernel: Kernel, stored: torch.dtype, tasks: int, *arguments: float) -> None:
        kernel.pack_into(self._buffer, 8 * _ARGUMENTS, *arguments)
        address = kernel.address(stored)
        if self._noted is not None:
            words = self._buffer[_ARGUMENTS : _ARGUMENTS + len(arguments)]
            self._noted.append(_NOTE_HEADER.pack(address, tasks, len(arguments)) + words.tobytes())
        self._launch(self._address, address, tasks)

    @contextmanager
    def noting(self, launches: list[bytes]) -> Iterator[None]:
        """Meanwhile each launch also joins the list."""
        self._noted = launches
        try:
            yield
        finally:
            self._noted = None

    def run_noted(self, launches: np.ndarray) -> None:
        """`launches` is what `noting` gave, joined, as int64."""
        self._launch_all(self._address, launches)


def addresses_of(*tensors: torch.Tensor) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def optional_address(tensor: torch.Tensor | None) -> tuple[int, bool]:
    return (0, False) if tensor is None else (tensor.data_ptr(), True)


def _run_worker(serve: Callable[[int, int], None], state: np.ndarray, index: int) -> None:
    """It holds `state`, so that the memory and the pipe outlast it."""
    serve(state.ctypes.data, index)


def _stop(state: np.ndarray, workers: list[threading.Thread]) -> None:
    state[_STOP] = 1
    os.close(state[_WAKE_WRITE])  # the end of the pipe wakes every sleeper
    # Only at exit. A collection may come while this thread holds LLVM's lock, which an ending worker can need.
    if not threading.main_thread().is_alive():
        for worker in workers:
            worker.join()


def _launch_one(address: int, kernel: int, tasks: int) -> None:
    _launch(_as_state(address), kernel, tasks)


def _launch_all(address: int, launches: np.ndarray) -> None:
    state = _as_state(address)
    at = 0
    while at < len(launches):
        count = launches[at + 2]
        for index in range(count):
            state[_ARGUMENTS + index] = launches[at + 3 + index]
        _launch(state, launches[at], launches[at + 1])
        at += 3 + count


@inlined
def _launch(state: Pointer, kernel: int, tasks: int) -> None:
    if tasks == 1:
        _call(kernel, 0, advance(state, _ARGUMENTS))
        return
    threads = state[_THREADS]
    state[_KERNEL] = kernel
    _exchange(state, _UNFINISHED, tasks)
    for thread in range(threads):
        _exchange(state, _RUNS + _LINE * thread, (tasks * thread // threads) << 32 | tasks * (thread + 1) // threads)
    _add(state, _GENERATION, 1)
    if _peek(state, _SLEEPERS):
        _write(state[_WAKE_WRITE], state, _exchange(state, _SLEEPERS, 0))  # a byte each; their values mean nothing
    _work(state, 0)
    since = _now()
    while _peek(state, _UNFINISHED):
        waited = _now() - since
        if waited > _AWAKE_NS:
            _usleep(1)
        elif waited > _STRAGGLER_SPIN_NS:
            _sched_yield()


def _serve(address: int, thread: int) -> None:
    state = _as_state(address)
    while not _peek(state, _STOP):
        generation = _peek(state, _GENERATION)
        _work(state, thread)
        since = _now()
        while _peek(state, _GENERATION) == generation:
            waited = _now() - since
            if waited > _AWAKE_NS:
                # A launch may slip in before this. It then runs without us, and the next one wakes us.
                _add(state, _SLEEPERS, 1)
                _read(state[_WAKE_READ], advance(state, _RUNS + _LINE * thread + 1), 1)
                break
            if waited > _IDLE_SPIN_NS:
                _sched_yield()


@inlined
def _work(state: Pointer, thread: int) -> None:
    done = 0
    for distance in range(state[_THREADS]):
        word = _RUNS + _LINE * ((thread + distance) % state[_THREADS])
        while True:
            run = _peek(state, word)
            first = run >> 32
            end = run & 0xFFFFFFFF
            if first == end:
                break
            task, rest = (first, run + (1 << 32)) if distance == 0 else (end - 1, run - 1)
            # The kernel and its arguments are read only once a task is ours: until it is done they cannot change.
            if _replace(state, word, run, rest):
                _call(state[_KERNEL], task, advance(state, _ARGUMENTS))
                done += 1
    if done:
        _add(state, _UNFINISHED, -done)


@intrinsic
def _as_state(typer: Any, address: Any) -> Any:
    return LONGS(INT), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(LONGS))


@intrinsic
def _call(typer: Any, kernel: Any, task: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        function = ir.FunctionType(ir.VoidType(), [args[1].type, args[2].type])
        builder.call(builder.inttoptr(args[0], function.as_pointer()), args[1:])

    return types.void(INT, INT, LONGS), generate


@intrinsic
def _now(typer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        i32 = ir.IntType(32)
        i64 = ir.IntType(64)
        timespec = cgutils.alloca_once(builder, i64, size=2)
        clock = ir.FunctionType(i32, [i32, timespec.type])
        builder.call(cgutils.get_or_insert_function(builder.module, clock, "clock_gettime"), [i32(_CLOCK), timespec])
        seconds = builder.load(timespec)
        nanoseconds = builder.load(builder.gep(timespec, [i64(1)]))
        return builder.add(builder.mul(seconds, i64(10**9)), nanoseconds)

    return INT(), generate


@intrinsic
def _peek(typer: Any, state: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.gep(args[0], [args[1]]), "acquire", 8)

    return INT(LONGS, INT), generate


@intrinsic
def _replace(typer: Any, state: Any, word: Any, expected: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(builder.gep(args[0], [args[1]]), *args[2:], "seq_cst"), 1)

    return types.boolean(LONGS, INT, INT, INT), generate


def _atomic(operation: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, builder.gep(args[0], [args[1]]), args[2], "seq_cst")

    return intrinsic(lambda typer, state, word, value: (INT(LONGS, INT, INT), generate))


_add = _atomic("add")
_exchange = _atomic("xchg")
