"""The ways in which ranks combine tensors: on the host or by the device's own library, in a fixed order or not."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor


class HostCollectives(Protocol):
    """Of bytes, in arrays that have the same length on every rank. A result is valid until the next call."""

    def all_gather_bytes(self, local: np.ndarray) -> np.ndarray:
        """As [ranks, length]."""

    def broadcast_bytes(self, data: np.ndarray) -> np.ndarray:
        """The first rank's. On the others `data` gives only the length, and may be overwritten."""


class Collectives(Protocol):
    """Tensors are contiguous, and have the same shape on every rank."""

    def all_reduce(self, x: Tensor) -> None: ...

    def broadcast(self, x: Tensor) -> None:
        """From the first rank."""

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's matrix, joined along `dim`."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's equal share of the rows of the sum."""


class OrderedCollectives:
    """Gathers, and sums in the order of the ranks. An element's bits depend on neither its place nor the transport."""

    def __init__(self, hosts: HostCollectives, rank: int) -> None:
        self._hosts = hosts
        self._rank = rank

    def all_reduce(self, x: Tensor) -> None:
        local = x.numpy()
        _sum_in_order(self._gather(local), local)

    def broadcast(self, x: Tensor) -> None:
        local = x.numpy()
        local[...] = (
            self._hosts.broadcast_bytes(local.reshape(-1).view(np.uint8)).view(local.dtype).reshape(local.shape)
        )

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        return torch.from_numpy(np.concatenate(self._gather(x.numpy()), dim))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        everyone = self._gather(x.numpy())
        rows = len(x) // len(everyone)
        parts = everyone[:, self._rank * rows : (self._rank + 1) * rows]
        return torch.from_numpy(_sum_in_order(parts, np.empty_like(parts[0])))

    def _gather(self, local: np.ndarray) -> np.ndarray:
        return (
            self._hosts.all_gather_bytes(local.reshape(-1).view(np.uint8)).view(local.dtype).reshape(-1, *local.shape)
        )


def _sum_in_order(parts: np.ndarray, out: np.ndarray) -> np.ndarray:
    np.add(parts[0], parts[1], out)
    for index in range(2, len(parts)):
        np.add(out, parts[index], out)
    return out


class BackendCollectives:
    """Through a back end of torch.distributed. With NCCL, `wait` orders the streams and does not hold the host."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._size = backend.size()

    def all_reduce(self, x: Tensor) -> None:
        self._backend.allreduce(x).wait()

    def broadcast(self, x: Tensor) -> None:
        self._backend.broadcast(x, 0).wait()

    def all_gather(self, x: Tensor, dim: int) -> Tensor:
        everyone = x.new_empty(self._size * len(x), *x.shape[1:])
        self._backend._allgather_base(everyone, x).wait()
        return torch.cat(everyone.chunk(self._size), dim) if dim else everyone

    def reduce_scatter(self, x: Tensor) -> Tensor:
        share = x.new_empty(len(x) // self._size, *x.shape[1:])
        self._backend._reduce_scatter_base(share, x).wait()
        return share

    def abort(self) -> None:
        self._backend.abort()

    def all_gather_bytes(self, local: np.ndarray) -> np.ndarray:
        return self.all_gather(torch.from_numpy(local), 0).numpy().reshape(self._size, -1)

    def broadcast_bytes(self, data: np.ndarray) -> np.ndarray:
        self.broadcast(torch.from_numpy(data))
        return data


class OrderedBackendCollectives(BackendCollectives):
    """Gathers, and sums on the device in the order of the ranks. NCCL's own order depends on an element's place."""

    def all_reduce(self, x: Tensor) -> None:
        x.copy_(_wide_sum_in_order(self.all_gather(x[None], 0)))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        shares = self.all_gather(x[None], 0).unflatten(1, (self._size, len(x) // self._size))
        return _wide_sum_in_order(shares[:, self._backend.rank()]).to(x.dtype)


def _wide_sum_in_order(parts: Tensor) -> Tensor:
    """May overwrite the first part."""
    total = parts[0].to(torch.promote_types(parts.dtype, torch.float32) if parts.is_floating_point() else parts.dtype)
    for part in parts[1:]:
        total += part
    return total
