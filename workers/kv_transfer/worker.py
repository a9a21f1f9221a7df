"""Each rank's end of the KV transfer. The step only gathers and scatters blocks, and threads do the rest.

Between GPUs of one machine a chunk goes from device to device, and else through the hosts.
"""

import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...parallel.group import Group
from ...parallel.transport import SelectableQueue, Transport
from ..batch.device_timer import DeviceTimer
from ..batch.packed_inputs import upload
from ..core.scheduler_output import KVExport, KVImport, KVTransfers
from ..layers.kv_cache import Pool, PoolKind
from .device_memory import OnDevice, memory_domain
from .messages import Cancel, ChunkReceived, Heads, KVChunk, Message, PeerInfo

_CHUNK_BYTES = 32 << 20  # of one rank. Copying that in holds up a decode step by a millisecond or two.
_MAX_CHUNKS_IN_TRANSIT = 8  # to one partner. The rest waits in its blocks, which costs no memory on the host.
_STAGED_TTL_S = 3600  # for a chunk whose sender died before it could report it


class _Slice(NamedTuple):
    """Some heads of a chunk's blocks in one pool."""

    pool_index: int
    first_head: int
    data: Tensor


class KVConnectorWorker:
    def __init__(self, transport: Transport, pools: list[Pool], tp: Group, identity: str, longest_prompt: int) -> None:
        """All ranks of the group call this together."""
        heads = tuple((pool.first_head, pool.first_head + pool.pages.shape[2]) for pool in pools)
        block_bytes = sum(pool.pages[:, 0].nbytes for pool in pools if pool.kind is not PoolKind.STATE)
        self._domain = memory_domain(pools[0].pages.device)
        ranks = tp.all_gather_object((transport.address, heads, block_bytes, self._domain), "the KV connectors")
        addresses, all_heads, all_block_bytes, domains = zip(*ranks, strict=True)
        self.peer_info = PeerInfo(identity, addresses, all_heads, longest_prompt, domains)
        self.blocks_per_chunk = max(1, _CHUNK_BYTES // max(all_block_bytes))
        self.transport = transport
        self.inbox = SelectableQueue()  # every message but the chunks, for the connector
        self._pools = pools
        self._rank = tp.rank
        self._device = pools[0].pages.device
        self._sender = ThreadPoolExecutor(1, "outrider-kv-sender")
        self._refused_handles: set[str] = set()  # addresses that once failed, whatever the cause
        self._lock = threading.Lock()  # for what follows
        self._staged: dict[tuple[str, int], list[_Slice]] = defaultdict(list)  # by request and first block
        self._staged_at: dict[str, float] = {}
        self._blocks_in_transit: Counter[str] = Counter()  # by the partner's leader
        transport.receive = self._receive

    def num_sendable_blocks(self, partner: PeerInfo) -> int:
        """How many more may be exported to it now. The inbox wakes its reader when that grows."""
        with self._lock:
            return _MAX_CHUNKS_IN_TRANSIT * self.blocks_per_chunk - self._blocks_in_transit[partner.leader]

    def has_chunk(self, request_id: str, first_block: int) -> bool:
        with self._lock:
            return (request_id, first_block) in self._staged

    def start(self, meta: KVTransfers) -> None:
        """Queues a step's copies on the device, ahead of all that it computes."""
        for export in meta.exports:
            self._export(export)
        for kv_import in meta.imports:
            self._load(kv_import)
        self._drop_staged(meta.closed)
        for request_id in meta.closed:
            self._sender.submit(self.transport.cancel, request_id)  # behind the exports that are still being copied

    # Sending

    def _export(self, export: KVExport) -> None:
        ids = self._upload_ids(export.blocks, export.blocks, export.state_slot)
        all_parts = split_heads(self.peer_info.heads, export.heads)
        domains = dict(zip(export.addresses, export.memory_domains, strict=False))
        nearby = {address for address, domain in domains.items() if domain and domain == self._domain}
        nearby -= self._refused_handles
        parts = {
            export.addresses[receiver]: [
                self._gather(index, heads, ids[index], to_host=export.addresses[receiver] not in nearby)
                for index, heads in spans
                if len(ids[index])
            ]
            for (sender, receiver), spans in all_parts.items()
            if sender == self._rank
        }
        leader = export.addresses[0]
        if leader in parts:
            with self._lock:
                self._blocks_in_transit[leader] += len(export.blocks)
        receipt = ChunkReceived(export.id, export.first_block, len(export.blocks), num_parts=len(all_parts))
        self._sender.submit(self._send_parts, DeviceTimer(self._device), parts, receipt, leader, nearby)

    def _gather(self, pool_index: int, heads: range, block_ids: Tensor, to_host: bool) -> _Slice:
        data = self._pages(pool_index, heads.start, len(heads))[:, block_ids]  # index_select would copy the pool
        return _Slice(
            pool_index, heads.start, data.contiguous().to("cpu" if to_host else data.device, non_blocking=True)
        )

    def _send_parts(
        self, copies: DeviceTimer, parts: dict[str, list[_Slice]], receipt: ChunkReceived, leader: str, nearby: set[str]
    ) -> None:
        copies.wait()
        for address, slices in parts.items():
            wrap = OnDevice if address in nearby else lambda data: data.view(torch.uint8).numpy()
            self.transport.send(
                address,
                KVChunk(
                    receipt.id,
                    receipt.first_block,
                    {index: (first_head, wrap(data)) for index, first_head, data in slices},
                ),
                partial(self._on_part_sent, receipt, address, leader),
                topic=receipt.id,
                num_bytes=sum(part.data.nbytes for part in slices),
            )

    def _on_part_sent(self, receipt: ChunkReceived, address: str, leader: str, delivered: bool) -> None:
        if address == leader:
            with self._lock:
                self._blocks_in_transit -= Counter({leader: receipt.num_blocks})
            self.inbox.wake()
        if delivered:
            self.transport.send(leader, receipt)
        else:
            self._refused_handles.add(address)
            self.transport.send(leader, Cancel(receipt.id))
            self.transport.send(self.peer_info.leader, Cancel(receipt.id))

    # Receiving

    def _receive(self, message: Message | KVChunk) -> None:
        if not isinstance(message, KVChunk):
            self.inbox.put(message)
            return
        slices = [self._stage(index, first_head, array) for index, (first_head, array) in message.pools.items()]
        now = time.monotonic()
        with self._lock:
            self._staged[message.id, message.first_block] += slices
            self._staged_at[message.id] = now
            stale = [request_id for request_id, at in self._staged_at.items() if now - at > _STAGED_TTL_S]
        self._drop_staged(stale)

    def _stage(self, pool_index: int, first_head: int, array: np.ndarray | OnDevice) -> _Slice:
        """A copy, since the array may lie in the transport's memory, or in the sender's."""
        if isinstance(array, OnDevice):
            data = array.tensor.to(self._device, copy=True)
            if data.is_cuda:
                torch.cuda.current_stream(self._device).synchronize()
            return _Slice(pool_index, first_head, data)
        data = torch.empty(array.shape, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        data.numpy()[...] = array
        return _Slice(pool_index, first_head, data.view(self._pools[pool_index].pages.dtype))

    def _load(self, kv_import: KVImport) -> None:
        with self._lock:
            slices = self._staged.pop((kv_import.id, kv_import.first_block))
        ids_by_pool = self._upload_ids(kv_import.blocks, kv_import.window_blocks, kv_import.state_slot)
        for pool_index, first_head, data in slices:
            pages = self._pages(pool_index, first_head, data.shape[2])
            ids = ids_by_pool[pool_index]
            pages[:, ids] = data.to(self._device, non_blocking=True)[:, -len(ids) :]

    def _drop_staged(self, request_ids: list[str]) -> None:
        with self._lock:
            for request_id in request_ids:
                self._staged_at.pop(request_id, None)
            for key in [key for key in self._staged if key[0] in request_ids]:
                del self._staged[key]

    def _upload_ids(self, blocks: list[int], window_blocks: list[int], state_slot: int | None) -> list[Tensor]:
        """Those of a chunk in each pool."""
        slots = [] if state_slot is None else [state_slot]
        ids = upload(np.array(blocks + window_blocks + slots), self._device)
        by_kind = dict(zip(PoolKind, ids.split([len(blocks), len(window_blocks), len(slots)]), strict=True))
        return [by_kind[pool.kind] for pool in self._pools]

    def _pages(self, pool_index: int, first_head: int, num_heads: int) -> Tensor:
        """A view of some of a pool's heads, which are counted over all ranks."""
        pool = self._pools[pool_index]
        return pool.pages.narrow(2, first_head - pool.first_head, num_heads)


def split_heads(
    senders: tuple[Heads, ...], receivers: tuple[Heads, ...]
) -> dict[tuple[int, int], list[tuple[int, range]]]:
    """A chunk's parts: by sending and receiving rank, the pools and the heads of each that pass between them."""
    parts = defaultdict(list)
    for receiver, wanted in enumerate(receivers):
        for pool_index, (head, end) in enumerate(wanted):
            spans = [range(*heads[pool_index]) for heads in senders]
            while head < end:
                holders = [rank for rank, span in enumerate(spans) if head in span]
                sender = holders[receiver % len(holders)]  # several hold a repeated head, and take turns
                stop = min(end, spans[sender].stop)
                parts[sender, receiver].append((pool_index, range(head, stop)))
                head = stop
    return dict(parts)
