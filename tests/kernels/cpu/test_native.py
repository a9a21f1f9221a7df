"""Loading the code that we compile ourselves."""

import ctypes
import mmap
import subprocess
import sys
from pathlib import Path

import pytest

from outrider.kernels.cpu.native import NativeModule

LOOK_UP = """
@table = private constant [3 x i64] [i64 11, i64 22, i64 33]

define i64 @look_up(i64 %index) {
  %entry = getelementptr [3 x i64], [3 x i64]* @table, i64 0, i64 %index
  %value = load i64, i64* %entry
  ret i64 %value
}
"""
ROOT = Path(__file__).parents[3]
GAP = 5 << 30  # past the reach of x86's and Arm's relative addresses


def scatter_free_pages():
    """The kernel hands out the highest free page, so each of the next few will lie far from the last."""
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t

    def reserve(size):
        return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)

    start = reserve(8 * GAP)
    assert start < 1 << 63
    while reserve(mmap.PAGESIZE) > start:
        pass
    for index in range(1, 8):
        libc.munmap(ctypes.c_size_t(start + index * GAP), ctypes.c_size_t(mmap.PAGESIZE))


def print_an_entry():
    scatter_free_pages()
    module = NativeModule(LOOK_UP, lambda: LOOK_UP)
    look_up = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(module.address("look_up"))
    print(look_up(2))


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on where Linux puts new mappings")
def test_code_reaches_its_constants_when_free_memory_lies_between_large_weights():
    """In a process of its own, which LLVM would abort."""
    script = "from tests.kernels.cpu.test_native import print_an_entry; print_an_entry()"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.stdout == "33\n", result.stderr
