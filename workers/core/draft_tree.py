"""A tree of drafts at a sequence's next tokens."""

from dataclasses import dataclass, field
from enum import IntEnum

MAX_NODES = 63  # a node's ancestors are the bits of an int64
MAX_WIDTH = 8  # nodes that a model drafter reads at one level
ROOT = -1


class DraftSource(IntEnum):
    OWN_TEXT = 0
    EARLIER_REPLIES = 1
    PREDICTION = 2
    MODEL = 3
    GRAMMAR = 4

    @property
    def label(self) -> str:
        """As users see it."""
        return ("lookup", "lookup", "prediction", "draft_model", "grammar")[self]


@dataclass(frozen=True, slots=True)
class DraftTree:
    """Nodes come in order of falling path probability, and after their parents, so every prefix is a tree too."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)  # ROOT is the last known token
    path_probs: list[float] = field(
        default_factory=list
    )  # the probability that the node and its ancestors are accepted
    sources: list[DraftSource] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, path_prob: float, source: DraftSource) -> int:
        self.tokens.append(token)
        self.parents.append(parent)
        self.path_probs.append(path_prob)
        self.sources.append(source)
        return len(self.tokens) - 1

    def best(self, count: int) -> "DraftTree":
        if count >= len(self.tokens):
            return self
        return DraftTree(self.tokens[:count], self.parents[:count], self.path_probs[:count], self.sources[:count])

    def probs(self) -> list[float]:
        """Each node's probability of being accepted if its parent is."""
        before = [1.0 if parent == ROOT else self.path_probs[parent] for parent in self.parents]
        return [min(1.0, path_prob / parents) for path_prob, parents in zip(self.path_probs, before, strict=True)]

    def ancestor_masks(self) -> list[int]:
        """For each node, its own bit and those of its ancestors."""
        masks: list[int] = []
        for node, parent in enumerate(self.parents):
            masks.append(1 << node | (0 if parent == ROOT else masks[parent]))
        return masks


NO_DRAFT = DraftTree()
