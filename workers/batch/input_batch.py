"""A scheduler's output as the model's tensors. The host counts rows, and the device works out where they stand."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import AttentionMetadata, Ops, RowPlan, Trees
from ...parallel.sync import ForwardPlan
from ..core.scheduler_output import SchedulerOutput
from .buckets import BUCKETS, bucket
from .packed_inputs import PackedInputs, spread, upload
from .request_states import RequestStates
from .sampling_metadata import SamplingMetadata

_KNOWN = (-1, -2, 0, 0)  # a known token in the columns of `fill_trees`: id (the device has it), parent, depth, mask


class BatchShape(NamedTuple):
    """All that the host fixes of the target's pass."""

    rows: int
    segments: int
    widest: int  # rows of a segment, at most
    context: int  # at most
    group_rows: int
    padded: bool = False


def batch_shape(scheduled: SchedulerOutput, passes: ForwardPlan, pad_context: int) -> BatchShape:
    """With a `pad_context`, a step that only decodes gets a shape that others have too, the same on every partner."""
    working = [flags for flags in passes.partners if flags.has_work]
    most = max(flags.tokens for flags in working)
    if pad_context and most <= BUCKETS[-1] and all(flags.decodes for flags in working):
        rows = bucket(most)
        if all(flags.tokens == flags.decodes for flags in working):
            return BatchShape(rows, rows, 1, pad_context, rows, True)
        segments = min(rows, 1 << max(flags.decodes for flags in working).bit_length())  # one is for the padding
        return BatchShape(rows, segments, rows, pad_context, rows, True)
    if not scheduled.scheduled_reqs:
        return BatchShape(1, 1, 1, 1, most)
    sizes = [request.num_new_tokens + request.draft.rows for request in scheduled.scheduled_reqs]
    context = max([request.start + size for request, size in zip(scheduled.scheduled_reqs, sizes, strict=True)])
    return BatchShape(scheduled.rows, len(sizes), max(sizes), context, most)


class Rows(NamedTuple):
    """int32, with an entry for each row."""

    tokens: Tensor
    positions: Tensor
    slots: Tensor
    req_indices: Tensor
    parents: Tensor  # counted from its tree's root, which has -1
    next_positions: Tensor


class InputBatch:
    def __init__(self, scheduled: SchedulerOutput, shape: BatchShape, req_states: RequestStates, ops: Ops) -> None:
        self._ops = ops
        self._scheduled = scheduled
        self._shape = shape
        self._req_states = req_states
        count = len(scheduled.scheduled_reqs)
        padding = shape.rows - scheduled.rows
        segments = np.zeros((2, shape.segments), np.int64)
        owners, num_new_tokens = segments
        owners[:count] = [request.req_index for request in scheduled.scheduled_reqs]
        owners[count:] = req_states.scratch
        num_new_tokens[:count] = (
            1 if scheduled.only_decodes else [request.num_new_tokens for request in scheduled.scheduled_reqs]
        )
        if padding and shape.widest == 1:
            num_new_tokens[count : count + padding] = 1
        elif padding:
            num_new_tokens[count] = padding
        sizes = num_new_tokens.copy()
        for index, draft in scheduled.drafted:
            sizes[index] += draft.rows
        starts, runs, offsets = spread(sizes)
        offsets[scheduled.rows :] = 0

        nodes = np.array(_KNOWN).repeat(shape.rows).reshape(4, -1)
        self._grown: list[int] = []  # the rows that wait for the drafter's nodes
        for index, draft in scheduled.drafted:
            end = starts[index + 1]
            host_drafts = draft.host_drafts
            if draft.grows:
                self._grown += range(end - draft.rows, end)
            elif draft.rows:
                masks = host_drafts.ancestor_masks()
                nodes[:, end - draft.rows : end] = (
                    host_drafts.tokens,
                    host_drafts.parents,
                    [*map(int.bit_count, masks)],
                    masks,
                )
        rows = np.stack([owners[runs], offsets, np.minimum(offsets, num_new_tokens[runs] - 1)])
        self._packed = PackedInputs(
            req_states.device, np.int64, nodes=nodes, rows=rows, segments=segments, starts=starts
        )
        self._owners = owners[:count]
        self._tree_sizes = (sizes - num_new_tokens + 1)[:count]
        self.inputs = self._packed.data
        self.row_starts = starts[: count + 1]

    @cached_property
    def _views(self) -> dict[str, Tensor]:
        """A step that is replayed whole never needs them."""
        return self._packed.views()

    @property
    def has_adapters(self) -> bool:
        return not self._req_states.adapted.isdisjoint(self._owners.tolist())

    def graft(self, nodes: Tensor) -> None:
        """Fill in the grown rows, from the result of `fill_trees`."""
        grown = upload(np.array(self._grown, np.int64), self._req_states.device)
        self._views["nodes"].index_copy_(1, grown, nodes[:4])

    def lay_out(self) -> tuple[Tensor, AttentionMetadata]:
        """Returns the `Rows` as one tensor. It takes only the shape from the host, so it can be captured."""
        plan = RowPlan(**self._views)
        rows, (req_indices, kv_starts, tree_starts), row_starts = self._ops.lay_out(plan, self._req_states.tables)
        columns = Rows(*rows)
        return rows, AttentionMetadata(
            positions=columns.positions,
            slots=columns.slots,
            ancestors=plan.nodes[3],
            row_starts=row_starts,
            kv_starts=kv_starts,
            tree_starts=tree_starts,
            req_indices=req_indices,
            block_tables=self._req_states.blocks,
            max_segment_rows=self._shape.widest,
            max_kv_length=self._shape.context,
        )

    def window_layout(self, layout: AttentionMetadata) -> AttentionMetadata | None:
        """What `lay_out` gave, in the blocks of the window pool. It can be captured too."""
        tables = self._req_states
        if tables.window_blocks is None:
            return None
        req_indices, offsets, _ = self._views["rows"]
        slots = tables.slots(req_indices, tables.lengths[req_indices] + offsets, tables.window_blocks)
        return replace(layout, slots=slots.int(), block_tables=tables.window_blocks)

    def sampled_rows(self, rows: Tensor) -> SamplingMetadata | None:
        """`rows` is what `lay_out` gave."""
        scheduled = self._scheduled
        special = self._req_states.settings
        sampling = np.arange(len(scheduled.scheduled_reqs))
        sampling = (
            sampling if scheduled.only_decodes else sampling[[request.samples for request in scheduled.scheduled_reqs]]
        )
        if not len(sampling):
            return None
        sizes = self._tree_sizes[sampling]
        starts, trees, places = spread(sizes)
        firsts = self.row_starts[sampling + 1] - sizes
        columns = PackedInputs(
            self._req_states.device, np.int32, rows=firsts[trees] + places, roots=starts[trees], starts=starts
        )
        views = columns.views()
        sampled = Rows(*(rows if len(trees) == rows.shape[1] else rows.index_select(1, views["rows"])))
        segments = [scheduled.scheduled_reqs[index] for index in sampling.tolist()] if special else []
        return SamplingMetadata(
            rows=views["rows"],
            req_indices=sampled.req_indices,
            positions=sampled.next_positions,
            roots=views["roots"],
            trees=Trees(views["starts"], sampled.tokens, sampled.parents, sampled.slots),
            table=self._req_states.sampling,
            ancestors=self._views["nodes"][3],
            known_tokens=self._req_states.tokens,
            may_have_drafts=len(trees) > len(sizes),
            tree_starts=starts,
            most_lengths=np.array([request.start + request.num_new_tokens for request in segments]),
            settings={
                tree: special[request.req_index]
                for tree, request in enumerate(segments)
                if request.req_index in special
            },
            grammars={
                int(sampling.searchsorted(index)): (grammar_matcher, scheduled.scheduled_reqs[index].draft.host_drafts)
                for index, grammar_matcher in scheduled.grammar_matchers.items()
                if grammar_matcher
            },
        )

    def all_rows(self, rows: Tensor) -> SamplingMetadata:
        """As `sampled_rows`, for a step that only decodes with the table's settings. It can be captured too."""
        columns = Rows(*rows)
        shape = self._shape
        if shape.padded or shape.segments not in (1, shape.rows):
            places = torch.arange(shape.rows, dtype=torch.int32, device=rows.device)
            roots = places - self._views["rows"][1].int()
            starts = self._views["starts"].int()
        else:  # constants, which a CPU's graph need not compute again
            tables = np.arange(shape.rows), np.arange(shape.rows) % shape.segments, self.row_starts
            places, roots, starts = (upload(table.astype(np.int32), rows.device) for table in tables)
        return SamplingMetadata(
            rows=places,
            req_indices=columns.req_indices,
            positions=columns.next_positions,
            roots=roots,
            trees=Trees(starts, columns.tokens, columns.parents, columns.slots),
            table=self._req_states.sampling,
            ancestors=self._views["nodes"][3],
            known_tokens=self._req_states.tokens,
            may_have_drafts=shape.widest > 1,
        )

    def advance(self) -> None:
        """The known tokens have KV now. It can be captured too."""
        owners, num_new_tokens = self._views["segments"]
        if self._shape.padded or not len(self._owners):
            num_new_tokens = num_new_tokens * (owners != self._req_states.scratch)
        self._ops.advance(self._req_states.tables, owners, num_new_tokens)
