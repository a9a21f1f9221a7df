"""A running mean that starts from a guess."""


class RunningMean:
    __slots__ = ("_memory", "_weight", "value")

    def __init__(self, value: float, weight: float = 6.0, memory: float = 400.0) -> None:
        """The guess counts as `weight` trials. After `memory` of them, older ones fade."""
        self.value = value
        self._weight = weight
        self._memory = memory

    def add(self, hits: float, trials: float) -> None:
        self._weight = max(trials, min(self._weight + trials, self._memory))
        self.value += (hits - trials * self.value) / self._weight
