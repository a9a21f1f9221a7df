"""Ranks that work together. In a group of one, every collective returns what it was given."""

import marshal
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from .collectives import BackendCollectives, Collectives, Exchange
from .heartbeat import Heartbeat

_LENGTH = struct.Struct("<I")
_FIRST_ROUND_BYTES = 1024  # most messages fit, and then need no second round


@dataclass(frozen=True, slots=True)
class Links:
    messages: Exchange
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

    def share(self, value: Any, purpose: str) -> list[Any]:
        """Every rank's value, between the hosts. A value is made of numbers, strings, bytes, tuples and lists."""
        if links := self._enter(f"all_gather of {purpose}"):
            return list(map(marshal.loads, share_bytes(links.messages, marshal.dumps(value))))
        return [value]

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


def share_bytes(exchange: Exchange, message: bytes) -> list[bytes]:
    """An all-gather of messages whose lengths differ."""
    framed = _LENGTH.pack(len(message)) + message
    parts = _exchange_padded(exchange, framed[:_FIRST_ROUND_BYTES], _FIRST_ROUND_BYTES)
    ends = [_LENGTH.size + _LENGTH.unpack_from(part)[0] for part in parts]
    if (more := max(ends) - _FIRST_ROUND_BYTES) > 0:
        rests = _exchange_padded(exchange, framed[_FIRST_ROUND_BYTES:], more)
        parts = [part + rest for part, rest in zip(parts, rests, strict=True)]
    return [part[_LENGTH.size : end] for part, end in zip(parts, ends, strict=True)]


def _exchange_padded(exchange: Exchange, own: bytes, length: int) -> list[bytes]:
    return [part.tobytes() for part in exchange(np.frombuffer(bytearray(own.ljust(length)), np.uint8))]
