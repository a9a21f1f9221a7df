"""Turns suffix matches into calibrated probabilities for the next token.

The matches are asked in turn, the longest first. Each takes a share of the probability that is left, its trust,
and spreads it over its successors by their counts. Trust is learnt for each kind of match from the tokens that
really came, by online expectation-maximisation. That needs no verified draft, so it goes on under any load.
Such a mixture ranks tokens well but is too timid about the best, so each band of probabilities is then corrected by
how often its tokens came.
"""

from ...core.draft_tree import DraftSource
from ...core.running_mean import RunningMean
from .ngrams import CONTEXT, Successors

Evidence = tuple[int, DraftSource, Successors | int]
"""A match's length, where it was found, and what followed it."""

_LENGTH_CLASSES = [sum(length >= edge for edge in (1, 2, 3, 4, 5, 7, 11, 16, 32)) for length in range(CONTEXT + 1)]
_UNSEEN = 0.002  # how likely the model is to give any one token that no match foresaw
_NEGLIGIBLE = 0.03
_CERTAIN = 0.995
_BANDS = 12


class Calibration:
    def __init__(self) -> None:
        self._trust: dict[tuple[object, ...], RunningMean] = {}
        self._corrections = [RunningMean(1.0) for _ in range(_BANDS + 1)]

    def probs(self, evidence: list[Evidence], luck: RunningMean) -> dict[int, float]:
        """`luck` is the request's own: its drafts that came, over those expected. It scales the odds."""
        probs = {token: self._corrected(prob) for token, prob in self._mixture(evidence).items()}
        return {token: prob * luck.value / (1 - prob + prob * luck.value) for token, prob in probs.items()}

    def learn(self, evidence: list[Evidence], token: int, luck: RunningMean) -> None:
        mixture = self._mixture(evidence)
        luck.add(token in mixture, sum(map(self._corrected, mixture.values())))
        for candidate, prob in mixture.items():
            self._corrections[int(prob * _BANDS)].add(candidate == token, prob)
        self._learn_trust(evidence, token)

    def _corrected(self, prob: float) -> float:
        return min(prob * self._corrections[int(prob * _BANDS)].value, _CERTAIN)

    def _mixture(self, evidence: list[Evidence]) -> dict[int, float]:
        probs: dict[int, float] = {}
        left = 1.0
        for place, (length, source, successors) in enumerate(evidence):
            share = left * self._trust_in(place, length, source, successors).value
            if isinstance(successors, int):
                probs[successors] = probs.get(successors, 0.0) + share
            else:
                for token in successors.leaders:
                    probs[token] = probs.get(token, 0.0) + share * successors.frequency(token)
            left -= share
            if left < _NEGLIGIBLE:
                break
        return probs

    def _learn_trust(self, evidence: list[Evidence], token: int) -> None:
        explained: list[tuple[RunningMean, float]] = []
        left = 1.0
        for place, (length, source, successors) in enumerate(evidence):
            trust = self._trust_in(place, length, source, successors)
            frequency = float(successors == token) if isinstance(successors, int) else successors.frequency(token)
            explained.append((trust, left * trust.value * frequency))
            left *= 1 - trust.value
        total = sum(part for _, part in explained) + left * _UNSEEN
        asked = 1.0  # the probability, given the token, that no earlier match produced it
        for trust, part in explained:
            trust.add(part / total, asked)
            trust.value = min(max(trust.value, 1 - _CERTAIN), _CERTAIN)
            asked -= part / total

    def _trust_in(self, place: int, length: int, source: DraftSource, successors: Successors | int) -> RunningMean:
        total, distinct = (1, 1) if isinstance(successors, int) else (successors.total, len(successors.counts))
        kind = (place == 0, source, _LENGTH_CLASSES[length], min(total.bit_length(), 5), min(total // distinct, 3))
        if (trust := self._trust.get(kind)) is None:
            # The more a context's occurrences agree, and the longer it is, the less likely is something new.
            trust = self._trust[kind] = RunningMean(total / (total + distinct * 5 / max(length, 0.7) ** 1.25))
        return trust
