"""The pool of KV blocks, which is also the prefix cache: a full block can be found by its hash until it is reused."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self.on_change: Callable[[bytes, bool], None] = lambda block_hash, cached: None
        self.clear()

    def clear(self) -> None:
        self._ref_counts = [0] * self.total
        self._empty = list(reversed(range(self.total)))  # a stack: memory that was touched before is used again first
        self._idle: OrderedDict[int, None] = OrderedDict()  # cached and held by nobody, the longest idle first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self.pinned: set[int] = set()  # cached, and with a reference that is never released
        self.with_drafter_kv: set[int] = set()  # full blocks that are valid in the model drafter's pool too
        self.with_states: set[int] = set()  # cached blocks that hold the target's hidden states, if a head keeps any

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def hashes(self) -> Iterable[bytes]:
        return self._by_hash.keys()

    def ref_count(self, block: int) -> int:
        return self._ref_counts[block]

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            block_hash = self._hash_of.pop(block)
            del self._by_hash[block_hash]
            self.on_change(block_hash, False)
        self._ref_counts[block] = 1
        self.with_drafter_kv.discard(block)
        self.with_states.discard(block)
        return block

    def find(self, block_hash: bytes) -> int | None:
        return self._by_hash.get(block_hash)

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._ref_counts[block] += 1

    def touch(self, block: int, evict_first: bool = False) -> None:
        """Makes a cached block the last to be evicted, or the first."""
        if block in self._idle:
            self._idle.move_to_end(block, last=not evict_first)

    def cache(self, block: int, block_hash: bytes, pin: bool = False) -> None:
        if block_hash not in self._by_hash:
            self._by_hash[block_hash] = block
            self._hash_of[block] = block_hash
            self.on_change(block_hash, True)
            if pin:
                self.share(block)
                self.pinned.add(block)

    def release(self, blocks: Sequence[int], evict_first: bool = False) -> None:
        for block in reversed(blocks):  # so that a prefix outlives what follows it
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hash_of:
                self._idle[block] = None
                if evict_first:
                    self._idle.move_to_end(block, last=False)
            else:
                self._empty.append(block)
