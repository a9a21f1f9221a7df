"""Turns Python functions into native tasks for the thread pool, compiled once and cached on disk."""

import hashlib
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.core.compiler_lock import global_compiler_lock

INT = types.int64
REAL = types.float64
FLOATS, INTS, LONGS = (types.CPointer(element) for element in (types.float32, types.int32, types.int64))
BYTES = types.CPointer(types.uint8)
STORED = object()
"""A pointer to weights or KV. A kernel is compiled for each dtype that it meets there."""

# Numba has no 16-bit floats, so two integer types stand for them.
BFLOAT16 = types.uint16
FLOAT16 = types.int16
INT8 = types.int8
_STORED_AS = {torch.bfloat16: BFLOAT16, torch.float16: FLOAT16, torch.float32: types.float32, torch.int8: INT8}

Pointer = Any
"""A raw pointer in compiled code: index it, or move it with `advance`."""

_HELPER = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
called = numba.njit(**_HELPER)
inlined = numba.njit(forceinline=True, **_HELPER)
# Inlined before typing, so it is optimised only as part of its caller. The matrix product is 3% faster for that.
pasted = numba.njit(inline="always", **_HELPER)
# The compiler may split such a function's sums over vector lanes, in an order that depends on their length alone.
summing = numba.njit(fastmath={"reassoc"}, **_HELPER)


class Kernel:
    """A function `(task, arguments)`, where `arguments[0]` is a tuple of the declared types."""

    def __init__(self, function: Callable[[int, Pointer], None], fields: tuple[Any, ...]) -> None:
        self._function = function
        self._fields = fields
        self._compiled: dict[torch.dtype, Any] = {}
        self.pack_into = struct.Struct("".join("d" if field is REAL else "q" for field in fields)).pack_into

    def address(self, stored: torch.dtype) -> int:
        if stored not in self._compiled:
            pointer = types.CPointer(_STORED_AS[stored])
            arguments = types.Tuple([pointer if field is STORED else field for field in self._fields])
            signature = types.void(INT, types.CPointer(arguments))
            with kernel_cache():
                self._compiled[stored] = numba.cfunc(signature, cache=True, error_model="numpy")(self._function)
        return self._compiled[stored].address


def kernel(*fields: Any) -> Callable[[Callable[[int, Pointer], None]], Kernel]:
    return lambda function: Kernel(function, fields)


def cache_folder() -> Path:
    """Named after this whole package: Numba alone would miss a change to an inlined function."""
    with global_compiler_lock:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "outrider", "kernels")
        return Path(numba.config.CACHE_DIR or usual, _digest_of_sources())


@contextmanager
def kernel_cache() -> Iterator[None]:
    """Numba has one setting for all threads, and would write to the working folder if it were reset under it.

    Its own lock guards that: a second one would be taken before it here and after it in `native.py`, and deadlock.
    """
    with global_compiler_lock:
        usual = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(cache_folder())
        try:
            yield
        finally:
            numba.config.CACHE_DIR = usual


@cache
def _digest_of_sources() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:16]
