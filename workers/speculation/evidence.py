"""Turns suffix matches into calibrated chances for the next token.

The matches are asked in turn, the longest first. Each takes a share of the probability that is left, its trust,
and spreads it over its successors by their counts. Trust is learnt for each kind of match from the tokens that
really came, by online expectation-maximisation. That needs no verified draft, so it goes on under any load.
"""

from .ngrams import CONTEXT, Successors
from .tree import Source

Evidence = tuple[int, Source, Successors | int]
"""A match's length, where it was found, and what followed it."""

_LENGTH_CLASSES = [sum(length >= edge for edge in (1, 2, 3, 4, 5, 7, 11, 16, 32)) for length in range(CONTEXT + 1)]
_PRIOR_WEIGHT = 6.0
_MEMORY = 400.0  # observations after which older ones fade
_UNSEEN = 0.002  # how likely the model is to give any one token that no match foresaw
_NEGLIGIBLE = 0.03


class _Trust:
    __slots__ = ("value", "weight")

    def __init__(self, value: float) -> None:
        self.value, self.weight = value, _PRIOR_WEIGHT


class Calibration:
    def __init__(self) -> None:
        self._trust: dict[tuple[object, ...], _Trust] = {}

    def chances(self, evidence: list[Evidence]) -> dict[int, float]:
        chances: dict[int, float] = {}
        left = 1.0
        for place, (length, source, successors) in enumerate(evidence):
            share = left * self._trust_in(place, length, source, successors).value
            if isinstance(successors, int):
                chances[successors] = chances.get(successors, 0.0) + share
            else:
                for token in successors.leaders:
                    chances[token] = chances.get(token, 0.0) + share * successors.counts[token] / successors.total
            left -= share
            if left < _NEGLIGIBLE:
                break
        return chances

    def learn(self, evidence: list[Evidence], token: int) -> None:
        explained: list[tuple[_Trust, float]] = []
        left = 1.0
        for place, (length, source, successors) in enumerate(evidence):
            trust = self._trust_in(place, length, source, successors)
            if isinstance(successors, int):
                frequency = float(successors == token)
            else:
                frequency = successors.counts.get(token, 0) / successors.total
            explained.append((trust, left * trust.value * frequency))
            left *= 1 - trust.value
        total = sum(part for _, part in explained) + left * _UNSEEN
        asked = 1.0  # the chance, given the token, that no earlier match produced it
        for trust, part in explained:
            trust.weight = min(trust.weight + asked, _MEMORY)
            trust.value = min(max(trust.value + (part / total - asked * trust.value) / trust.weight, 0.005), 0.995)
            asked -= part / total

    def _trust_in(self, place: int, length: int, source: Source, successors: Successors | int) -> _Trust:
        total, distinct = (1, 1) if isinstance(successors, int) else (successors.total, len(successors.counts))
        kind = (place == 0, source, _LENGTH_CLASSES[length], min(total.bit_length(), 5), min(total // distinct, 3))
        if (trust := self._trust.get(kind)) is None:
            # The more a context's occurrences agree, and the longer it is, the less likely is something new.
            trust = self._trust[kind] = _Trust(total / (total + distinct * 5 / max(length, 0.7) ** 1.25))
        return trust
