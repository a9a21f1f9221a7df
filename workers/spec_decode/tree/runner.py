"""Grows a step's trees on one device, with no wait for it between their levels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....kernels.interface import Ops
from ....parallel.group import Group
from ....parallel.sync import ForwardPlan
from ...batch.async_output import Reader
from ...batch.graphs import GraphBackend, GraphRunner, Outputs
from ...batch.packed_inputs import upload
from ...batch.request_states import RequestStates
from ...core.scheduler_output import SchedulerOutput
from ...sample.acceptance import DraftLogits
from .builder import DeviceProposer, TreeBuilder
from .draft_batch import DraftBatch, draft_shape, pack_rows
from .pruning import prune
from .report import TreeReport


@dataclass(frozen=True, slots=True)
class Proposal:
    plan: SchedulerOutput  # as it stands after pruning
    nodes: Tensor  # of its grown trees, as `fill_trees` gives them
    record: Tensor
    read: Reader  # of that record
    logits: Tensor | None  # [levels, trees, the drafter's vocabulary], if the acceptance rule needs them


class DraftRunner:
    def __init__(
        self, source: DeviceProposer, ops: Ops, tp: Group, req_states: RequestStates, recorder: GraphBackend | None
    ) -> None:
        self.source = source
        self._ops = ops
        self._tp = tp
        self._req_states = req_states
        self._graphs = GraphRunner(recorder)
        self._pad_context = req_states.max_length if recorder else 0

    def propose(self, plan: SchedulerOutput, passes: ForwardPlan) -> Proposal | None:
        shape = draft_shape(plan, passes, self._pad_context)
        columns = pack_rows(plan, shape, self._req_states)

        def grow(inputs: Tensor) -> Outputs:
            rows = DraftBatch(columns.views(inputs), shape, self._req_states)
            logits = self.source.draft(rows, builder := TreeBuilder(self._ops, rows))
            return (*builder.finish(), *logits) if shape.form.depth else ()

        if not (outputs := self._graphs.run(shape if shape.partners else None, grow, columns.data)):
            return None
        nodes, record, *logits = outputs
        count = sum(work.nodes for _, work in plan.works)
        nodes = self._tp.broadcast(nodes[:, :count].contiguous()) if count else nodes[:, :0]
        record = torch.cat([nodes[4].int(), record])
        pruned = plan
        kept = dict[int, list[int]]()
        if any(plan.scheduled_reqs[index].draft.grows for index in plan.grammar_matchers):
            # Rejection sampling keeps the distribution only if it sees every draft that was drawn.
            pruned, nodes, kept = prune(plan, nodes, self._tp, keep_all=bool(logits))
        read = TreeReport(plan, shape.form, count, kept).read
        return Proposal(pruned, nodes, record, read, torch.stack(logits) if logits else None)


def chain_logits(plan: SchedulerOutput, logits: Tensor, token_ids: Tensor | None, vocab_size: int) -> DraftLogits:
    """For each node of trees that are chains, the logits that it was drawn from."""
    places = []
    row = 0
    tree = 0
    for segment in plan.scheduled_reqs:
        if work := segment.draft.model:
            places += [(row + 1 + level, level, tree) for level in range(work.depth)]
            tree += 1
        row += segment.samples + segment.draft.rows
    nodes, levels, trees = upload(np.array(places), logits.device).unbind(1)
    whole = logits.new_full((len(places), vocab_size), -torch.inf)
    whole[:, slice(logits.shape[2]) if token_ids is None else token_ids.long()] = logits[levels, trees]
    return DraftLogits(nodes, whole)
