"""Each rank's end of the KV transfer. The step only copies blocks to or from the host, and threads do the rest."""

import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...parallel.group import Group
from ...parallel.transport import SelectableQueue, Transport
from ..batch.device_timer import DeviceTimer
from ..batch.packed_inputs import upload
from ..core.scheduler_output import KVExport, KVTransfers
from ..layers.kv_cache import Pool
from .messages import Cancel, ChunkReceived, Heads, KVChunk, PeerInfo

_PIECE_BYTES = 32 << 20  # of one rank. Copying that in holds up a decode step by a millisecond or two.
_PIECES_IN_TRANSIT = 8  # to one partner. The rest waits in its blocks, which costs no memory on the host.
_FORGOTTEN_AFTER_S = 3600  # a parcel whose sender died before it could say so


class KVConnectorWorker:
    def __init__(self, transport: Transport, pools: list[Pool], tp: Group, identity: str, longest_prompt: int) -> None:
        """All ranks of the group call this together."""
        self.transport = transport
        self.mailbox = SelectableQueue()
        self._pools = pools
        self._rank = tp.rank
        heads = tuple((pool.first_head, pool.first_head + pool.pages.shape[2]) for pool in pools)
        block_bytes = sum(pool.pages[:, 0].nbytes for pool in pools)
        addresses, all_heads, sizes = zip(*tp.share((transport.address, heads, block_bytes), "the docks"), strict=True)
        self.card = PeerInfo(identity, addresses, all_heads, longest_prompt)
        self.piece_blocks = max(1, _PIECE_BYTES // max(sizes))
        self._device = pools[0].pages.device
        self._waiter = ThreadPoolExecutor(1, "outrider-dock")
        self._arrived: dict[tuple[str, int], list[tuple[int, int, Tensor]]] = defaultdict(list)
        self._arrived_at: dict[str, float] = {}
        self._blocks_in_transit: Counter[str] = Counter()  # by the address of the partner's first rank
        self._lock = threading.Lock()
        transport.receive = self._receive

    def room_for(self, partner: PeerInfo) -> int:
        """How many more blocks may be exported to it now. The mailbox's bell rings when that grows."""
        with self._lock:
            return _PIECES_IN_TRANSIT * self.piece_blocks - self._blocks_in_transit[partner.addresses[0]]

    def has_chunk(self, request_id: str, first_block: int) -> bool:
        with self._lock:
            return (request_id, first_block) in self._arrived

    def move(self, transfers: KVTransfers) -> None:
        for export in transfers.exports:
            self._export(export)
        for handoff, first_block, blocks in transfers.imports:
            with self._lock:
                parts = self._arrived.pop((handoff, first_block))
            places = upload(np.array(blocks), self._device)
            for index, first_head, data in parts:
                pool = self._pools[index]
                heads = pool.pages.narrow(2, first_head - pool.first_head, data.shape[2])
                heads[:, places] = data.to(self._device, non_blocking=True)
        self._forget(transfers.closed)
        for handoff in transfers.closed:
            self._waiter.submit(self.transport.cancel, handoff)  # behind the exports that are still being copied

    def _export(self, export: KVExport) -> None:
        places = upload(np.array(export.blocks), self._device)
        shares = split_heads(self.card.heads, export.heads)
        cargo = {
            export.addresses[receiver]: {index: (part.start, self._copy(index, part, places)) for index, part in own}
            for (sender, receiver), own in shares.items()
            if sender == self._rank
        }
        landed = ChunkReceived(export.id, export.first_block, len(export.blocks), len(shares))
        if export.addresses[0] in cargo:
            with self._lock:
                self._blocks_in_transit[export.addresses[0]] += landed.blocks
        self._waiter.submit(self._send, DeviceTimer(self._device), cargo, landed, export.addresses[0])

    def _copy(self, index: int, heads: range, places: Tensor) -> Tensor:
        pool = self._pools[index]
        data = pool.pages.narrow(2, heads.start - pool.first_head, len(heads)).index_select(1, places)
        return data.contiguous().to("cpu", non_blocking=True)

    def _send(
        self, copied: DeviceTimer, cargo: dict[str, dict[int, tuple[int, Tensor]]], landed: ChunkReceived, to: str
    ) -> None:
        copied.wait()
        for address, pools in cargo.items():
            arrays = {index: (head, data.view(torch.uint8).numpy()) for index, (head, data) in pools.items()}
            self.transport.send(
                address,
                KVChunk(landed.id, landed.first_block, arrays),
                partial(self._report, landed, address, to),
                topic=landed.id,
                num_bytes=sum(array.nbytes for _, array in arrays.values()),
            )

    def _report(self, landed: ChunkReceived, receiver: str, to: str, delivered: bool) -> None:
        if receiver == to:
            with self._lock:
                self._blocks_in_transit -= Counter({to: landed.blocks})
            self.mailbox.wake()
        self.transport.send(to, landed if delivered else Cancel(landed.id))
        if not delivered:
            self.transport.send(self.card.addresses[0], Cancel(landed.id))

    def _receive(self, message: Any) -> None:
        if not isinstance(message, KVChunk):
            self.mailbox.put(message)
            return
        parts = [(index, head, self._staged(index, array)) for index, (head, array) in message.pools.items()]
        with self._lock:
            self._arrived[message.id, message.first_block] += parts
            now = self._arrived_at[message.id] = time.monotonic()
            stale = [handoff for handoff, at in self._arrived_at.items() if now - at > _FORGOTTEN_AFTER_S]
        self._forget(stale)

    def _staged(self, index: int, array: np.ndarray) -> Tensor:
        """A copy, since the array may lie in the transport's own memory."""
        data = torch.empty(array.shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        data.numpy()[...] = array
        return data.view(self._pools[index].pages.dtype)

    def _forget(self, handoffs: list[str]) -> None:
        with self._lock:
            for handoff in handoffs:
                self._arrived_at.pop(handoff, None)
            for key in [key for key in self._arrived if key[0] in handoffs]:
                del self._arrived[key]


def split_heads(
    senders: tuple[Heads, ...], receivers: tuple[Heads, ...]
) -> dict[tuple[int, int], list[tuple[int, range]]]:
    """For each sender and receiver that have something to do with each other: pools, and the heads to send of each."""
    shares = defaultdict(list)
    for receiver, wanted in enumerate(receivers):
        for index, (head, end) in enumerate(wanted):
            while head < end:
                holders = [rank for rank, held in enumerate(senders) if held[index][0] <= head < held[index][1]]
                sender = holders[receiver % len(holders)]  # several hold a repeated head, and take turns
                shares[sender, receiver].append((index, range(head, head := min(end, senders[sender][index][1]))))
    return dict(shares)
