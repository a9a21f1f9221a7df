"""The blocks of a mixed model's sliding-window layers, which have a pool and a block table of their own.

The pool holds all that the running sequences can need (`num_window_blocks`), so admission and preemption look only at
the main pool. Blocks are freed at once, even with a step in flight: whoever gets one next writes to it in a later step.
"""

from collections.abc import Container

from ..core.draft_tree import MAX_NODES
from ..core.scheduler_output import BatchLimits, SchedulerOutput
from .block_pool import BlockPool
from .sequence import Sequence, WindowTable


def num_window_blocks(window: int, block_size: int, limits: BatchLimits, num_pinned_blocks: int) -> int:
    """The most that can be held at once, with two steps in flight."""
    num_partial_blocks = 3  # at either end of a sequence's window, and the one that a fork is yet to copy
    per_sequence = -(-(window + 2 * MAX_NODES) // block_size) + num_partial_blocks
    return limits.max_num_seqs * per_sequence + -(-2 * limits.rows // block_size) + num_pinned_blocks


class SlidingWindowManager:
    def __init__(self, pool: BlockPool, block_size: int, window: int) -> None:
        self.pool = pool
        self._block_size = block_size
        self._window = window

    def num_usable_blocks(self, block_hashes: list[bytes]) -> int:
        """The longest prefix of these whose last window is cached."""
        num_usable = 0
        run_start = 0  # of the blocks since the last miss
        for index, block_hash in enumerate(block_hashes):
            if self.pool.find(block_hash) is None:
                run_start = index + 1
            elif run_start <= self._first_live_block((index + 1) * self._block_size):
                num_usable = index + 1
        return num_usable

    def allocate(self, sequence: Sequence, num_cached_blocks: int, num_common_blocks: int) -> None:
        """Takes the window of its cached prefix. The main pool's own hit had `num_common_blocks`."""
        first_block = self._first_live_block(num_cached_blocks * self._block_size)
        found = map(self.pool.find, sequence.kv.block_hashes[first_block:num_cached_blocks])
        shared = [block for block in found if block is not None]
        sequence.kv.window = self._share(shared, first_block, num_common_blocks)

    def can_fork(self, parent: Sequence, num_tokens: int) -> bool:
        return parent.kv.window.first_block <= self._first_live_block(num_tokens)

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> None:
        first_block = self._first_live_block(num_tokens)
        shared = parent.kv.window.blocks[first_block : self._num_blocks_for(num_tokens)]
        child.kv.window = self._share(shared, first_block, parent.kv.window.num_common_blocks)

    def unshare(self, sequence: Sequence) -> None:
        table = sequence.kv.window
        if sequence.num_computed_tokens % self._block_size and self.pool.ref_count(table.blocks[-1]) > 1:
            table.copy_source = table.blocks[-1]
            table.blocks[-1] = self.pool.allocate()

    def schedule(self, sequence: Sequence, num_tokens: int, output: SchedulerOutput) -> None:
        """Gives it slots for its first `num_tokens`, and tells the device what has changed."""
        table = sequence.kv.window
        if table.copy_source is not None:
            output.window_copies.append((table.copy_source, table.blocks[-1]))
            self._release_copy_source(table)
        self._grow(table, num_tokens)
        places = range(max(table.num_device_blocks, table.first_block), len(table.blocks))
        output.new_window_blocks.extend((sequence.req_index, place, table.blocks[place]) for place in places)
        table.num_device_blocks = len(table.blocks)

    def allocate_loaded(self, sequence: Sequence, num_tokens: int) -> list[int]:
        """Blocks for the end of the KV that another replica has sent, up to `num_tokens`. The rest is not needed."""
        table = sequence.kv.window
        self.trim(sequence, num_tokens)
        table.blocks += [0] * (table.first_block - len(table.blocks))
        first_new_block = len(table.blocks)
        self._grow(table, num_tokens)
        return table.blocks[first_new_block:]

    def cache(self, sequence: Sequence, start: int, end: int, pinned_hashes: Container[bytes]) -> None:
        table = sequence.kv.window
        for index in range(max(start, table.first_block), end):
            block_hash = sequence.kv.block_hashes[index]
            self.pool.cache(table.blocks[index], block_hash, pin=block_hash in pinned_hashes)

    def trim(self, sequence: Sequence, num_computed_tokens: int) -> None:
        """Frees what is behind the last computed token's window. A sibling may fork from just before that token."""
        table = sequence.kv.window
        first_block = self._first_live_block(num_computed_tokens - 1)
        for index in range(table.first_block, min(first_block, len(table.blocks))):
            self.pool.release([table.blocks[index]], evict_first=not self._may_be_hit(sequence, index))
        table.first_block = max(table.first_block, first_block)

    def free(self, sequence: Sequence) -> None:
        table = sequence.kv.window
        self._release_copy_source(table)
        self.pool.release(table.blocks[table.first_block :])

    def _may_be_hit(self, sequence: Sequence, index: int) -> bool:
        """Later prompts tend to part from this one where it parted from an earlier one, or where it ends.

        Were all blocks kept alike, one long sequence would push every other's last window out of the cache.
        """
        num_prompt_blocks = (len(sequence.request.prompt) - 1) // self._block_size
        ends = (sequence.kv.window.num_common_blocks, num_prompt_blocks)
        return any(self._first_live_block(end * self._block_size) <= index < end for end in ends)

    def _share(self, blocks: list[int], first_block: int, num_common_blocks: int) -> WindowTable:
        for block in blocks:
            self.pool.share(block)
        return WindowTable([0] * first_block + blocks, first_block, num_common_blocks=num_common_blocks)

    def _grow(self, table: WindowTable, num_tokens: int) -> None:
        table.blocks += [self.pool.allocate() for _ in range(len(table.blocks), self._num_blocks_for(num_tokens))]

    def _release_copy_source(self, table: WindowTable) -> None:
        if table.copy_source is not None:
            self.pool.release([table.copy_source])
            table.copy_source = None

    def _num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self._block_size)

    def _first_live_block(self, position: int) -> int:
        """The first that the token at this position attends to."""
        return max(0, position + 1 - self._window) // self._block_size
