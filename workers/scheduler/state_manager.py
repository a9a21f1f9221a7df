"""The slots for a hybrid model's recurrent states: one for each running sequence, and checkpoints in the others.

Cached KV is of no use without the state at the same length. A state is as large as the KV of a thousand tokens or more,
so it is cached only where a later prompt is likely to part from this one, under the hash of the block that ends there.
Slots are freed at once, even with a step in flight: whoever gets one next writes to it in a later step.
"""

from collections.abc import Container

from ..core.scheduler_output import SchedulerOutput
from .block_pool import BlockPool
from .sequence import Sequence, StateSlots

_REWRITTEN_TOKENS = 8  # at the end of a prompt: a chat template may open the reply otherwise once that is history
_INTERVAL = 256  # tokens, and a multiple of every block size
_MIN_SHARED_TOKENS = 32  # that a checkpoint must save where two prompts part


class StateManager:
    def __init__(self, pool: BlockPool, block_size: int, prefix_caching: bool) -> None:
        self.pool = pool
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self._copies: list[tuple[int, int]] = []  # the next step begins with them, in this order

    def clear(self) -> None:
        self.pool.clear()
        self._copies = []

    def num_usable_blocks(self, block_hashes: list[bytes]) -> int:
        """The longest prefix of these that ends in a checkpoint."""
        counts = range(len(block_hashes), 0, -1)
        return next((count for count in counts if self.pool.find(block_hashes[count - 1]) is not None), 0)

    def allocate(self, sequence: Sequence, num_cached_blocks: int, num_common_blocks: int) -> None:
        """Gives it a slot, with the state after its cached prefix. The KV's own hit had `num_common_blocks`."""
        checkpoint = self.pool.find(sequence.kv.block_hashes[num_cached_blocks - 1]) if num_cached_blocks else None
        if checkpoint is not None:
            self.pool.touch(checkpoint)
        slot = self.pool.allocate()  # the checkpoint's own, if there is no other
        if checkpoint not in (None, slot):
            self._copies.append((checkpoint, slot))
        is_junction = (num_common_blocks - num_cached_blocks) * self._block_size >= _MIN_SHARED_TOKENS
        sequence.kv.state = StateSlots(slot, junction=num_common_blocks if is_junction else 0)

    def can_fork(self, parent: Sequence, num_tokens: int) -> bool:
        """A state cannot go back. A sibling that comes too late starts from the prompt's checkpoint."""
        return parent.num_computed_tokens + parent.in_flight.num_scheduled <= num_tokens

    def fork(self, child: Sequence, parent: Sequence) -> None:
        slot = parent.kv.state.slot
        assert slot is not None
        self.pool.share(slot)
        child.kv.state = StateSlots(slot, reply_checkpoint=parent.kv.state.reply_checkpoint)

    def can_unshare(self, sequence: Sequence) -> bool:
        slot = sequence.kv.state.slot
        return bool(self.pool.available) or (slot is not None and self.pool.ref_count(slot) == 1)

    def unshare(self, sequence: Sequence) -> None:
        """The last of those that share a state keeps it, so most beams copy none."""
        state = sequence.kv.state
        if state.slot is not None and self.pool.ref_count(state.slot) > 1:
            shared = state.slot
            state.slot = self.pool.allocate()
            self._copies.append((shared, state.slot))
            self.pool.release([shared])

    def take_copies(self) -> list[tuple[int, int]]:
        copies = self._copies
        self._copies = []
        return copies

    def schedule(self, sequence: Sequence, num_tokens: int, output: SchedulerOutput) -> None:
        """Has the device write checkpoints as it passes them. The step may compute up to `num_tokens`."""
        state = sequence.kv.state
        first = max(state.num_planned_blocks, sequence.num_computed_tokens // self._block_size)
        for index in range(first, num_tokens // self._block_size):
            state.num_planned_blocks = index + 1
            if self._wants_checkpoint(sequence, index + 1) and self.pool.available:
                state.checkpoints[index] = self.pool.allocate()
                output.new_checkpoints.append((sequence.req_index, index, state.checkpoints[index]))

    def cache(self, sequence: Sequence, num_full_blocks: int, pinned_hashes: Container[bytes]) -> None:
        """Only as far as the host has committed: the device may have gone on past a stop."""
        state = sequence.kv.state
        for index in [index for index in state.checkpoints if index < num_full_blocks]:
            slot = state.checkpoints.pop(index)
            block_hash = sequence.kv.block_hashes[index]
            self.pool.cache(slot, block_hash, pin=sequence.is_internal and block_hash in pinned_hashes)
            self.pool.release([slot])
            if (index + 1) * self._block_size > len(sequence.request.prompt):
                if (outdated := self.pool.find(state.reply_checkpoint)) is not None:
                    self.pool.touch(outdated, evict_first=True)
                state.reply_checkpoint = block_hash

    def free(self, sequence: Sequence) -> None:
        state = sequence.kv.state
        if state.slot is not None:
            self.pool.release([state.slot, *state.checkpoints.values()])

    def _wants_checkpoint(self, sequence: Sequence, num_blocks: int) -> bool:
        num_prompt_tokens = len(sequence.request.prompt)
        if sequence.is_internal:
            return num_blocks == num_prompt_tokens // self._block_size
        if not self._prefix_caching:
            return False
        if num_blocks in (sequence.kv.state.junction, (num_prompt_tokens - _REWRITTEN_TOKENS) // self._block_size):
            return True
        num_tokens = num_blocks * self._block_size
        return num_tokens % _INTERVAL == 0 and num_tokens + _INTERVAL > len(sequence.tokens)
