"""How the model drafter does on each request, starting from how it did on others of the same kind."""

from ...core.draft_tree import DraftTree
from ...core.request import Request
from ...core.running_mean import Rate
from ...core.scheduler_output import Verdict
from ...scheduler.sequence import Sequence

_HOPE = 0.75  # the share of its first choices that a drafter is taken to get right until it has been seen
_RUNNERS_UP = (0.4, 0.17, 0.09)  # the shares of its misses in which its next choices are right


class Record:
    _hits: list[Rate]
    _trust: Rate

    def __init__(self, others: "Record | None" = None) -> None:
        self._others = others
        start = [_HOPE, _HOPE, 1.0] if others is None else [rate.value for rate in (*others._hits, others._trust)]
        # A head that reads the target's state at the root has only its own below, and does worse there.
        *self._hits, self._trust = (Rate(value, 24, 100) if others else Rate(value, 8, 600) for value in start)
        self._pace = Rate(others.pace, 6, 50) if others else Rate(1.4, 10, 300)
        self._last_step: tuple[int, int, float] | None = None
        self.saving = Rate(0.0, 8, 200)  # seconds for each token, if it keeps up with the text

    @property
    def pace(self) -> float:
        """The speed-up over plain steps."""
        return max(self._pace.value, 1.0)

    def note_step(self, step: int, length: int, time: float) -> None:
        """A step begins at this length, and will take this share of a plain one. Those not noted were plain."""
        if self._last_step and self._others:
            last_step, last_length, last_time = self._last_step
            for record in (self, self._others):
                record._pace.add(length - last_length, last_time + step - last_step - 1)
        self._last_step = step, length, time

    @property
    def trust(self) -> float:
        """What its own chances must be multiplied by."""
        return max(self._trust.value, 0.01)

    def learn(self, verdicts: list[Verdict]) -> None:
        for depth, verdict in enumerate(verdicts):
            self._hits[depth > 0].add(verdict.rank == 0, 1)
            self._trust.add(verdict.rank == 0, verdict.chance)
        if self._others:
            self._others.learn(verdicts)

    def forecast(self, guesses: DraftTree, depth: int, branches: bool, floor: float, hopeful: bool) -> list[float]:
        """The survivals to expect, best first, if the drafter grows `depth` levels beside these guesses."""
        first, deeper = (max(rate.value, _HOPE) if hopeful else rate.value for rate in self._hits)
        guessed, survivals, trunk = _best_by_depth(guesses), [], 1.0
        for level in range(depth):
            guess = guessed[level + 1] / guessed[level] if level + 1 < len(guessed) else 0.0
            chance = max(deeper if level else first, guess)
            for share in _RUNNERS_UP if branches else ():
                side = trunk * (1 - chance) * share * min(1.0, chance / _HOPE)
                survivals += [side * deeper**below for below in range(depth - level) if side * deeper**below >= floor]
            trunk *= chance
            survivals.append(trunk)
        return sorted(survivals + guessed[depth + 1 :], reverse=True)


def _best_by_depth(tree: DraftTree) -> list[float]:
    best = [1.0]
    for survival, mask in zip(tree.survivals, tree.ancestor_masks(), strict=True):
        if mask.bit_count() == len(best):  # nodes come best first, and after their parents
            best.append(survival)
    return best


class TrackRecords:
    def __init__(self) -> None:
        self._kinds = {False: Record(), True: Record()}  # sampled text is harder to foresee than greedy text
        self._requests: dict[str, Record] = {}
        self._reply_length = Rate(200, 1, 50)

    def of(self, request: Request) -> Record:
        if request.id not in self._requests:
            self._requests[request.id] = Record(self._kinds[request.sampling.temperature > 0])
        return self._requests[request.id]

    def saving_to_come(self, sequence: Sequence) -> float:
        so_far, usual = len(sequence.tokens) - len(sequence.request.prompt), self._reply_length.value
        tokens = min(sequence.tokens_left, max(usual - so_far, usual / 2, so_far))
        return tokens * max(0.0, self.of(sequence.request).saving.value)

    def close(self, request: Request, length: int) -> None:
        if self._requests.pop(request.id, None):
            self._reply_length.add(length - len(request.prompt), 1)
