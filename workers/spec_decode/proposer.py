"""The interface of a source of drafts. Nothing that a proposer does can change a reply: only its speed."""

from collections.abc import Sequence
from typing import Protocol

from ..core.draft_tree import DraftTree
from ..core.request import Request


class HostProposer(Protocol):
    def propose(self, request: Request, tokens: list[int], min_probs: Sequence[float], max_depth: int) -> DraftTree:
        """Guess at what follows `tokens`, the prompt and the reply so far, which only ever grow.

        The tree has at most `len(floors)` nodes, and node n is of no use unless its survival reaches `floors[n]`.
        """

    def observe(self, request: Request, tokens: list[int]) -> None:
        """The request has ended with these tokens, and will not come again."""
