"""Grows a step's trees on one device, with no wait for it between their levels."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ....kernels.interface import Ops
from ....parallel.group import Group
from ....parallel.sync import ForwardPlan
from ...batch.async_output import Reader
from ...batch.graphs import MOST_UNPADDED_ROWS, GraphBackend, GraphRunner
from ...batch.packed_inputs import upload
from ...batch.request_states import RequestStates
from ...core.scheduler_output import SchedulerOutput
from ...layers.kv_cache import ModelCache
from ...sample.acceptance import DraftLogits
from ..device_proposer import ProposerFactory
from .builder import TreeBuilder
from .draft_batch import DraftBatch, DraftShape, draft_shape, pack_rows
from .pruning import prune
from .report import TreeReport


@dataclass(frozen=True, slots=True)
class Proposal:
    pruned: SchedulerOutput  # less the nodes that grammars forbid
    nodes: Tensor  # of its grown trees, as `fill_trees` gives them
    record: Tensor
    read: Reader  # of that record
    logits: Tensor | None  # [levels, trees, the drafter's vocabulary], if the acceptance rule needs them


class DraftRunner:
    def __init__(
        self,
        drafter: ProposerFactory,
        ops: Ops,
        tp: Group,
        req_states: RequestStates,
        target_cache: ModelCache,
        graph_backend: GraphBackend | None,
        pad_context: int,
    ) -> None:
        self.proposer = drafter.create(req_states, target_cache)
        self._drafter = drafter
        self._ops = ops
        self._tp = tp
        self._req_states = req_states
        self._graphs = GraphRunner(graph_backend)
        self._pad_context = pad_context if graph_backend else 0

    def pass_sizes(self, scheduled: SchedulerOutput) -> tuple[int, ...]:
        return self._drafter.spec.passes_for([plan for _, plan in scheduled.drafter_plans])

    def propose(self, scheduled: SchedulerOutput, passes: ForwardPlan) -> Proposal | None:
        shape = draft_shape(scheduled, passes, self._pad_context)
        packed = pack_rows(scheduled, shape, self._req_states, self._drafter.spec.reads_context)

        def grow() -> tuple[Tensor, ...]:
            batch = DraftBatch(packed.views(), shape, self._req_states)
            tree = TreeBuilder(self._ops, batch)
            logits = self.proposer.propose(batch, tree)
            return (*tree.finish(), *logits) if shape.form.depth else ()

        outputs = self._graphs.run(self._graph_key(shape), grow, packed.data)
        if not outputs:
            return None
        nodes, record, *logits = outputs
        num_nodes = sum(plan.nodes for _, plan in scheduled.drafter_plans)
        nodes = self._tp.broadcast(nodes[:, :num_nodes].contiguous()) if num_nodes else nodes[:, :0]
        record = torch.cat([nodes[4].int(), record])
        pruned = scheduled
        kept: dict[int, list[int]] = {}
        if any(scheduled.scheduled_reqs[index].draft.grows for index in scheduled.grammar_matchers):
            # Rejection sampling keeps the distribution only if it sees every draft that was drawn.
            pruned, nodes, kept = prune(scheduled, nodes, self._tp, keep_all=bool(logits))
        read = TreeReport(scheduled, shape.form, num_nodes, kept).read
        return Proposal(pruned, nodes, record, read, torch.stack(logits) if logits else None)

    def _graph_key(self, shape: DraftShape) -> DraftShape | None:
        if self._pad_context:
            return shape if shape.partners else None
        return shape._replace(widest=0, context=0) if shape.rows <= MOST_UNPADDED_ROWS else None

    def chain_logits(self, scheduled: SchedulerOutput, logits: Tensor, vocab_size: int) -> DraftLogits:
        """For each node of trees that are chains, the logits that it was drawn from."""
        places = []
        row = 0
        tree = 0
        for request in scheduled.scheduled_reqs:
            if plan := request.draft.model:
                places += [(row + 1 + level, level, tree) for level in range(plan.depth)]
                tree += 1
            row += request.samples + request.draft.rows
        nodes, levels, trees = upload(np.array(places), logits.device).unbind(1)
        token_ids = self._drafter.token_ids
        columns = slice(logits.shape[2]) if token_ids is None else token_ids.long()
        whole = logits.new_full((len(places), vocab_size), -torch.inf)
        whole[:, columns] = logits[levels, trees]
        return DraftLogits(nodes, whole)
