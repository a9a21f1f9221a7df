"""Earlier replies, kept apart by namespace and within a fixed amount of memory."""

from collections import OrderedDict, deque

from .ngrams import NgramIndex

MAX_ENTRIES = 400_000  # some 80 MB, and 150,000 tokens
_MAX_REPLY_TOKENS = 8192
_MAX_BACKLOG = 64  # replies
_LEAD_IN = 4  # tokens of the prompt that serve as context for a reply's first tokens
_INDEX_OVERHEAD = 8  # what an index costs beyond its entries, counted in entries


class OutputMemory:
    """A namespace has up to two generations of index. The one used longest ago is dropped whole."""

    def __init__(self, max_entries: int = MAX_ENTRIES) -> None:
        self._max_entries = max_entries
        self._spaces: OrderedDict[bytes, list[NgramIndex]] = OrderedDict()
        self._backlog: deque[tuple[bytes, list[int], int]] = deque(maxlen=_MAX_BACKLOG)
        self._writing: NgramIndex | None = None
        self._positions = range(0)
        self.entries = 0

    def indexes(self, namespace: bytes) -> list[NgramIndex]:
        if namespace not in self._spaces:
            return []
        self._spaces.move_to_end(namespace)
        return self._spaces[namespace]

    def remember(self, namespace: bytes, tokens: list[int], output_start: int) -> None:
        lead_in = min(_LEAD_IN, output_start)
        self._backlog.append((namespace, tokens[output_start - lead_in : output_start + _MAX_REPLY_TOKENS], lead_in))

    def catch_up(self, budget: int) -> None:
        """Index up to `budget` tokens of the backlog, so that no step pays for a whole long reply."""
        while budget and (self._positions or self._backlog):
            if not self._positions:
                self._begin(*self._backlog.popleft())
            assert self._writing is not None
            now = self._positions[:budget]
            self._positions = self._positions[budget:]
            before = len(self._writing)
            for position in now:
                self._writing.add(position)
            self.entries += len(self._writing) - before
            budget -= len(now)

    def _begin(self, namespace: bytes, tokens: list[int], lead_in: int) -> None:
        while self.entries > self._max_entries:
            oldest, generations = next(iter(self._spaces.items()))
            self.entries -= _weight(generations.pop())
            if not generations:
                del self._spaces[oldest]
        generations = self.indexes(namespace) or self._spaces.setdefault(namespace, [])
        if not generations or _weight(generations[0]) > self._max_entries // 2:
            self.entries += _INDEX_OVERHEAD - sum(map(_weight, generations[1:]))
            generations[:] = [NgramIndex([]), *generations[:1]]
        index = self._writing = generations[0]
        self._positions = range(len(index.text) + lead_in, len(index.text) + len(tokens))
        self.entries -= _weight(index)
        index.text += tokens
        self.entries += _weight(index)


def _weight(index: NgramIndex) -> int:
    """The text counts too, since a reply that repeats an earlier one adds no entries."""
    return _INDEX_OVERHEAD + len(index) + len(index.text) // 4
