"""How the model drafter does on each request, starting from how it did on others of the same kind."""

from ...core.draft_tree import DraftTree
from ...core.request import Request
from ...core.running_mean import RunningMean
from ...core.scheduler_output import DraftFeedback
from ...scheduler.sequence import Sequence

_HOPE = 0.75  # the share of its first choices that a drafter is taken to get right until it has been seen
_TRUSTED_LEVELS = 4  # that each have a trust of their own. A block drafter is ever surer than it should be.
_RUNNERS_UP = (0.4, 0.28, 0.2)  # how often each next choice is right when those before it are not, until that is seen


class AcceptanceRecord:
    def __init__(self, others: "AcceptanceRecord | None" = None) -> None:
        self._others = others
        # A head that reads the target's state at the root has only its own below, and does worse there.
        self._hits: list[RunningMean] = [RunningMean(_HOPE, 8, 600) for _ in range(2)]
        self._trust: list[RunningMean] = [RunningMean(1.0, 8, 600) for _ in range(_TRUSTED_LEVELS)]
        if others:
            self._hits = [RunningMean(rate.value, 24, 100) for rate in others._hits]
            self._trust = [RunningMean(rate.value, 24, 100) for rate in others._trust]
        self._runners_up: list[RunningMean] = (
            others._runners_up if others else [RunningMean(share, 8, 300) for share in _RUNNERS_UP]
        )
        self._pace = RunningMean(others.pace, 6, 50) if others else RunningMean(1.4, 10, 300)
        self._last_step: tuple[int, int, float] | None = None
        self.saving = RunningMean(0.0, 8, 200)  # seconds for each token, if it keeps up with the text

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
    def trust(self) -> tuple[float, ...]:
        """What its own probabilities must be multiplied by, as in `DrafterPlan`."""
        return tuple(max(rate.value, 0.01) for rate in self._trust)

    def learn(self, feedback: list[DraftFeedback]) -> None:
        for depth, level_feedback in enumerate(feedback):
            self._hits[depth > 0].add(level_feedback.rank == 0, 1)
            self._trust[min(depth, _TRUSTED_LEVELS - 1)].add(level_feedback.rank == 0, level_feedback.prob)
        if self._others:
            self._others.learn(feedback)
            return
        for rank in (level_feedback.rank for level_feedback in feedback):
            for place, share in enumerate(self._runners_up[:rank], 1):
                share.add(rank == place, 1)

    def forecast(
        self, host_drafts: DraftTree, depth: int, branches: bool, min_prob: float, hopeful: bool
    ) -> list[float]:
        """The path probabilities to expect, best first, if the drafter grows `depth` levels beside these drafts."""
        first, deeper = (max(rate.value, _HOPE) if hopeful else rate.value for rate in self._hits)
        host_probs = _best_by_depth(host_drafts)
        path_probs = []
        trunk = 1.0
        for level in range(depth):
            host_prob = host_probs[level + 1] / host_probs[level] if level + 1 < len(host_probs) else 0.0
            prob = max(deeper if level else first, host_prob)
            missed = trunk * (1 - prob) * min(1.0, prob / _HOPE)
            for share in self._runners_up if branches else ():
                side = missed * share.value
                missed -= side
                path_probs += [
                    side * deeper**below for below in range(depth - level) if side * deeper**below >= min_prob
                ]
            trunk *= prob
            path_probs.append(trunk)
        return sorted(path_probs + host_probs[depth + 1 :], reverse=True)


def _best_by_depth(tree: DraftTree) -> list[float]:
    best = [1.0]
    for path_prob, mask in zip(tree.path_probs, tree.ancestor_masks(), strict=True):
        if mask.bit_count() == len(best):  # nodes come best first, and after their parents
            best.append(path_prob)
    return best


class AcceptanceStats:
    def __init__(self) -> None:
        self._kinds = {
            False: AcceptanceRecord(),
            True: AcceptanceRecord(),
        }  # sampled text is harder to foresee than greedy text
        self._requests: dict[str, AcceptanceRecord] = {}
        self._reply_length = RunningMean(200, 1, 50)

    def of(self, request: Request) -> AcceptanceRecord:
        if request.id not in self._requests:
            self._requests[request.id] = AcceptanceRecord(self._kinds[request.sampling.temperature > 0])
        return self._requests[request.id]

    def saving_to_come(self, sequence: Sequence) -> float:
        so_far = len(sequence.tokens) - len(sequence.request.prompt)
        usual = self._reply_length.value
        tokens = min(sequence.tokens_left, max(usual - so_far, usual / 2, so_far))
        return tokens * max(0.0, self.of(sequence.request).saving.value)

    def close(self, request: Request, length: int) -> None:
        if self._requests.pop(request.id, None):
            self._reply_length.add(length - len(request.prompt), 1)
