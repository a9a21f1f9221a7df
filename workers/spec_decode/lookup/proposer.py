"""Drafts with no second model: from the request's own text, from earlier replies, and from its prediction."""

import heapq
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

from ...core.draft_tree import ROOT, DraftSource, DraftTree
from ...core.request import Request
from ...core.running_mean import RunningMean
from .evidence import Calibration, Evidence
from .ngrams import CONTEXT, NgramIndex, context_keys
from .output_memory import OutputMemory
from .prediction import Cursor, PredictedOutput

_LOOKBACK = 65_536  # tokens of a prompt that are searched
_INDEX_PER_STEP = 1024  # tokens, so that a long prompt or reply is indexed over several steps
_LEARN_PER_STEP = 8


class _RequestIndex:
    """What lookup knows of one request."""

    def __init__(self, request: Request, tokens: list[int]) -> None:
        self.index = NgramIndex(tokens)
        # A prompt is indexed from its end, since an agent's reply draws most on its last turns.
        self.backlog = range(len(request.prompt))[::-1][:_LOOKBACK]
        self.indexed = len(request.prompt)
        self.followed = len(request.prompt)
        self.prediction = PredictedOutput(request.prediction)
        self.cursor = PredictedOutput.START
        self.luck = RunningMean(1.0, memory=40)


class _Place(NamedTuple):
    """Where a node stands, for finding its children."""

    depth: int
    context: tuple[int, ...]
    cursor: Cursor


class _FrontierNode(NamedTuple):
    """A node that may join the tree. The likeliest sorts first."""

    negated_path_prob: float
    parent: int
    token: int
    place: _Place  # the parent's
    evidence: list[Evidence]


class LookupProposer:
    def __init__(self) -> None:
        self._replies = OutputMemory()
        self._texts: dict[str, _RequestIndex] = {}
        self._calibrations = {False: Calibration(), True: Calibration()}  # sampled text strays more than greedy text

    def propose(self, request: Request, tokens: list[int], min_probs: Sequence[float], max_depth: int) -> DraftTree:
        """Grows the tree best first, so it looks up no more than it returns."""
        text = self._texts.get(request.id) or self._texts.setdefault(request.id, _RequestIndex(request, tokens))
        calibration = self._calibrations[request.sampling.temperature > 0]
        self._replies.catch_up(_INDEX_PER_STEP // len(self._texts) + 8)
        replies = self._replies.indexes(request.cache_namespace) if request.remembers_replies else []
        _catch_up(text, replies, calibration)

        tree = DraftTree()
        frontier = list[_FrontierNode]()
        node = ROOT
        place = _Place(0, tuple(tokens[-CONTEXT:]), text.cursor)
        path_prob = 1.0
        for min_prob in min_probs:
            if place.depth < max_depth and path_prob > min_prob:
                evidence = _evidence(text, replies, place.context, place.cursor)
                for token, prob in calibration.probs(evidence, text.luck).items():
                    # Drafting a final token gains nothing: its parent's row gives it anyway.
                    if path_prob * prob >= min_prob and token not in request.stopping.token_ids:
                        heapq.heappush(frontier, _FrontierNode(-path_prob * prob, node, token, place, evidence))
            if not frontier or -frontier[0].negated_path_prob < min_prob:
                break
            best = heapq.heappop(frontier)
            predicted = best.token == text.prediction.expected(best.place.cursor)
            source = DraftSource.PREDICTION if predicted else _source_of(best.token, best.evidence)
            path_prob = -best.negated_path_prob
            context = (*best.place.context[1 - CONTEXT :], best.token)
            node = tree.add(best.token, best.parent, path_prob, source)
            place = _Place(best.place.depth + 1, context, text.prediction.advance(best.place.cursor, context))
        return tree

    def observe(self, request: Request, tokens: list[int]) -> None:
        self._texts.pop(request.id, None)
        if request.remembers_replies and request.max_drafts != 0 and len(tokens) > len(request.prompt):
            self._replies.remember(request.cache_namespace, tokens, len(request.prompt))


def _catch_up(text: _RequestIndex, replies: list[NgramIndex], calibration: Calibration) -> None:
    """Index the tokens that are new, and learn from the newest what their matches were worth."""
    tokens = text.index.text
    budget_end = text.indexed + _INDEX_PER_STEP
    for position in reversed(text.backlog[:_INDEX_PER_STEP]):
        text.index.add(position)
    text.backlog = text.backlog[_INDEX_PER_STEP:]

    def index_up_to(end: int) -> None:
        for position in range(text.indexed, min(end, budget_end)):
            text.index.add(position)
        text.indexed = min(end, budget_end)

    text.prediction.catch_up()
    for position in range(max(text.followed, len(tokens) - _INDEX_PER_STEP), len(tokens)):
        context = tuple(tokens[max(0, position - CONTEXT) : position])
        # The first of a long run and not the last, which would overweigh the miss that every run ends in.
        if position < text.followed + _LEARN_PER_STEP:
            index_up_to(position)
            calibration.learn(_evidence(text, replies, context, text.cursor), tokens[position], text.luck)
        text.cursor = text.prediction.advance(text.cursor, (*context, tokens[position]))
    text.followed = len(tokens)
    index_up_to(len(tokens))


def _evidence(
    text: _RequestIndex, replies: list[NgramIndex], context: tuple[int, ...], cursor: Cursor
) -> list[Evidence]:
    keys = context_keys(context)
    evidence: list[Evidence] = []
    if (expected := text.prediction.expected(cursor)) is not None:
        evidence.append((min(cursor.run, CONTEXT), DraftSource.PREDICTION, expected))
    evidence += [(length, DraftSource.OWN_TEXT, what) for length, what in text.index.matches(context, keys)]
    for index in replies:
        evidence += [(length, DraftSource.EARLIER_REPLIES, what) for length, what in index.matches(context, keys)]
    evidence.sort(key=itemgetter(0), reverse=True)
    return evidence


def _source_of(token: int, evidence: list[Evidence]) -> DraftSource:
    return next(
        source for _, source, what in evidence if (token == what if isinstance(what, int) else token in what.counts)
    )
