"""Prices drafts for one step."""

from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from ...scheduler.sequence import ScheduledSequence
from .costs import StepCosts

Node = tuple[float, int]
"""A path probability, and the index of the scheduled sequence that the node is for."""


class PricedDrafts(NamedTuple):
    """What a step is expected to give and to take, where a plain one has 1 of each."""

    tokens: float
    time: float

    @property
    def speedup(self) -> float:
        return self.tokens / self.time

    def gain(self, pace: float) -> float:
        """The time that its tokens would take at this speed-up, less its own."""
        return self.tokens / pace - self.time


class StepPrices:
    """Prefill rows make drafts dearer, but are not time that drafts could save."""

    def __init__(self, costs: StepCosts, scheduled: list[ScheduledSequence], spare_rows: int) -> None:
        self._costs = costs
        self._rows = sum(entry.num_new_tokens for entry in scheduled)
        self._spare_rows = spare_rows
        self._keys = [costs.keys_seen(len(entry.sequence.tokens)) for entry in scheduled]
        sampling = [keys for keys, entry in zip(self._keys, scheduled, strict=True) if entry.should_sample]
        self._plain_tokens = len(sampling)
        self._without_drafts = costs.seconds(self._rows, 0)
        self.plain_seconds = costs.seconds(len(sampling), sum(sampling))

    def min_probs(self, count: int) -> list[float]:
        """The least `path_prob` at which the batch's n-th draft could pay, even with cheap rows after it."""
        keys = min(self._keys)
        token_seconds = self.plain_seconds / self._plain_tokens
        added = [self._added_seconds(nodes, nodes * keys) for nodes in range(count + 1)]
        min_probs = []
        end = count
        for node in reversed(range(count)):
            # The cheapest run of rows from here ends with this one or where the next one's does.
            alone = added[node + 1] - added[node]
            together = (added[end] - added[node]) / (end - node)
            if alone < together:
                end = node + 1
            min_probs.append(min(alone, together) / token_seconds)
        return list(accumulate(reversed(min_probs), max, initial=0.01))[1:]

    def ranked(self, path_probs: Iterable[list[float]]) -> list[Node]:
        """The nodes of all sequences, best first, as far as the step has rows for them."""
        nodes = [(path_prob, index) for index, probs in enumerate(path_probs) for path_prob in probs]
        nodes.sort(key=lambda node: -node[0])
        return nodes[: self._spare_rows]

    def outcomes(self, nodes: list[Node]) -> list[PricedDrafts]:
        """With each prefix of `nodes`."""
        outcomes = [PricedDrafts(1.0, 1.0)]
        tokens = 1.0
        keys = 0
        for count, (path_prob, index) in enumerate(nodes, 1):
            tokens = tokens + path_prob / self._plain_tokens
            keys = keys + self._keys[index]
            outcomes.append(PricedDrafts(tokens, 1 + self._added_seconds(count, keys) / self.plain_seconds))
        return outcomes

    def _added_seconds(self, nodes: int, keys: int) -> float:
        return self._costs.seconds(self._rows + nodes, keys) - self._without_drafts


def rows_by_sequence(nodes: list[Node]) -> Counter[int]:
    return Counter(index for _, index in nodes)
