"""The interface of a source of drafts on the host. It cannot change an output: only its speed."""

from collections.abc import Sequence
from typing import Protocol

from ..core.draft_tree import DraftTree
from ..core.request import Request


class HostProposer(Protocol):
    def propose(self, request: Request, tokens: list[int], min_probs: Sequence[float], max_depth: int) -> DraftTree:
        """Draft what follows `tokens`, the prompt and the output so far, which only ever grow.

        The tree has at most `len(min_probs)` nodes. Node n is of no use unless its `path_prob` reaches `min_probs[n]`.
        """

    def observe(self, request: Request, tokens: list[int]) -> None:
        """The request has ended with these tokens, and will not come again."""
