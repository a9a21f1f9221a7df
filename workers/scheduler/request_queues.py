"""Which sequences have a request index and blocks, and which wait for them: admission and preemption."""

import bisect
import hashlib
from collections.abc import Callable
from operator import attrgetter

from ..core.mrope import final_shift
from ..core.outputs import PromptScores
from ..core.request import Adapter, Request
from ..core.scheduler_output import BatchLimits, NewRequestData
from .kv_cache_manager import BlockCopy, KVCacheManager
from .lora_slots import LoRASlots
from .sequence import IN_KV_TRANSFER, Sequence, SequenceStatus

_sort_key = attrgetter("sort_key")


class RequestQueues:
    """Both queues are sorted, with the most urgent sequence first. Siblings are samples of one prompt."""

    def __init__(
        self, kv_cache_manager: KVCacheManager, limits: BatchLimits, adapter_is_read: Callable[[Adapter], bool]
    ) -> None:
        self._adapter_is_read = adapter_is_read
        self._kv_cache_manager = kv_cache_manager
        self._limits = limits
        self.clear()

    def clear(self) -> None:
        self.running: list[Sequence] = []
        self.waiting: list[Sequence] = []
        self.num_preemptions = 0
        self._free_req_indices = list(reversed(range(self._limits.max_num_seqs)))
        self._lora_slots = LoRASlots(self._limits.adapters)
        self.adapter_to_read: Adapter | None = None
        self._new_reqs: dict[Sequence, NewRequestData] = {}

    @property
    def may_preempt(self) -> bool:
        if self.waiting and self._can_displace(self.waiting[0]):
            return True
        return self._kv_cache_manager.pool.available < len(self.running)

    @property
    def must_fork_now(self) -> bool:
        """Whether the next to be admitted would miss its sibling's recurrent state if that took another step."""
        if not (self._kv_cache_manager.state_manager and self.waiting):
            return False
        sibling = self._running_sibling(self.waiting[0])
        return sibling is not None and sibling.num_pending_tokens == 1

    @property
    def num_backlog_tokens(self) -> int:
        """Of the prefills that this replica has yet to compute."""
        running = [
            num_tokens
            for sequence in self.running
            if (num_tokens := sequence.num_pending_tokens) > 1 and sequence.status not in IN_KV_TRANSFER
        ]
        waiting = [len(sequence.tokens) for sequence in self.waiting if not sequence.remote_kv.is_expected]
        return sum(running) + sum(waiting)

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_sort_key)

    def remove(self, sequence: Sequence) -> None:
        """From whichever queue it is in, if any."""
        if not sequence.is_admitted:
            index = bisect.bisect_left(self.waiting, sequence.sort_key, key=_sort_key)
            if index < len(self.waiting) and self.waiting[index] is sequence:
                del self.waiting[index]
            return
        self.running.remove(sequence)
        self._kv_cache_manager.free(sequence)
        self._new_reqs.pop(sequence, None)
        self._free_req_indices.append(sequence.req_index)
        sequence.req_index = -1
        sequence.status = SequenceStatus.WAITING
        sequence.remote_kv.min_tokens = None

    def preempt(self, sequence: Sequence) -> None:
        assert not sequence.in_flight.num_scheduled, "a sequence in flight cannot be preempted"
        has_work = sequence.num_pending_tokens > 0  # a beam that only waits for the others has none
        self.remove(sequence)
        if has_work:
            self.enqueue(sequence)
        sequence.metrics.preemptions += 1
        self.num_preemptions += 1

    def make_room(self) -> None:
        """Every running sequence gets a slot for one more token, at the cost of the least urgent."""
        for sequence in self.running:  # which shrinks from its end
            while sequence.status not in IN_KV_TRANSFER and not self._kv_cache_manager.reserve(sequence, 1):
                self.preempt(self.running[-1])
                if not sequence.is_admitted:
                    return

    def admit(self) -> None:
        """Admits only what this step has tokens for: a later one may find more of a prefix cached."""
        index = 0
        adapters_wait = False
        is_streaming = any(sequence.has_output for sequence in self.running) if self._limits.adapters else False
        self.adapter_to_read = None
        while index < len(self.waiting):
            sequence = self.waiting[index]
            sibling = self._running_sibling(sequence)
            if sibling and sibling.status is not SequenceStatus.RUNNING:  # the others need not wait with it
                index += 1
                continue
            adapter = sequence.request.adapter
            if adapter and not sibling:
                # From then on only the base model's requests pass, so a slot will come free.
                adapters_wait = adapters_wait or not self._can_load(adapter, is_streaming)
                if adapters_wait:
                    index += 1
                    continue
            if self._free_req_indices:
                if self._should_wait(sequence, sibling):
                    return
                if self._try_admit(sequence, sibling):
                    del self.waiting[index]
                    continue
            victim = self.running[-1] if self._can_displace(sequence) else self.last_idle_beam()
            if victim is None:
                return
            self.preempt(victim)

    def _can_load(self, adapter: Adapter, is_streaming: bool) -> bool:
        """With no stream to hold up, the step itself may read the files."""
        if is_streaming and not (self._lora_slots.holds(adapter) or self._adapter_is_read(adapter)):
            self.adapter_to_read = adapter
            return False
        return self._lora_slots.can_take(adapter, self.running)

    def last_idle_beam(self) -> Sequence | None:
        """A beam that only waits for the others of its search, and may hold the very blocks that they need."""
        for sequence in reversed(self.running):
            if sequence.request.beams and not (sequence.num_pending_tokens or sequence.in_flight.num_scheduled):
                return sequence
        return None

    def expect_no_remote_kv(self, sequence: Sequence) -> None:
        """It goes on from the tokens and the KV that it has by now."""
        sequence.remote_kv.min_tokens = None
        if sequence.kv.state.lags:  # it starts again from a checkpoint
            self.remove(sequence)
            self.enqueue(sequence)
        elif sequence.status is SequenceStatus.WAITING_FOR_REMOTE_KV:
            sequence.status = SequenceStatus.RUNNING
            self._add_new_req(sequence, copy=None)

    def branch(self, parents: list[Sequence], children: list[tuple[Sequence, Sequence]]) -> None:
        """Replaces beams by their children. Each is given with its parent, and has one token more."""
        kv_cache_manager = self._kv_cache_manager
        for child, parent in children:
            if parent.is_admitted:
                kv_cache_manager.fork(child, parent, parent.num_computed_tokens)
        for parent in parents:
            self.remove(parent)
        for child, _ in children:
            if child.num_computed_tokens and self._free_req_indices and kv_cache_manager.can_unshare(child):
                self._start_running(child, kv_cache_manager.unshare(child))
            else:
                kv_cache_manager.free(child)
                self.enqueue(child)

    def has_waiting_sibling(self, sequence: Sequence) -> bool:
        """Whether the next to be admitted will fork from it."""
        return bool(self.waiting) and self._running_sibling(self.waiting[0]) is sequence

    def take_new_reqs(self) -> list[NewRequestData]:
        new_reqs = list(self._new_reqs.values())
        self._new_reqs = {}
        return new_reqs

    def _can_displace(self, sequence: Sequence) -> bool:
        return bool(self.running) and sequence.request.priority < self.running[-1].request.priority

    def _running_sibling(self, sequence: Sequence) -> Sequence | None:
        """One whose KV for the prompt this sequence can share."""
        parent_id = sequence.request.parent_id
        if not parent_id or sequence.has_output:
            return None
        for other in self.running:
            if other.request.parent_id == parent_id and not other.request.reply:
                return other if self._kv_cache_manager.can_fork(other, len(sequence.tokens) - 1) else None
        return None

    def _should_wait(self, sequence: Sequence, sibling: Sequence | None) -> bool:
        if self.running and self.running[0].is_internal and not sequence.is_internal:  # for the pinned prompts
            return True
        if sibling:
            if sibling.num_computed_tokens < len(sequence.tokens) - 1:
                return True
            new_req = self._new_reqs.get(sibling)
            if new_req and new_req.copy:  # its last block is yet to be filled
                return True
        num_tokens_ahead = sum(
            other.num_pending_tokens
            for other in self.running
            if other.status is SequenceStatus.RUNNING
            and (other.sort_key < sequence.sort_key or other.num_pending_tokens == 1)
        )
        return num_tokens_ahead >= self._limits.rows

    def _try_admit(self, sequence: Sequence, sibling: Sequence | None) -> bool:
        # A spare block for each running sequence keeps a newcomer from being preempted again at once.
        num_spare_blocks = len(self.running)
        if sibling:
            if self._kv_cache_manager.pool.available <= num_spare_blocks:
                return False
            if not self._kv_cache_manager.has_free_state_slot:
                return False
            self._admit_fork(sequence, sibling)
            return True
        if not self._kv_cache_manager.allocate(sequence, num_spare_blocks):
            return False
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        self._start_running(sequence, copy=None)
        num_missing_tokens = len(sequence.request.prompt) - sequence.num_computed_tokens
        min_remote_tokens = sequence.remote_kv.min_tokens
        if min_remote_tokens is not None and num_missing_tokens >= max(1, min_remote_tokens):
            sequence.status = SequenceStatus.WAITING_FOR_REMOTE_KV
        else:
            sequence.remote_kv.min_tokens = None
        return True

    def _admit_fork(self, sequence: Sequence, sibling: Sequence) -> None:
        self._kv_cache_manager.fork(sequence, sibling, len(sequence.tokens) - 1)
        sequence.num_scored_tokens = sibling.num_scored_tokens
        sequence.scores = sibling.scores and PromptScores(list(sibling.scores.logprobs))
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sibling.num_cached_tokens
        sequence.remote_kv.min_tokens = None
        self._start_running(sequence, self._kv_cache_manager.unshare(sequence))

    def _start_running(self, sequence: Sequence, copy: BlockCopy | None) -> None:
        sequence.status = SequenceStatus.RUNNING
        sequence.req_index = self._free_req_indices.pop()
        bisect.insort(self.running, sequence, key=_sort_key)
        self._add_new_req(sequence, copy)

    def _add_new_req(self, sequence: Sequence, copy: BlockCopy | None) -> None:
        """The next step writes the sequence's whole row on the device."""
        request = sequence.request
        sequence.kv.num_device_blocks = len(sequence.kv.blocks)
        self._new_reqs[sequence] = NewRequestData(
            req_index=sequence.req_index,
            sampling=request.sampling,
            tokens=list(sequence.tokens),
            num_computed_tokens=sequence.num_computed_tokens,
            blocks=list(sequence.kv.blocks),
            recycling_key=_recycling_key(request),
            copy=copy,
            rope_shift=final_shift(request.images),
            adapter=self._lora_slots.take(request.adapter, self.running) if request.adapter else None,
            need_hidden_states=sequence.need_hidden_states,
            state_slot=sequence.kv.state.slot or 0,
        )


def _recycling_key(request: Request) -> int:
    """Whose entries in token recycling's table the request reads and writes. With 0 it has none."""
    if request.max_drafts == 0:
        return 0
    owner = request.cache_namespace if request.remembers_replies else request.id.encode()
    return int.from_bytes(hashlib.blake2b(owner, digest_size=7).digest()) | 1
