"""Brings the grown trees of guided requests to the host, which must mask them, and drops what their guides forbid."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from ....parallel.group import Group
from ...batch.packed_inputs import upload
from ...core.draft_tree import ROOT, DraftTree, Source
from ...core.scheduler_output import Draft, StepPlan


def prune(plan: StepPlan, nodes: Tensor, tp: Group, keep_all: bool) -> tuple[StepPlan, Tensor, dict[int, list[int]]]:
    """Waits for the drafter. In the plan that it returns, what is left of those trees is the host's guesses.

    Also returns the other trees' nodes, and by segment the nodes that were kept.
    """
    tokens, parents = nodes[:2].tolist()
    trees, others, start = {}, list[int](), 0
    for index, draft in plan.drafted:
        own = slice(start, start := start + draft.rows * draft.grows)
        if draft.grows and index in plan.guides:
            trees[index] = tokens[own], parents[own]
        else:
            others += range(own.start, own.stop)
    permitted = {
        index: list(range(len(tree[0]))) if keep_all else guide.permitted(*tree)
        for index, tree in trees.items()
        if (guide := plan.guides[index])
    }
    kept, segments = dict(tp.share(list(permitted.items()), "the permitted drafts")[0]), list(plan.segments)
    for index, (own_tokens, own_parents) in trees.items():
        tree, places = DraftTree(), {ROOT: ROOT}
        for node in kept[index]:
            places[node] = tree.add(own_tokens[node], places[own_parents[node]], 1.0, Source.MODEL)
        segments[index] = replace(segments[index], draft=Draft(tree))
    return replace(plan, segments=segments), nodes[:, upload(np.array(others, np.int64), nodes.device)], kept
