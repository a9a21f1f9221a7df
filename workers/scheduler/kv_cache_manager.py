"""Gives sequences their KV blocks: cached prefixes, room to grow, and what a sliding window no longer needs."""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from ..core.block_hasher import BlockHasher
from .block_pool import BlockPool
from .sequence import Sequence


class KVCacheManager:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        window: int,
        prefix_caching: bool,
        pinned: Iterable[tuple[int, ...]] = (),
    ) -> None:
        """The whole blocks of `pinned` prompts stay cached once computed, and every namespace shares them."""
        self.pool = pool
        self.block_hasher = BlockHasher.pinning(pinned, block_size)
        self._size = block_size
        self._window = window
        self._caching = prefix_caching
        self._pinned = self.block_hasher.pinned
        self._leaving: deque[list[int]] = deque()  # for each step in flight, the blocks that it is the last to touch

    def step_launched(self) -> None:
        self._leaving.append([])

    def step_ended(self) -> None:
        self.pool.release(self._leaving.popleft())

    def clear(self) -> None:
        self._leaving.clear()
        self.pool.clear()

    @property
    def block_size(self) -> int:
        return self._size

    @property
    def unpinned_blocks(self) -> int:
        return self.pool.total - len(self._pinned)

    def longest_sequence(self, max_model_len: int) -> int:
        if self._window and self._window_blocks <= self.unpinned_blocks:
            return max_model_len
        return min(max_model_len, self.unpinned_blocks * self._size)

    def admit(self, sequence: Sequence, spare: int) -> bool:
        """Take its cached prefix, and blocks for its other known tokens, if that leaves `spare` blocks."""
        found = self._cached_prefix(sequence)
        first = self._first_needed(len(found) * self._size)
        shared = [block for block in found[first:] if block is not None]
        wanted = self._blocks_for(len(sequence.tokens)) - first
        new = min(wanted, self._window_blocks if self._window else wanted) - len(shared)
        if new + sum(not self.pool.holders(block) for block in shared) + spare > self.pool.available:
            return False
        for block in shared:
            self.pool.share(block)
        sequence.blocks = [0] * first + shared + [self.pool.allocate() for _ in range(new)]
        sequence.first_block = first
        sequence.published = len(found)
        sequence.num_computed_tokens = len(found) * self._size
        sequence.drafted = (first + len(list(takewhile(self.pool.drafted.__contains__, shared)))) * self._size
        without_states = [index for index, block in enumerate(shared, first) if block not in self.pool.with_states]
        sequence.first_state_block = max(without_states, default=-1) + 1
        return True

    def can_fork(self, parent: Sequence, length: int) -> bool:
        return parent.first_block <= self._first_needed(length)

    def fork(self, child: Sequence, parent: Sequence, length: int) -> None:
        """The child shares the KV of the parent's first tokens. It must call `unshare` before it runs."""
        first = self._first_needed(length)
        full = length // self._size
        child.blocks = [0] * first + parent.blocks[first : self._blocks_for(length)]
        for block in child.blocks[first:]:
            self.pool.share(block)
        child.first_block = first
        child.published = full
        child.hashes = parent.hashes[:full]
        child.num_computed_tokens = length
        child.drafted = min(parent.drafted, length)
        child.first_state_block = parent.first_state_block

    def unshare(self, sequence: Sequence) -> tuple[int, int] | None:
        """Gives it a block of its own for its next token, of which one must be free. Returns the copy that takes."""
        if sequence.num_computed_tokens % self._size and self.pool.holders(shared := sequence.blocks[-1]) > 1:
            sequence.blocks[-1] = self.pool.allocate()
            self.pool.release([shared])
            return shared, sequence.blocks[-1]
        self.reserve(sequence, 1)
        return None

    def reserve(self, sequence: Sequence, rows: int) -> int:
        """Make room for up to `rows` tokens after all that the steps in flight may leave, and return how many fit."""
        start = sequence.num_computed_tokens + sequence.launched + sequence.slack
        if (missing := start + rows - len(sequence.blocks) * self._size) <= 0:
            return rows
        sequence.blocks += [self.pool.allocate() for _ in range(min(self._blocks_for(missing), self.pool.available))]
        return min(rows, len(sequence.blocks) * self._size - start)

    def note_drafted(self, sequence: Sequence, start: int, end: int) -> None:
        """The model drafter reads these tokens. Sequences that share a block write the same KV to it."""
        sequence.drafted = end
        self.pool.drafted.update(sequence.blocks[max(start // self._size, sequence.first_block) : end // self._size])

    def settle(self, sequence: Sequence) -> None:
        """After a step: cache the blocks that it filled, and free those of rejected drafts and behind the window."""
        full = sequence.num_computed_tokens // self._size
        if sequence.published < full and (self._caching or sequence.internal):
            for index in range(sequence.published, full):
                digest = self._hash(sequence, index)
                self.pool.publish(sequence.blocks[index], digest, pin=digest in self._pinned)
            if sequence.need_hidden_states:
                self.pool.with_states.update(sequence.blocks[sequence.published : full])
            sequence.published = full
        if len(sequence.blocks) > full + 1 and not sequence.launched:
            end = self._blocks_for(len(sequence.tokens))
            self.pool.release(sequence.blocks[end:])
            del sequence.blocks[end:]
            sequence.sent_blocks = min(sequence.sent_blocks, end)
        if self._window and (first := self._first_needed(sequence.num_computed_tokens)) > sequence.first_block:
            self._free(sequence, sequence.blocks[sequence.first_block : first])
            sequence.first_block = first

    def release(self, sequence: Sequence) -> None:
        self._free(sequence, sequence.blocks[sequence.first_block :])
        sequence.blocks = []
        sequence.first_block = sequence.published = sequence.num_computed_tokens = sequence.drafted = 0

    def _free(self, sequence: Sequence, blocks: list[int]) -> None:
        if sequence.launched:
            self._leaving[-1] += blocks
        else:
            self.pool.release(blocks)

    def _cached_prefix(self, sequence: Sequence) -> list[int | None]:
        """The longest usable run of blocks. Under a window, those that nothing will look at may be missing."""
        found: list[int | None] = []
        usable = after_gap = 0
        # The last token is always computed, for its logits.
        reusable = len(sequence.tokens) - 1 - sequence.unscored
        for index in range(reusable // self._size if self._caching or self._pinned else 0):
            found.append(self.pool.find(self._hash(sequence, index)))
            if found[-1] is None:
                after_gap = index + 1
                if not self._window:
                    break
            elif after_gap <= self._first_needed((index + 1) * self._size):
                usable = index + 1
        return found[:usable]

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        self.block_hasher.extend(sequence.hashes, sequence.tokens, sequence.request, index + 1)
        return sequence.hashes[index]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._size)

    def _first_needed(self, position: int) -> int:
        return max(0, position + 1 - self._window) // self._size if self._window else 0

    @property
    def _window_blocks(self) -> int:
        return self._blocks_for(self._window) + 1
