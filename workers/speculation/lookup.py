"""Drafts with no second model: from the request's own text, from earlier replies, and from its prediction."""

import heapq
from collections.abc import Sequence
from itertools import count
from operator import itemgetter

from ..request import Request
from .evidence import Calibration, Evidence
from .ngrams import CONTEXT, NgramIndex, context_keys
from .prediction import Cursor, Prediction
from .replies import ReplyMemory
from .tree import ROOT, DraftTree, Source

_LOOKBACK = 65_536  # tokens of a prompt that are searched
_INDEX_PER_STEP = 1024  # tokens, so that a long prompt or reply is indexed over several steps
_LEARN_PER_STEP = 8


class _Text:
    """What lookup knows of one request."""

    def __init__(self, request: Request, tokens: list[int]) -> None:
        self.index = NgramIndex(tokens)
        self.indexed = max(0, len(request.prompt) - _LOOKBACK)
        self.followed = len(request.prompt)
        self.prediction = Prediction(request.prediction)
        self.cursor = Prediction.START


class LookupProposer:
    def __init__(self, remember_replies: bool) -> None:
        self._remembers = remember_replies
        self._replies = ReplyMemory()
        self._texts: dict[str, _Text] = {}
        self._calibrations = {False: Calibration(), True: Calibration()}  # sampled text strays more than greedy text

    def propose(self, request: Request, tokens: list[int], floors: Sequence[float], max_depth: int) -> DraftTree:
        """Grows the tree best first, so it looks up no more than it returns."""
        text = self._texts.get(request.id) or self._texts.setdefault(request.id, _Text(request, tokens))
        calibration = self._calibrations[request.sampling.temperature > 0]
        self._replies.catch_up(_INDEX_PER_STEP // len(self._texts) + 8)
        replies = self._replies.indexes(request.namespace)
        _catch_up(text, replies, calibration)

        tree, order = DraftTree(), count()
        frontier: list[tuple[float, int, int, int, int, tuple[int, ...], Cursor, list[Evidence]]] = []
        node, depth, survival, context, cursor = ROOT, 0, 1.0, tuple(tokens[-CONTEXT:]), text.cursor
        while len(tree) < len(floors):
            floor = floors[len(tree)]
            if depth < max_depth and survival > floor:
                evidence = _evidence(text, replies, context, cursor)
                for token, chance in calibration.chances(evidence).items():
                    # Drafting a final token gains nothing: its parent's row gives it anyway.
                    if survival * chance >= floor and token not in request.stopping.token_ids:
                        entry = (-survival * chance, next(order), token, node, depth + 1, context, cursor, evidence)
                        heapq.heappush(frontier, entry)
            if not frontier or -frontier[0][0] < floor:
                break
            negated, _, token, parent, depth, context, cursor, evidence = heapq.heappop(frontier)
            survival, context = -negated, (*context[1 - CONTEXT :], token)
            source = Source.PREDICTION if token == text.prediction.expected(cursor) else _source_of(token, evidence)
            node, cursor = tree.add(token, parent, survival, source), text.prediction.advance(cursor, context)
        return tree

    def observe(self, request: Request, tokens: list[int]) -> None:
        self._texts.pop(request.id, None)
        if self._remembers and request.max_drafts != 0 and len(tokens) > len(request.prompt):
            self._replies.remember(request.namespace, tokens, len(request.prompt))


def _catch_up(text: _Text, replies: list[NgramIndex], calibration: Calibration) -> None:
    """Index the tokens that are new, and learn from the newest what their matches were worth."""
    tokens, budget_end = text.index.text, text.indexed + _INDEX_PER_STEP

    def index_up_to(end: int) -> None:
        for position in range(text.indexed, min(end, budget_end)):
            text.index.add(position)
        text.indexed = min(end, budget_end)

    text.prediction.catch_up()
    for position in range(max(text.followed, len(tokens) - _INDEX_PER_STEP), len(tokens)):
        context = tuple(tokens[max(0, position - CONTEXT) : position])
        # The first tokens of a step, not the last: an accepted run always ends in a miss, so those would be biased.
        if position < text.followed + _LEARN_PER_STEP:
            index_up_to(position)
            calibration.learn(_evidence(text, replies, context, text.cursor), tokens[position])
        text.cursor = text.prediction.advance(text.cursor, (*context, tokens[position]))
    text.followed = len(tokens)
    index_up_to(len(tokens))


def _evidence(text: _Text, replies: list[NgramIndex], context: tuple[int, ...], cursor: Cursor) -> list[Evidence]:
    keys = context_keys(context)
    evidence: list[Evidence] = []
    if (expected := text.prediction.expected(cursor)) is not None:
        evidence.append((min(cursor.run, CONTEXT), Source.PREDICTION, expected))
    evidence += [(length, Source.OWN_TEXT, what) for length, what in text.index.matches(context, keys)]
    for index in replies:
        evidence += [(length, Source.EARLIER_REPLIES, what) for length, what in index.matches(context, keys)]
    evidence.sort(key=itemgetter(0), reverse=True)
    return evidence


def _source_of(token: int, evidence: list[Evidence]) -> Source:
    return next(
        source for _, source, what in evidence if (token == what if isinstance(what, int) else token in what.counts)
    )
