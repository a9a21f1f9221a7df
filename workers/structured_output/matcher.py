"""Follows one request's grammar and thinking budget, through its reply and through its draft trees."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ..core.draft_tree import NO_DRAFT, ROOT, DraftSource, DraftTree
from .grammar_state import GrammarError
from .matcher_state import MatcherState
from .predictor import GrammarPredictor
from .reasoning_state import Phase
from .vocabulary import Mask, tokens_in

_GRAFTED = 1 << 30  # in place of a node of the given tree


class _Candidate(NamedTuple):
    """The likeliest sorts first, and the given tree's order breaks ties."""

    negated_path_prob: float
    given: int
    parent: int
    token: int
    depth: int


class GrammarMatcher:
    """Positions are kept until the reply passes them, so steering, masking and committing work each out only once."""

    def __init__(self, root: MatcherState, predictor: GrammarPredictor) -> None:
        self._root = root
        self._predictor = predictor
        # False once a branch has failed: recovering compiles the grammar again, which must not recur in every step.
        self.takes_drafts = True

    def advance(self, token: int) -> None:
        """Call it before the token joins the reply: after `GrammarError` it must not, since it had no valid mask."""
        if (child := self._root.after(token)) is None:
            raise GrammarError(self._root.failure or f"token {token} breaks the grammar or the thinking budget")
        if self._root.likely_drafts:
            self._predictor.learn(self._root.likely_drafts, token)
        self._root = child

    def resume(self, reply: Sequence[int]) -> None:
        """Catches up with what another replica has already given."""
        done = 0
        while done < len(reply):
            root = self._root
            if root.state and root.section.phase is Phase.ANSWER and reply[done] not in root.rules.ends:
                answer = list(takewhile(lambda token: token not in self._root.rules.ends, reply[done:]))
                self._root = root.after_answer(answer)
                done = done + len(answer)
            else:
                self.advance(reply[done])
                done += 1

    def fork(self) -> "GrammarMatcher":
        """Another matcher at the same point, which goes its own way."""
        return GrammarMatcher(self._root, self._predictor)

    def idle_for(self, tokens: int) -> bool:
        """Whether no mask applies now, nor after any `tokens` more."""
        root = self._root
        thinking = self._root.rules.thinking
        if root.rules.grammar:
            return False
        if thinking is None or thinking.budget is None or root.section.phase in (Phase.GAP, Phase.ANSWER):
            return True
        return root.spent + tokens < thinking.budget - 1

    def masks(self, tokens: Sequence[int], parents: Sequence[int], out: Mask) -> bool:
        """Fills row 0 with what may follow the reply, and row 1 + i with what may follow node i.

        Rows with no constraint, and those of forbidden nodes and below, are all ones. Returns whether any is not.
        """
        positions = self._positions(tokens, parents)
        masks = [position.mask if position else None for position in positions]
        for row, mask in enumerate(masks):
            out[row] = -1 if mask is None else mask
        self.takes_drafts &= not any(position and position.failure for position in positions)
        return any(mask is not None for mask in masks)

    def permitted(self, tokens: Sequence[int], parents: Sequence[int]) -> list[int]:
        """The nodes that may follow their parents, and have no forbidden ancestor."""
        return [node for node, position in enumerate(self._positions(tokens, parents)[1:]) if position]

    def _positions(self, tokens: Sequence[int], parents: Sequence[int]) -> list[MatcherState | None]:
        positions: list[MatcherState | None] = [self._root]
        for token, parent in zip(tokens, parents, strict=True):
            above = positions[1 + parent]
            positions.append(above and above.after(token))
        return positions

    def steer(self, tree: DraftTree, max_nodes: int, max_depth: int, min_prob: float = 0.05) -> DraftTree:
        """Drops forbidden branches, and grafts forced and likely tokens whose `path_prob` reaches `min_prob`."""
        if self.idle_for(max_depth):
            return tree.best(max_nodes)
        if not self.takes_drafts:
            return NO_DRAFT
        offered: dict[int, dict[int, tuple[float, int]]] = defaultdict(dict)
        for index, prob in enumerate(tree.probs()):
            offered[tree.parents[index]].setdefault(tree.tokens[index], (prob, index))

        steered = DraftTree()
        frontier = list[_Candidate]()
        positions = {ROOT: self._root}
        node = ROOT
        given = ROOT
        path_prob = 1.0
        depth = 0
        while len(steered) < max_nodes:
            if depth < max_depth:
                for token, (prob, index) in self._options(positions[node], offered[given]).items():
                    if index != _GRAFTED or path_prob * prob >= max(min_prob, 1e-6):
                        heapq.heappush(frontier, _Candidate(-path_prob * prob, index, node, token, depth + 1))
            if not frontier or not self.takes_drafts:
                break
            negated_path_prob, given, parent, token, depth = heapq.heappop(frontier)
            path_prob = -negated_path_prob
            child = positions[parent].after(token)
            assert child is not None
            node = steered.add(
                token, parent, path_prob, DraftSource.GRAMMAR if given == _GRAFTED else tree.sources[given]
            )
            positions[node] = child
        return steered

    def _options(self, position: MatcherState, offered: dict[int, tuple[float, int]]) -> dict[int, tuple[float, int]]:
        """The tokens worth drafting after a position, each with its probability and its node in the given tree."""
        if (only := _only_token(position)) is not None:
            return {only: (1.0, offered.get(only, (0.0, _GRAFTED))[1])}
        if position.failure:
            self.takes_drafts = False
            return {}
        options = {token: offer for token, offer in offered.items() if position.permits(token)}
        if position.state and position.mask is not None and position.section.phase is not Phase.REASONING:
            if position.likely_drafts is None:
                position.likely_drafts = self._predictor.likely_drafts(position.state, position.layout, position.mask)
            for draft in position.likely_drafts:
                prob, index = options.get(draft.token, (0.0, _GRAFTED))
                options[draft.token] = 1 - (1 - prob) * (1 - self._predictor.prob(draft)), index
            total = max(1.0, sum(prob for prob, _ in options.values()))
            options = {token: (prob / total, index) for token, (prob, index) in options.items()}
        return options


def _only_token(position: MatcherState) -> int | None:
    """An end token does not count: drafting it gains nothing, since its parent's row gives it anyway."""
    tokens = None if position.mask is None else tokens_in(position.mask, 1)
    return tokens[0] if tokens and tokens[0] not in position.rules.ends else None
