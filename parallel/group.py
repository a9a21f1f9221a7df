"""Ranks that work together. In a group of one, every collective returns what it was given."""

import marshal
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .collectives import BackendCollectives, Collectives, HostCollectives
from .heartbeat import Heartbeat

_LENGTH = struct.Struct("<I")
_FIRST_ROUND_BYTES = 1024  # most messages fit, and then need no second round


@dataclass(frozen=True, slots=True)
class Links:
    hosts: HostCollectives
    tensors: Collectives
    capturable: bool = False


class Group:
    def __init__(
        self, name: str, heartbeat: Heartbeat, rank: int = 0, size: int = 1, links: Links | None = None
    ) -> None:
        self.rank = rank
        self.size = size
        self._name = name
        self._heartbeat = heartbeat
        self._links = links

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold its collectives of tensors."""
        return self._links is None or self._links.capturable

    def all_gather_object(self, value: Any, purpose: str) -> list[Any]:
        """Every rank's value, between the hosts. A value is made of numbers, strings, bytes, tuples and lists."""
        if links := self._enter(f"all_gather of {purpose}"):
            return list(map(marshal.loads, all_gather_message(links.hosts, marshal.dumps(value))))
        return [value]

    def broadcast_object(self, value: Any, purpose: str) -> Any:
        """The first rank's value, which is made of the same. The others give None."""
        if links := self._enter(f"broadcast of {purpose}"):
            return marshal.loads(_broadcast_message(links.hosts, marshal.dumps(value)))
        return value

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""
        if links := self._enter("all_reduce"):
            links.tensors.all_reduce(x)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, from the first rank."""
        if links := self._enter("broadcast"):
            links.tensors.broadcast(x)
        return x

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        return links.tensors.all_gather(x, dim) if (links := self._enter("all_gather")) else x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return links.tensors.reduce_scatter(x) if (links := self._enter("reduce_scatter")) else x

    def abort(self) -> None:
        """From any thread: free a GPU that waits for a rank which has gone. A host notices that by itself."""
        if self._links and isinstance(self._links.tensors, BackendCollectives):
            self._links.tensors.abort()

    def _enter(self, collective: str) -> Links | None:
        self._heartbeat.beat(f"{self._name} {collective}" if self._links else None)
        return self._links


def all_gather_message(hosts: HostCollectives, message: bytes) -> list[bytes]:
    """The messages' lengths may differ."""
    framed = _LENGTH.pack(len(message)) + message
    heads = hosts.all_gather_bytes(_padded(framed[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES))
    parts = [head.tobytes() for head in heads]
    ends = [_end_of(part) for part in parts]
    if (more := max(ends) - _FIRST_ROUND_BYTES) > 0:
        rests = hosts.all_gather_bytes(_padded(framed[_FIRST_ROUND_BYTES:], more))
        parts = [part + rest.tobytes() for part, rest in zip(parts, rests, strict=True)]
    return [part[_LENGTH.size : end] for part, end in zip(parts, ends, strict=True)]


def _broadcast_message(hosts: HostCollectives, message: bytes) -> bytes:
    framed = _LENGTH.pack(len(message)) + message
    received = hosts.broadcast_bytes(_padded(framed[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES)).tobytes()
    end = _end_of(received)
    if (more := end - _FIRST_ROUND_BYTES) > 0:
        received += hosts.broadcast_bytes(_padded(framed[_FIRST_ROUND_BYTES:], more)).tobytes()
    return received[_LENGTH.size : end]


def _end_of(framed: bytes) -> int:
    return _LENGTH.size + _LENGTH.unpack_from(framed)[0]


def _padded(data: bytes, length: int) -> np.ndarray:
    return np.frombuffer(bytearray(data.ljust(length)), np.uint8)
