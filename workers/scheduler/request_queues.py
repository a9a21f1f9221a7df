"""Which sequences have a seat and blocks, and which wait for them."""

import bisect
import hashlib
from operator import attrgetter

from ..core.mrope import final_shift
from ..core.outputs import PromptScores
from ..core.request import Request
from ..core.scheduler_output import BatchLimits, NewRequestData
from .kv_cache_manager import KVCacheManager
from .lora_slots import LoRASlots
from .sequence import Sequence

_by_rank = attrgetter("rank")


class RequestQueues:
    def __init__(self, kv_cache_manager: KVCacheManager, limits: BatchLimits) -> None:
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._kv_cache_manager = kv_cache_manager
        self._step_tokens = limits.rows
        self._free_req_indices = list(reversed(range(limits.max_num_seqs)))
        self._adapters = LoRASlots(limits.adapters)
        self._new_reqs: dict[Sequence, NewRequestData] = {}

    @property
    def may_preempt(self) -> bool:
        if self.waiting and self.running and self.waiting[0].request.priority < self.running[-1].request.priority:
            return True
        return self._kv_cache_manager.pool.available < len(self.running)

    @property
    def backlog_tokens(self) -> int:
        prefilling = [pending for one in self.running if (pending := one.pending) > 1 and not one.parked]
        return sum(prefilling) + sum([len(one.tokens) for one in self.waiting if one.awaits_from is None])

    def enqueue(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=_by_rank)

    def remove(self, sequence: Sequence) -> None:
        """From wherever it is, if it is anywhere."""
        if sequence.req_index >= 0:
            self.running.remove(sequence)
            self._kv_cache_manager.release(sequence)
            self._new_reqs.pop(sequence, None)
            self._free_req_indices.append(sequence.req_index)
            sequence.req_index = -1
            sequence.parked = False
            sequence.stalled = False
            sequence.awaits_from = None
        elif self.waiting[(at := bisect.bisect_left(self.waiting, sequence.rank, key=_by_rank)) : at + 1] == [sequence]:
            del self.waiting[at]

    def preempt(self, sequence: Sequence) -> None:
        assert not sequence.launched, "a sequence in flight cannot be preempted"
        has_work = sequence.pending > 0  # a beam that only waits for the others has none
        self.remove(sequence)
        if has_work:
            self.enqueue(sequence)
        sequence.metrics.preemptions += 1
        self.preemptions += 1

    def make_room(self) -> None:
        """Every running sequence gets room for one more token, at the cost of those that rank last."""
        for sequence in self.running:  # which shrinks from its end
            while sequence.req_index >= 0 and not sequence.parked and not self._kv_cache_manager.reserve(sequence, 1):
                self.preempt(self.running[-1])

    def admit(self) -> None:
        """Admit only what this step has tokens for: a later one may find more of its prefix cached."""
        at = 0
        slots_are_awaited = False
        while at < len(self.waiting):
            sequence = self.waiting[at]
            relative = self._relative_of(self.waiting[at])
            if relative and (relative.parked or relative.stalled):  # the others need not wait with it
                at += 1
            elif (
                (adapter := sequence.request.adapter)
                and not relative
                and (slots_are_awaited or not self._adapters.can_take(adapter, self.running))
            ):
                # only the base model's requests pass, so a slot will come free
                at = at + 1
                slots_are_awaited = True
            elif self._free_req_indices and self._should_wait(sequence, relative):
                return
            elif self._free_req_indices and self._take_blocks(sequence, relative):
                del self.waiting[at]
            elif self.running and self.running[-1].request.priority > sequence.request.priority:
                self.preempt(self.running[-1])
            elif idle_beam := self.last_idle_beam():
                self.preempt(idle_beam)
            else:
                return

    def last_idle_beam(self) -> Sequence | None:
        """One that only waits for the others of its search, and may hold the very seat or blocks that they need."""
        idle = (one for one in reversed(self.running) if one.request.beams and not (one.pending or one.launched))
        return next(idle, None)

    def park(self, sequence: Sequence) -> None:
        sequence.parked = True

    def unpark(self, sequence: Sequence) -> None:
        """It goes on from the tokens and the KV that it has by now."""
        if sequence.parked:
            self._describe(sequence, None)
        sequence.parked = False
        sequence.awaits_from = None

    def branch(self, parents: list[Sequence], children: list[tuple[Sequence, Sequence]]) -> None:
        """Each child, given with its parent, has one token more. The parents leave."""
        for child, parent in children:
            if parent.req_index >= 0:
                self._kv_cache_manager.fork(child, parent, parent.num_computed_tokens)
        for parent in parents:
            self.remove(parent)
        for child, _ in children:
            if child.num_computed_tokens and self._free_req_indices and self._kv_cache_manager.pool.available:
                self._start_running(child, self._kv_cache_manager.unshare(child))
            else:
                self._kv_cache_manager.release(child)
                self.enqueue(child)

    def shares_its_prefill(self, sequence: Sequence) -> bool:
        """If so it stops before the prompt's last token, which every sample computes for itself."""
        return bool(self.waiting) and self._relative_of(self.waiting[0]) is sequence

    def take_new_reqs(self) -> list[NewRequestData]:
        new_reqs = list(self._new_reqs.values())
        self._new_reqs = {}
        return new_reqs

    def _relative_of(self, sequence: Sequence) -> Sequence | None:
        """A running sample of the same prompt, whose KV for it this one can take."""
        if not sequence.request.parent_id or sequence.has_output:
            return None
        for other in self.running:
            if other.request.parent_id == sequence.request.parent_id and not other.request.reply:
                return other if self._kv_cache_manager.can_fork(other, len(sequence.tokens) - 1) else None
        return None

    def _should_wait(self, sequence: Sequence, relative: Sequence | None) -> bool:
        if self.running and self.running[0].internal and not sequence.internal:
            return True
        if relative and relative.num_computed_tokens < len(sequence.tokens) - 1:
            return True
        if relative and (new_req := self._new_reqs.get(relative)) and new_req.copy:
            return True
        active = (one for one in self.running if not (one.parked or one.stalled))
        ahead = (one for one in active if one.rank < sequence.rank or one.pending == 1)
        return sum(one.pending for one in ahead) >= self._step_tokens

    def _take_blocks(self, sequence: Sequence, relative: Sequence | None) -> bool:
        """A spare block for each running sequence keeps a newcomer from being pushed out again at once."""
        kv_cache_manager = self._kv_cache_manager
        spare = len(self.running)
        copy = None
        if relative is None:
            if not kv_cache_manager.admit(sequence, spare):
                return False
        elif kv_cache_manager.pool.available <= spare:
            return False
        else:
            kv_cache_manager.fork(sequence, relative, len(sequence.tokens) - 1)
            copy = kv_cache_manager.unshare(sequence)
            sequence.scored = relative.scored
            sequence.scores = relative.scores and PromptScores(list(relative.scores.logprobs))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = relative.cached_tokens if relative else sequence.num_computed_tokens
        missing = 0 if relative else len(sequence.request.prompt) - sequence.num_computed_tokens
        sequence.parked = sequence.awaits_from is not None and missing >= max(1, sequence.awaits_from)
        sequence.awaits_from = sequence.awaits_from if sequence.parked else None
        self._start_running(sequence, copy)
        return True

    def _start_running(self, sequence: Sequence, copy: tuple[int, int] | None) -> None:
        sequence.req_index = self._free_req_indices.pop()
        bisect.insort(self.running, sequence, key=_by_rank)
        self._describe(sequence, copy)

    def _describe(self, sequence: Sequence, copy: tuple[int, int] | None) -> None:
        """To the device, with the next step."""
        request = sequence.request
        sequence.sent_blocks = len(sequence.blocks)
        memory = _memory_of(request)
        adapter = self._adapters.take(request.adapter, self.running) if request.adapter else None
        self._new_reqs[sequence] = NewRequestData(
            sequence.req_index,
            request.sampling,
            [*sequence.tokens],
            sequence.num_computed_tokens,
            [*sequence.blocks],
            memory,
            copy,
            final_shift(request.images),
            adapter,
            need_hidden_states=sequence.need_hidden_states,
        )


def _memory_of(request: Request) -> int:
    """Whose entries in token recycling's table the request reads and writes. With 0 it has none."""
    if request.max_drafts == 0:
        return 0
    owner = request.cache_namespace if request.remembers_replies else request.id.encode()
    return int.from_bytes(hashlib.blake2b(owner, digest_size=7).digest()) | 1
