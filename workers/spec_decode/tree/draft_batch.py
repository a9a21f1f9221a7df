"""Lays out the drafter's passes for a step. As in the target's batch, the device works out where the rows stand.

Every level has rows for every tree. A tree that is already as deep as it may get reads in the scratch row.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....kernels.interface import AttentionMetadata, Candidates
from ....parallel.sync import ForwardPlan
from ...batch.buckets import BUCKETS, bucket
from ...batch.packed_inputs import PackedInputs, spread
from ...batch.request_states import RequestStates
from ...core.draft_tree import MAX_NODES, ROOT
from ...core.scheduler_output import SchedulerOutput

_FEWEST_ROWS = 16  # of a padded first pass. They cost no more than one, and spare graphs.


class TreeForm(NamedTuple):
    trees: int = 0
    depth: int = 0
    width: int = 1
    choices: int = 1
    host_drafts: int = 0  # columns of the candidates that are the host's


def tree_form(scheduled: SchedulerOutput) -> TreeForm:
    if not scheduled.drafter_plans:
        return TreeForm()
    first = scheduled.drafter_plans[0][1]
    depth = max(plan.depth for _, plan in scheduled.drafter_plans)
    host_drafts = max(len(request.draft.host_drafts) for request, _ in scheduled.drafter_plans)
    return TreeForm(len(scheduled.drafter_plans), depth, first.width, first.choices, host_drafts)


class DraftShape(NamedTuple):
    """All that the host fixes of the drafter's passes."""

    form: TreeForm
    rows: int  # of the first pass
    widest: int
    context: int
    group_rows: tuple[int, ...]  # of each pass
    partners: tuple[TreeForm, ...] = ()  # if it is padded: so that all have a new shape whenever one has


def draft_shape(scheduled: SchedulerOutput, passes: ForwardPlan, pad_context: int) -> DraftShape:
    local_form = tree_form(scheduled)
    group_rows = tuple(draft_pass.group_tokens for draft_pass in passes.drafts)
    if pad_context and max(group_rows) <= BUCKETS[-1]:
        forms = [TreeForm(*flags.trees) for flags in passes.partners]
        count = bucket(max(form.trees for form in forms))
        rows = bucket(max(_FEWEST_ROWS, group_rows[0]))
        local_form, *forms = (form._replace(trees=count, host_drafts=MAX_NODES) for form in (local_form, *forms))
        deeper = [count * max(form.width for form in forms)] * (len(group_rows) - 1)
        return DraftShape(local_form, rows, rows, pad_context, (rows, *deeper), tuple(forms))
    if not scheduled.drafter_plans:
        return DraftShape(TreeForm(1), 1, 1, 1, group_rows)
    context = (
        max(request.start + request.num_new_tokens for request, _ in scheduled.drafter_plans)
        + local_form.depth * local_form.width
    )
    local_form = local_form._replace(host_drafts=local_form.host_drafts and MAX_NODES)  # so that shapes come again
    num_tokens = [plan.tokens for _, plan in scheduled.drafter_plans]
    return DraftShape(local_form, sum(num_tokens), max(num_tokens), context, group_rows)


def pack_rows(
    scheduled: SchedulerOutput, shape: DraftShape, req_states: RequestStates, catches_up: bool = False
) -> PackedInputs:
    """The first pass has one more segment than there are trees, for its padding.

    Unless the drafter `catches_up`, a tree that does not grow is padding too: its token may have KV by now.
    """
    form = shape.form
    segments = np.zeros((6, form.trees + 1), np.int32)
    trust = np.zeros((max(1, form.depth), form.trees), np.float32)
    owners, sizes, ends, _, _, nodes = segments
    owners[:] = req_states.scratch
    columns = form.host_drafts + form.choices * (1 + (form.depth - 1) * form.width) if form.depth else 0
    candidates = np.zeros((3, form.trees, columns), np.int32)
    candidates[1] = ROOT
    for tree, (request, plan) in enumerate(scheduled.drafter_plans):
        if not (plan.depth or catches_up):
            sizes[tree] = ends[tree] = plan.tokens
            continue
        segments[:, tree] = (request.req_index, plan.tokens, plan.end, plan.first_key, plan.depth, plan.nodes)
        trust[:, tree] = plan.trust[-1]
        trust[: len(plan.trust), tree] = plan.trust[: len(trust)]
        if plan.depth and (host_drafts := request.draft.host_drafts):
            candidates[:2, tree, : len(host_drafts)] = host_drafts.tokens, host_drafts.parents
            candidates[2, tree, : len(host_drafts)] = np.array(host_drafts.probs(), np.float32).view(np.int32)
    sizes[-1] = ends[-1] = shape.rows - sizes.sum()
    starts, runs, offsets = spread(sizes)
    offsets[starts[-2] :] = 0
    return PackedInputs(
        req_states.device,
        np.int32,
        segments=segments,
        starts=starts,
        rows=np.stack([runs, offsets]),
        last_rows=np.maximum(starts[1:-1] - 1, 0),
        node_starts=np.cumsum(nodes) - nodes,
        trust=trust.view(np.int32),
        candidates=candidates,
    )


@dataclass(frozen=True, slots=True)
class Level:
    layout: AttentionMetadata  # below the first level, its ancestors are left for the frontier to fill in
    req_indices: Tensor  # of each row that has logits
    positions: Tensor  # of the tokens that those draw
    row_req_indices: Tensor  # of every row
    kv_indices: Tensor  # likewise


class DraftBatch:
    """Takes only the shape from the host, so it can be captured."""

    def __init__(self, views: dict[str, Tensor], shape: DraftShape, req_states: RequestStates) -> None:
        self.shape = shape
        self.form = shape.form
        self._tables = req_states
        count = shape.form.trees
        owners, sizes, ends, first_keys, depths, nodes = views["segments"]
        ends = torch.where(depths > 0, req_states.lengths[owners] + 1, ends)
        runs, offsets = views["rows"]
        starts = ends - sizes
        self._row_req_indices = owners[runs]
        self._indices = starts[runs] + offsets
        self._segments = views["starts"], starts, ends, owners, first_keys

        self.tokens = req_states.tokens[self._row_req_indices, self._indices]
        self.last_rows = views["last_rows"]
        self.req_indices = owners[:count]
        self._ends = ends[:count]
        self._first_keys = first_keys[:count]
        self.counts = nodes[:count]
        self.starts = views["node_starts"][:count]
        tokens, parents, probs = views["candidates"]
        self.candidates = Candidates(tokens, parents, probs.view(torch.float32))
        self._growing = depths[:count] > self._count_to(self.form.depth)[:, None]
        self._has_tree = depths[:count] > 0
        self.trust = views["trust"].view(torch.float32)[: self.form.depth] * self._growing  # at each level

    def first_level(self) -> Level:
        slots = self._tables.slots(self._row_req_indices, self._indices)
        layout = self._layout(self._indices, slots, self.shape.widest, *self._segments)
        return Level(layout, self.req_indices, self._ends, self._row_req_indices, self._indices)

    def blocks(self, size: int) -> AttentionMetadata:
        """So many rows behind each tree's known tokens, laid out as if they were known too."""
        req_indices = torch.where(self._has_tree, self.req_indices, self._tables.scratch)
        starts = torch.where(self._has_tree, self._ends, 1)
        positions = starts[:, None] + self._count_to(size)
        slots = self._tables.slots(req_indices[:, None], positions).flatten()
        row_starts = self._count_to(self.form.trees + 1) * size
        first_keys = torch.where(self._has_tree, self._first_keys, 1)
        layout = self._layout(
            positions.flatten(), slots, size, row_starts, starts, starts + size, req_indices, first_keys
        )
        return replace(layout, max_kv_length=self.shape.context + size)

    def slots_before(self) -> Tensor:
        """Of the position before each row of the first pass."""
        return self._tables.slots(self._row_req_indices, (self._indices - 1).clamp(min=0))

    def deeper_levels(self) -> list[Level]:
        """Worked out together, as [levels, trees, width]."""
        (count, depth, width, *_) = self.form
        growing = self._growing[1:]
        if depth < 2:
            return []
        req_indices = torch.where(growing, self.req_indices, self._tables.scratch)
        ends = torch.where(growing, self._ends, 1)
        levels = self._count_to(depth - 1)[:, None]
        places = self._count_to(width)
        kv_starts = ends + levels * width
        first_keys = self._first_keys * growing
        row_starts = self._count_to(count + 1)
        row_req_indices, positions = (
            (tensor[..., None] + 0 * places).flatten(1) for tensor in (req_indices, ends + levels)
        )
        kv_indices = (kv_starts[..., None] + places).flatten(1)
        slots = self._tables.slots(row_req_indices, kv_indices)
        drawn = positions + 1
        row_starts *= width
        return [
            Level(
                self._layout(
                    positions[at],
                    slots[at],
                    width,
                    row_starts,
                    kv_starts[at],
                    ends[at],
                    req_indices[at],
                    first_keys[at],
                ),
                row_req_indices[at],
                drawn[at],
                row_req_indices[at],
                kv_indices[at],
            )
            for at in range(depth - 1)
        ]

    def _layout(
        self,
        positions: Tensor,
        slots: Tensor,
        widest: int,
        row_starts: Tensor,
        kv_starts: Tensor,
        ends: Tensor,
        req_indices: Tensor,
        first_keys: Tensor,
    ) -> AttentionMetadata:
        ancestors = torch.zeros_like(slots, dtype=torch.int64)
        tables = self._tables.blocks
        return AttentionMetadata(
            positions,
            slots,
            ancestors,
            row_starts,
            kv_starts,
            ends,
            req_indices,
            tables,
            widest,
            self.shape.context,
            first_keys,
        )

    def _count_to(self, end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=self._tables.device)


def idle_rows(req_states: RequestStates) -> DraftBatch:
    """One row of padding, for a pass that only other ranks need."""
    shape = DraftShape(TreeForm(1), 1, 1, 1, ())
    columns = pack_rows(SchedulerOutput([], []), shape, req_states)
    return DraftBatch(columns.views(), shape, req_states)
