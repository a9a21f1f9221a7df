"""The fast path of gloo's all-gather and broadcast on one node: microseconds, where gloo takes most of a millisecond.

Each rank writes to its slot, signals every peer and waits for each peer's signal. There are two sets of slots, used
in turn. A rank that writes to a set again has passed the round in between, which nobody enters before it has read.
The signals are POSIX semaphores, so they order memory on any processor and a long wait takes no core.
"""

import ctypes
import fcntl
import mmap
import os
import secrets
import struct
import time
import weakref
from collections.abc import Callable
from pathlib import Path

import numpy as np

from .heartbeat import RankLost

_FOLDER = Path("/dev/shm")  # only Linux has it, and so the rest may be Linux's too
_SLOT_BYTES = 1 << 20  # a container has only 64 MB of shared memory by default
_SEMAPHORE_BYTES = 128
_SPIN_S = 0.003  # longer than the first rank takes between two steps
_LIVENESS_PERIOD_S = 2

_libc = ctypes.CDLL(None)


class SharedMemory:
    def __init__(self, path: Path, rank: int, size: int) -> None:
        self._file = os.open(path, os.O_RDWR)
        weakref.finalize(self, os.close, self._file)
        self._lock_byte(rank, fcntl.F_WRLCK)  # held for as long as this rank lives
        memory = np.frombuffer(mmap.mmap(self._file, _file_bytes(size)), np.uint8)
        self._slots = list(memory[: 2 * size * _SLOT_BYTES].reshape(2, size, _SLOT_BYTES))
        self._rank = rank
        self._size = size

        def semaphore(sender: int, receiver: int) -> ctypes.c_void_p:
            offset = 2 * size * _SLOT_BYTES + (sender * size + receiver) * _SEMAPHORE_BYTES
            return ctypes.c_void_p(memory.ctypes.data + offset)

        peers = [peer for peer in range(size) if peer != rank]
        self._outgoing = [semaphore(rank, peer) for peer in peers]
        self._incoming = [(peer, semaphore(peer, rank)) for peer in peers]
        for signal in self._outgoing:
            _libc.sem_init(signal, 1, 0)

    def all_gather_bytes(self, local: np.ndarray) -> np.ndarray:
        if len(local) > _SLOT_BYTES:
            everyone = np.empty((self._size, len(local)), np.uint8)
            for start in range(0, len(local), _SLOT_BYTES):
                everyone[:, start : start + _SLOT_BYTES] = self.all_gather_bytes(local[start : start + _SLOT_BYTES])
            return everyone
        return self._round(len(local), local)

    def broadcast_bytes(self, data: np.ndarray) -> np.ndarray:
        if len(data) > _SLOT_BYTES:
            for start in range(0, len(data), _SLOT_BYTES):
                data[start : start + _SLOT_BYTES] = self.broadcast_bytes(data[start : start + _SLOT_BYTES])
            return data
        return self._round(len(data), None if self._rank else data)[0]

    def _round(self, length: int, local: np.ndarray | None) -> np.ndarray:
        self._slots.reverse()
        everyone = self._slots[0][:, :length]
        if local is not None:
            everyone[self._rank] = local
        for signal in self._outgoing:
            _libc.sem_post(signal)
        for peer, signal in self._incoming:
            if _libc.sem_trywait(signal):
                self._wait(peer, signal)
        return everyone

    def _wait(self, peer: int, signal: ctypes.c_void_p) -> None:
        patience = time.monotonic() + _SPIN_S
        while time.monotonic() < patience:
            os.sched_yield()  # the peer may need this very core
            if not _libc.sem_trywait(signal):
                return
        while _libc.sem_timedwait(signal, struct.pack("ll", int(time.time()) + _LIVENESS_PERIOD_S, 0)):
            try:
                self._lock_byte(peer, fcntl.F_RDLCK)
            except OSError:
                continue
            raise RankLost("a rank ended in the middle of a collective")

    def _lock_byte(self, offset: int, kind: int) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, struct.pack("hhqqq", kind, os.SEEK_SET, offset, 1, 0))


def open_shared_memory(rank: int, size: int, share: Callable[[bytes], list[bytes]]) -> SharedMemory:
    """All ranks call this together, and either all get the memory or all raise OSError. No file stays behind."""
    path = _FOLDER / share(f"outrider-{secrets.token_hex(12)}".encode())[0].decode()

    def together(action: Callable[[], object]) -> None:
        problem = b""
        try:
            action()
        except OSError as error:
            problem = str(error).encode()
        if problem := max(share(problem)):
            raise OSError(problem.decode())

    opened: list[SharedMemory] = []
    try:
        together(lambda: None if rank else _create(path, size))
        together(lambda: opened.append(SharedMemory(path, rank, size)))
    finally:
        path.unlink(missing_ok=True)
    return opened[0]


def _create(path: Path, size: int) -> None:
    with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        os.posix_fallocate(file.fileno(), 0, _file_bytes(size))  # or a full /dev/shm would be a SIGBUS in mid-step


def _file_bytes(size: int) -> int:
    return 2 * size * _SLOT_BYTES + size * size * _SEMAPHORE_BYTES
