"""How often a head's drafts would be accepted, from greedy replies that it was not trained on."""

from dataclasses import dataclass
from itertools import pairwise

DEPTH = 3


@dataclass(frozen=True)
class HeadAcceptance:
    reached: list[int]  # entry d counts the steps that accepted at least d drafts of a chain

    @property
    def by_depth(self) -> list[float]:
        """Each given the depth before it."""
        return [deeper / max(1, before) for before, deeper in pairwise(self.reached)]

    @property
    def tokens_per_step(self) -> float:
        return sum(self.reached) / max(1, self.reached[0])

    def __str__(self) -> str:
        rates = " ".join(f"{rate:.2f}" for rate in self.by_depth)
        return f"held-out acceptance by depth {rates} ({self.tokens_per_step:.2f} tokens a step in a chain of {DEPTH})"


def count_steps(right: list[list[bool]]) -> list[int]:
    """Walks through a reply as a server does. `right[d][i]` is whether a draft at level d has token i right."""
    reached = [0] * (len(right) + 1)
    at = 0
    length = len(right[0])
    while at < length:
        accepted = 0
        while accepted < len(right) and at + accepted < length and right[accepted][at + accepted]:
            accepted += 1
        for depth in range(accepted + 1):
            reached[depth] += 1
        at += accepted + 1
    return reached
