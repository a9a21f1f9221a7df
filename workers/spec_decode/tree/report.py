"""What the host learns of the trees that the device grew. It travels in the step's one read."""

import numpy as np

from ...core.draft_tree import ROOT, DraftSource, DraftTree
from ...core.scheduler_output import DraftFeedback, ModelRunnerOutput, SchedulerOutput
from .draft_batch import TreeForm

_Level = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each tree: the columns that the drafter read, its choices at each, and its first choice's probability."""


class TreeReport:
    def __init__(self, scheduled: SchedulerOutput, form: TreeForm, nodes: int, kept: dict[int, list[int]]) -> None:
        """`kept` has, by segment, the nodes that were verified of each tree that was pruned."""
        self._scheduled = scheduled
        self._form = form
        self._nodes = nodes
        self._kept = kept

    def read(self, report: np.ndarray, result: ModelRunnerOutput) -> None:
        """The report has each node's column among the candidates, and then the record of the trees' growth."""
        picks = report[: self._nodes].tolist()
        levels = self._levels(report[self._nodes :])
        remaining = iter(result.accepted)
        tree = 0
        for index, request in enumerate(self._scheduled.scheduled_reqs):
            accepted = next(remaining) if request.samples else None
            plan = request.draft.model
            if accepted and plan and plan.depth:
                tree_picks = picks[: plan.nodes]
                picks = picks[plan.nodes :]
                accepted.picks = [tree_picks[node] for node in self._kept[index]] if index in self._kept else tree_picks
                path = [ROOT, *(accepted.picks[node] for node in accepted.nodes)]
                accepted.feedback = _feedback(path, accepted.tokens, levels[: plan.depth], tree)
            elif plan and plan.depth:
                result.chains[index] = _chain(levels[: plan.depth], tree)
            tree += plan is not None

    def _levels(self, record: np.ndarray) -> list[_Level]:
        (trees, depth, width, choices, _) = self._form
        levels = []
        for places in [trees] + [trees * width] * (depth - 1):
            columns, tokens, probs, record = np.split(record, [places, places * (1 + choices), places * (2 + choices)])
            levels.append(
                (
                    columns.reshape(trees, -1),
                    tokens.reshape(trees, -1, choices),
                    probs.view(np.float32).reshape(trees, -1),
                )
            )
        return levels


def _chain(levels: list[_Level], tree: int) -> DraftTree:
    chain = DraftTree()
    path_prob = 1.0
    for depth, (_, tokens, probs) in enumerate(levels):
        if not (path_prob := path_prob * float(probs[tree, 0])) > 0:
            break
        chain.add(int(tokens[tree, 0, 0]), ROOT + depth, path_prob, DraftSource.MODEL)
    return chain


def _feedback(path: list[int], sampled: list[int], levels: list[_Level], tree: int) -> list[DraftFeedback]:
    feedback = []
    for column, token, (columns, tokens, probs) in zip(path, sampled, levels, strict=False):
        if column not in (read := columns[tree].tolist()):
            break
        choices = tokens[tree, read.index(column)].tolist()
        feedback.append(
            DraftFeedback(choices.index(token) if token in choices else None, float(probs[tree, read.index(column)]))
        )
    return feedback
