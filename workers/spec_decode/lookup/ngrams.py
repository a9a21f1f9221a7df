"""An index of which tokens followed which contexts in a text, at a constant cost for each token and each query."""

from collections.abc import Sequence

ORDERS = (0, 1, 2, 3, 4, 7, 16)  # order 0 knows the commonest tokens, which are worth rows that cost nothing
CONTEXT = 32  # the longest match that is told from a longer one
_LEADERS = 5
_DISCOUNT = 0.7  # taken off every count: what came once is much less likely to come again than its count says

Match = tuple[int, "Successors | int"]
"""How many tokens of context matched, and what followed: counts, or one token if the context was seen once."""


class Successors:
    __slots__ = ("counts", "leaders", "total")

    def __init__(self, token: int) -> None:
        self.counts = {token: 1}
        self.leaders = [token]
        self.total = 1

    def frequency(self, token: int) -> float:
        return (self.counts.get(token, _DISCOUNT) - _DISCOUNT) / (self.total - _DISCOUNT * len(self.counts))

    def add(self, token: int) -> None:
        counts = self.counts
        leaders = self.leaders
        counts[token] = counts.get(token, 0) + 1
        self.total += 1
        if token in leaders:
            return
        if len(leaders) == _LEADERS:
            weakest = min(leaders, key=counts.__getitem__)
            if counts[weakest] > counts[token]:
                return
            leaders.remove(weakest)
        leaders.append(token)


def context_keys(context: tuple[int, ...]) -> list[int]:
    # Hashes stand for contexts to save memory. A collision costs a wrong draft at most.
    return [hash(context[len(context) - order :]) for order in ORDERS if order <= len(context)]


class NgramIndex:
    """A context seen once is stored as its position. Only when it comes again are longer ones told apart."""

    def __init__(self, text: list[int]) -> None:
        self.text = text
        self._entries: dict[int, Successors | int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, position: int) -> None:
        """Count text[position] as a successor of the tokens before it."""
        text = self.text
        entries = self._entries
        for level, order in enumerate(ORDERS):
            if order > position:
                return
            key = hash(tuple(text[position - order : position]))
            entry = entries.get(key)
            if entry is None:
                entries[key] = position
                return
            if isinstance(entry, int):
                for deeper in ORDERS[level + 1 : level + 2]:
                    if deeper <= entry:
                        entries.setdefault(hash(tuple(text[entry - deeper : entry])), entry)
                entry = entries[key] = Successors(text[entry])
            entry.add(text[position])

    def matches(self, context: Sequence[int], keys: list[int]) -> list[Match]:
        """From the shortest match to the longest, less those that add no occurrence to a longer one."""
        found: list[Match] = []
        total = 0
        for order, key in zip(ORDERS, keys, strict=False):
            entry = self._entries.get(key)
            if entry is None:
                break
            if isinstance(entry, int):
                found.append((self._match_length(context, entry, order), self.text[entry]))
                break
            if entry.total == total:
                found.pop()
            found.append((order, entry))
            total = entry.total
        return found

    def _match_length(self, context: Sequence[int], position: int, length: int) -> int:
        text = self.text
        limit = min(len(context), position)
        while length < limit and text[position - length - 1] == context[-length - 1]:
            length += 1
        return length
