"""Brings the trees of requests with a grammar to the host, which must mask them, and drops what it forbids."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ....parallel.group import Group
from ...batch.packed_inputs import upload
from ...core.draft_tree import ROOT, DraftSource, DraftTree
from ...core.scheduler_output import DraftPlan, SchedulerOutput


def prune(
    scheduled: SchedulerOutput, nodes: Tensor, tp: Group, keep_all: bool
) -> tuple[SchedulerOutput, Tensor, dict[int, list[int]]]:
    """Waits for the drafter. In the output that it returns, what is left of those trees is host drafts.

    Also returns the other trees' nodes, and by segment the nodes that were kept.
    """
    tokens, parents = nodes[:2].tolist()
    trees = {}
    others = list[int]()
    start = 0
    for index, draft in scheduled.drafted:
        if not draft.grows:
            continue
        end = start + draft.rows
        if index in scheduled.grammar_matchers:
            trees[index] = tokens[start:end], parents[start:end]
        else:
            others += range(start, end)
        start = end
    permitted = {
        index: list(range(len(tree[0]))) if keep_all else grammar_matcher.permitted(*tree)
        for index, tree in trees.items()
        if (grammar_matcher := scheduled.grammar_matchers[index])
    }
    kept = dict(tp.broadcast_object(list(permitted.items()), "the permitted drafts"))
    scheduled_reqs = list(scheduled.scheduled_reqs)
    for index, (own_tokens, own_parents) in trees.items():
        tree = DraftTree()
        places = {ROOT: ROOT}
        for node in kept[index]:
            places[node] = tree.add(own_tokens[node], places[own_parents[node]], 1.0, DraftSource.MODEL)
        scheduled_reqs[index] = replace(scheduled_reqs[index], draft=DraftPlan(tree))
    return (
        replace(scheduled, scheduled_reqs=scheduled_reqs),
        nodes[:, upload(np.array(others, np.int64), nodes.device)],
        kept,
    )
