"""Gives sequences their KV blocks: cached prefixes, room to grow, and what a sliding window no longer needs."""

from collections import deque
from collections.abc import Callable, Iterable
from itertools import takewhile

from ..core.block_hasher import BlockHasher, checkpoint_name, short_name
from .block_pool import BlockPool
from .sequence import BlockTable, Sequence
from .state_manager import StateManager
from .window_manager import SlidingWindowManager

BlockCopy = tuple[int, int]
"""A shared block, and the block that the device is to copy it to."""


class KVCacheManager:
    def __init__(
        self,
        pool: BlockPool,
        block_size: int,
        window: int,
        prefix_caching: bool,
        pinned: Iterable[tuple[int, ...]] = (),
        window_manager: SlidingWindowManager | None = None,
        state_manager: StateManager | None = None,
    ) -> None:
        """The whole blocks of `pinned` prompts stay cached once computed, and every namespace shares them.

        `window` is for a model whose layers all have one, and `window_manager` for one that has full layers too.
        `state_manager` is for one that has recurrent layers.
        """
        self.pool = pool
        self.window_manager = window_manager
        self.state_manager = state_manager
        self.block_size = block_size
        self.block_hasher = BlockHasher.pinning(pinned, block_size)
        self._window = window
        self._prefix_caching = prefix_caching
        self._pinned_hashes = self.block_hasher.pinned
        self._deferred_frees: deque[list[int]] = deque()  # for each step in flight, the blocks that it touches last

    def watch(self, on_change: Callable[[int, bool], None]) -> None:
        """It hears the short name of each block or checkpoint that enters the cache or leaves it."""
        self.pool.on_change = lambda digest, cached: on_change(short_name(digest), cached)
        if self.state_manager:
            checkpoints = self.state_manager.pool
            checkpoints.on_change = lambda digest, cached: on_change(checkpoint_name(short_name(digest)), cached)

    def cached_names(self) -> list[int]:
        checkpoints = map(short_name, self.state_manager.pool.hashes if self.state_manager else ())
        return [*map(short_name, self.pool.hashes), *map(checkpoint_name, checkpoints)]

    def on_step_launched(self) -> None:
        self._deferred_frees.append([])

    def on_step_done(self) -> None:
        self.pool.release(self._deferred_frees.popleft())

    def clear(self) -> None:
        self._deferred_frees.clear()
        self.pool.clear()
        if self.window_manager:
            self.window_manager.pool.clear()
        if self.state_manager:
            self.state_manager.clear()

    @property
    def has_free_state_slot(self) -> bool:
        """Or needs none."""
        return self.state_manager is None or self.state_manager.pool.available > 0

    def longest_sequence(self, max_model_len: int) -> int:
        num_unpinned_blocks = self.pool.total - len(self._pinned_hashes)
        if self._window and self._num_window_blocks <= num_unpinned_blocks:
            return max_model_len
        return min(max_model_len, num_unpinned_blocks * self.block_size)

    def allocate(self, sequence: Sequence, num_spare_blocks: int) -> bool:
        """Takes its cached prefix, and blocks for its other known tokens, if that leaves the spare ones free."""
        pool = self.pool
        if not self.has_free_state_slot:
            return False
        prefix = self._find_cached_prefix(sequence)
        num_common_blocks = len(prefix)
        if self.window_manager:
            prefix = prefix[: self.window_manager.num_usable_blocks(sequence.kv.block_hashes[:num_common_blocks])]
        if self.state_manager:
            prefix = prefix[: self.state_manager.num_usable_blocks(sequence.kv.block_hashes[: len(prefix)])]
        num_cached_tokens = len(prefix) * self.block_size
        first_block = self._first_live_block(num_cached_tokens)
        shared = [block for block in prefix[first_block:] if block is not None]
        num_blocks = self._num_blocks_for(len(sequence.tokens)) - first_block
        if self._window:
            num_blocks = min(num_blocks, self._num_window_blocks)
        num_new_blocks = num_blocks - len(shared)
        num_revived_blocks = sum(not pool.ref_count(block) for block in shared)
        if num_new_blocks + num_revived_blocks + num_spare_blocks > pool.available:
            return False

        for block in shared:
            pool.share(block)
        kv = sequence.kv
        kv.blocks = [0] * first_block + shared + [pool.allocate() for _ in range(num_new_blocks)]
        kv.first_block = first_block
        kv.num_cached_blocks = len(prefix)
        with_drafter_kv = list(takewhile(pool.with_drafter_kv.__contains__, shared))
        kv.num_drafter_tokens = (first_block + len(with_drafter_kv)) * self.block_size
        without_states = [index for index, block in enumerate(shared, first_block) if block not in pool.with_states]
        kv.first_state_block = max(without_states, default=-1) + 1
        sequence.num_computed_tokens = num_cached_tokens
        if self.window_manager:
            self.window_manager.allocate(sequence, len(prefix), num_common_blocks)
        if self.state_manager:
            self.state_manager.allocate(sequence, len(prefix), num_common_blocks)
        return True

    def can_fork(self, parent: Sequence, num_tokens: int) -> bool:
        if self.state_manager and not self.state_manager.can_fork(parent, num_tokens):
            return False
        if self.window_manager:
            return self.window_manager.can_fork(parent, num_tokens)
        return parent.kv.first_block <= self._first_live_block(num_tokens)

    def fork(self, child: Sequence, parent: Sequence, num_tokens: int) -> None:
        """The child shares the KV of the parent's first tokens. It needs `unshare` before it runs."""
        first_block = self._first_live_block(num_tokens)
        num_full_blocks = num_tokens // self.block_size
        shared = parent.kv.blocks[first_block : self._num_blocks_for(num_tokens)]
        for block in shared:
            self.pool.share(block)
        child.num_computed_tokens = num_tokens
        child.kv = BlockTable(
            blocks=[0] * first_block + shared,
            block_hashes=parent.kv.block_hashes[:num_full_blocks],
            first_block=first_block,
            first_state_block=parent.kv.first_state_block,
            num_cached_blocks=num_full_blocks,
            num_drafter_tokens=min(parent.kv.num_drafter_tokens, num_tokens),
        )
        if self.window_manager:
            self.window_manager.fork(child, parent, num_tokens)
        if self.state_manager:
            self.state_manager.fork(child, parent)

    def can_unshare(self, sequence: Sequence) -> bool:
        return self.pool.available > 0 and (self.state_manager is None or self.state_manager.can_unshare(sequence))

    def unshare(self, sequence: Sequence) -> BlockCopy | None:
        """Copy on write: gives it a block to itself for its next token."""
        if self.state_manager:
            self.state_manager.unshare(sequence)
        if self.window_manager:
            self.window_manager.unshare(sequence)
        blocks = sequence.kv.blocks
        if sequence.num_computed_tokens % self.block_size and self.pool.ref_count(blocks[-1]) > 1:
            shared = blocks[-1]
            blocks[-1] = self.pool.allocate()
            self.pool.release([shared])
            return shared, blocks[-1]
        self.reserve(sequence, 1)
        return None

    def reserve(self, sequence: Sequence, num_tokens: int) -> int:
        """Makes room for up to `num_tokens` after all that the steps in flight may leave. Returns how many fit."""
        blocks = sequence.kv.blocks
        in_flight = sequence.in_flight
        start = sequence.num_computed_tokens + in_flight.num_scheduled + in_flight.max_accepted
        num_free_slots = len(blocks) * self.block_size - start
        if num_tokens <= num_free_slots:
            return num_tokens
        num_new_blocks = min(self._num_blocks_for(num_tokens - num_free_slots), self.pool.available)
        blocks += [self.pool.allocate() for _ in range(num_new_blocks)]
        return min(num_tokens, num_free_slots + num_new_blocks * self.block_size)

    def record_loaded_kv(self, sequence: Sequence, num_tokens: int) -> list[int]:
        """Its first `num_tokens` get their KV from another replica. Returns `KVImport.window_blocks`."""
        window_blocks = self.window_manager.allocate_loaded(sequence, num_tokens) if self.window_manager else []
        sequence.kv.state.lags = self.state_manager is not None and num_tokens < len(sequence.request.prompt)
        sequence.num_computed_tokens = num_tokens
        self.cache_and_trim(sequence)
        return window_blocks

    def record_drafter_kv(self, sequence: Sequence, start: int, end: int) -> None:
        """The model drafter reads these tokens. Sequences that share a block write the same KV to it."""
        kv = sequence.kv
        kv.num_drafter_tokens = end
        first_block = max(start // self.block_size, kv.first_block)
        self.pool.with_drafter_kv.update(kv.blocks[first_block : end // self.block_size])

    def record_loaded_drafter_kv(self, sequence: Sequence, start: int, end: int) -> None:
        """Another replica's drafter has read these tokens. The one here must still read any gap before them."""
        if end <= start:
            return
        num_drafter_tokens = sequence.kv.num_drafter_tokens
        self.record_drafter_kv(sequence, start, end)
        if num_drafter_tokens < start:
            sequence.kv.num_drafter_tokens = num_drafter_tokens

    def cache_and_trim(self, sequence: Sequence) -> None:
        """After a step: caches the blocks that it filled, and frees those of rejected drafts and behind the window."""
        kv = sequence.kv
        num_full_blocks = sequence.num_computed_tokens // self.block_size
        if kv.num_cached_blocks < num_full_blocks and (self._prefix_caching or sequence.is_internal):
            self._cache_full_blocks(sequence, num_full_blocks)
        if len(kv.blocks) > num_full_blocks + 1 and not sequence.in_flight.num_scheduled:
            num_blocks = self._num_blocks_for(len(sequence.tokens))
            self.pool.release(kv.blocks[num_blocks:])
            del kv.blocks[num_blocks:]
            kv.num_device_blocks = min(kv.num_device_blocks, num_blocks)
        if self._window:
            first_block = self._first_live_block(sequence.num_computed_tokens)
            if first_block > kv.first_block:
                self._free_blocks(sequence, kv.blocks[kv.first_block : first_block])
                kv.first_block = first_block
        if self.window_manager:
            self.window_manager.trim(sequence, sequence.num_computed_tokens)

    def free(self, sequence: Sequence) -> None:
        if self.window_manager:
            self.window_manager.free(sequence)
        if self.state_manager:
            self.state_manager.free(sequence)
        kv = sequence.kv
        self._free_blocks(sequence, kv.blocks[kv.first_block :])
        sequence.kv = BlockTable(block_hashes=kv.block_hashes)
        sequence.num_computed_tokens = 0

    def _free_blocks(self, sequence: Sequence, blocks: list[int]) -> None:
        if sequence.in_flight.num_scheduled:
            self._deferred_frees[-1] += blocks
        else:
            self.pool.release(blocks)

    def _cache_full_blocks(self, sequence: Sequence, num_full_blocks: int) -> None:
        kv = sequence.kv
        for index in range(kv.num_cached_blocks, num_full_blocks):
            block_hash = self._block_hash(sequence, index)
            self.pool.cache(kv.blocks[index], block_hash, pin=block_hash in self._pinned_hashes)
        if sequence.need_hidden_states:
            self.pool.with_states.update(kv.blocks[kv.num_cached_blocks : num_full_blocks])
        if self.window_manager:
            self.window_manager.cache(sequence, kv.num_cached_blocks, num_full_blocks, self._pinned_hashes)
        if self.state_manager:
            self.state_manager.cache(sequence, num_full_blocks, self._pinned_hashes)
        kv.num_cached_blocks = num_full_blocks

    def _find_cached_prefix(self, sequence: Sequence) -> list[int | None]:
        """The longest usable run of blocks. Under a window, those that nothing will look at may be missing."""
        if not (self._prefix_caching or self._pinned_hashes):
            return []
        # The last token is always computed, for its logits.
        num_reusable_tokens = len(sequence.tokens) - 1 - sequence.num_unscored_tokens
        found: list[int | None] = []
        num_usable = 0
        run_start = 0  # of the blocks since the last miss
        for index in range(num_reusable_tokens // self.block_size):
            block = self.pool.find(self._block_hash(sequence, index))
            found.append(block)
            if block is None:
                if not self._window:
                    break
                run_start = index + 1
            elif run_start <= self._first_live_block((index + 1) * self.block_size):
                num_usable = index + 1
        return found[:num_usable]

    def _block_hash(self, sequence: Sequence, index: int) -> bytes:
        self.block_hasher.extend(sequence.kv.block_hashes, sequence.tokens, sequence.request, index + 1)
        return sequence.kv.block_hashes[index]

    def _num_blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def _first_live_block(self, position: int) -> int:
        """The first that the token at this position attends to."""
        if not self._window:
            return 0
        return max(0, position + 1 - self._window) // self.block_size

    @property
    def _num_window_blocks(self) -> int:
        return self._num_blocks_for(self._window) + 1
