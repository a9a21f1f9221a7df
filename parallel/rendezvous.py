"""Joins processes into a mesh with torch.distributed: gloo between hosts, and NCCL between GPUs.

The groups are objects of their own, not torch's default group, so a process may belong to several meshes.
"""

import atexit
import logging
import os
import tempfile
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from .collectives import BackendCollectives, HostCollectives, OrderedBackendCollectives, OrderedCollectives
from .group import Group, Links, all_gather_message
from .heartbeat import Heartbeat
from .layout import ParallelConfig
from .mesh import Mesh
from .ports import listen_on
from .shared_memory import open_shared_memory
from .wakeup import connect_wakeups

logger = logging.getLogger(__name__)

_JOIN_TIMEOUT = timedelta(minutes=10)
_NO_TIMEOUT = timedelta(days=1)  # whether a rank has stalled is for its watcher to say


@dataclass(frozen=True)
class Member:
    rank: int
    host: str  # the address at which the others reach it
    node: str  # ranks with the same one may share memory
    device: torch.device
    ordered: bool = False  # a GPU's sums go in the order of the ranks, as a CPU's always do. The same on every rank.
    shares_device: bool = False  # some ranks share a GPU, which NCCL refuses, so use gloo. The same on every rank.

    @property
    def uses_nccl(self) -> bool:
        return self.device.type == "cuda" and not self.shares_device


class Rendezvous:
    """Rank 0 opens it, and keeps it. Its `address` is all that the others need."""

    def __init__(self, host: str, one_machine: bool) -> None:
        # A TCP store asks the name server about each address that it meets, loopback included.
        if one_machine:
            handle, self.address = tempfile.mkstemp(prefix="outrider-rendezvous-")
            os.close(handle)
        else:
            listener = listen_on(host)
            port = listener.getsockname()[1]
            self.address = f"{host}:{port}"
            self._server = distributed.TCPStore(
                host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )


def join(address: str, layout: ParallelConfig, member: Member, heartbeat: Heartbeat) -> Mesh:
    """All ranks call this together."""
    if in_file := os.path.isabs(address):
        store: Any = distributed.FileStore(address)
        atexit.register(Path(address).unlink, missing_ok=True)
        member = replace(member, host="127.0.0.1")
        if member.uses_nccl:
            _keep_nccl_on_loopback()
    else:
        host, _, port = address.rpartition(":")
        store = distributed.TCPStore(host, int(port), timeout=_JOIN_TIMEOUT)
    store.set_timeout(_JOIN_TIMEOUT)

    everyone = _gloo(distributed.PrefixStore("world", store), member.host, member.rank, layout.ranks)
    world = Group("world", heartbeat, member.rank, layout.ranks, Links(everyone, everyone))
    nodes = world.all_gather_object(member.node, "nodes")

    def group(name: str, ranks: range) -> Group:
        if len(ranks) == 1:
            return Group(name, heartbeat)
        own_store = distributed.PrefixStore(f"{name}{ranks.start}", store)
        rank = ranks.index(member.rank)
        links = _link(own_store, member, rank, len(ranks), one_node=len({nodes[other] for other in ranks}) == 1)
        return Group(name, heartbeat, rank, len(ranks), links)

    first = member.rank - layout.tp_rank(member.rank)
    tp = group("TP", range(first, first + layout.tp))
    dp = group("DP", range(layout.tp_rank(member.rank), layout.ranks, layout.tp))
    wakeup = connect_wakeups(world, member.host, ringers=range(0, layout.ranks, layout.tp))
    # Every rank has passed the wakeups' all-gather, so gloo is done with the store. NCCL goes on polling it.
    if in_file and not member.uses_nccl:
        Path(address).unlink(missing_ok=True)
    return Mesh(layout, member.device, world, tp, dp, wakeup, heartbeat, nodes.count(member.node))


def _keep_nccl_on_loopback() -> None:
    """Its sockets take no secret, and left alone it opens them on an outside interface. It reads this only once."""
    os.environ["NCCL_SOCKET_IFNAME"] = "=lo"


def _link(store: Any, member: Member, rank: int, size: int, one_node: bool) -> Links:
    messages: HostCollectives = _gloo(store, member.host, rank, size)
    if one_node:
        try:
            messages = open_shared_memory(rank, size, partial(all_gather_message, messages))
        except OSError as error:
            logger.warning("the ranks cannot share memory (%s), so they talk through gloo, which is slow", error)
    if member.uses_nccl:
        return Links(messages, _nccl(store, member.device, rank, size, member.ordered), capturable=True)
    if member.shares_device:
        return Links(
            messages, _gloo(distributed.PrefixStore("tensors", store), member.host, rank, size, member.ordered)
        )
    return Links(messages, OrderedCollectives(messages, rank))


def _gloo(store: Any, host: str, rank: int, size: int, ordered: bool = False) -> BackendCollectives:
    gloo: Any = distributed.ProcessGroupGloo
    options = gloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=host)]
    options._timeout = _JOIN_TIMEOUT
    backend = gloo(distributed.PrefixStore("gloo", store), rank, size, options)
    backend._set_default_timeout(_NO_TIMEOUT)
    return _collectives(backend, ordered)


def _nccl(store: Any, device: torch.device, rank: int, size: int, ordered: bool) -> BackendCollectives:
    nccl: Any = distributed.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = _NO_TIMEOUT
    collectives = _collectives(nccl(distributed.PrefixStore("nccl", store), rank, size, options), ordered)
    collectives.all_reduce(torch.zeros(1, device=device))  # connects now, and takes its memory before the KV pool does
    return collectives


def _collectives(backend: Any, ordered: bool) -> BackendCollectives:
    return OrderedBackendCollectives(backend) if ordered else BackendCollectives(backend)
