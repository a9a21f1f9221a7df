"""Carries out step plans on one device: propose, score, sample, accept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ...parallel.sync import Passes, StepFlags
from ..batch.async_output import Report
from ..batch.device_timer import Timeline
from ..batch.graphs import Graphs, Outputs, Recorder
from ..batch.image_inputs import Overlays
from ..batch.input_batch import Batch, BatchShape, Rows, batch_shape
from ..batch.packed_inputs import upload
from ..batch.request_states import Seats
from ..batch.sampling_metadata import SampledRows
from ..core.scheduler_output import StepLimits, StepPlan, StepResult, Transfers
from ..layers.decoder_layer import PassInputs
from ..layers.kv_cache import Pool, pool_of
from ..lora.slots import AdapterSlots
from ..models.decoder import Decoder
from ..sample.acceptance import Acceptance
from ..sample.prompt_scores import PromptScorer
from ..sample.sampler import Sampler
from ..spec_decode.drafter import Drafter
from ..spec_decode.recycling import Recycler, Recycling
from ..spec_decode.tree.autoregressive import ModelPasses
from ..spec_decode.tree.builder import Scored, Source
from ..spec_decode.tree.draft_batch import tree_form
from ..spec_decode.tree.runner import DraftRunner, Proposal, chain_logits
from .torch_threads import one_torch_thread


class KVMover(Protocol):
    def move(self, transfers: Transfers) -> None: ...


@dataclass(frozen=True)
class Models:
    ops: Ops
    target: Decoder
    drafter: Drafter | Recycling | None
    acceptance: Acceptance
    new_recorder: Callable[[], Recorder] | None = None  # with none, every pass runs eagerly and unpadded
    adapters: AdapterSlots | None = None


@dataclass(frozen=True, slots=True)
class Launched:
    timeline: Timeline
    report: Report
    lost_adapters: dict[bytes, str]


class Runner:
    """Only the passes are captured. What follows them varies with the requests, and is queued while they run."""

    def __init__(self, models: Models, mesh: Mesh, limits: StepLimits, blocks: int, block_size: int) -> None:
        self._ops, self._model, self._acceptance = models.ops, models.target, models.acceptance
        self.seats = Seats(mesh.device, limits.seats, self._model.max_length, block_size, scratch_block=blocks)
        self._cache = self._ops.allocate_kv(self._model.kv_shape(block_size), blocks + 1)
        self._sampler = Sampler(self._ops, models.acceptance, mesh.tp)
        self._scorer = PromptScorer(self._ops, self._model.head.logits, self.seats, limits.sampled_rows)
        new_recorder: Callable[[], Recorder | None] = models.new_recorder or (lambda: None)
        self._graphs, self._pad_context = Graphs(new_recorder()), self._model.max_length if models.new_recorder else 0
        self._drafter, self._drafts, self._adapters = models.drafter, None, models.adapters
        self.dock: KVMover | None = None
        self._features = models.drafter.features if models.drafter else None
        if models.drafter:
            # Kept logits would take a graph's memory many times over.
            recorder = None if self._acceptance.needs_draft_logits else new_recorder()
            self._drafts = DraftRunner(
                self._source(models.drafter, blocks + 1), self._ops, mesh.tp, self.seats, recorder
            )

    @property
    def pools(self) -> list[Pool]:
        return [pool_of(self._ops, self._cache), *(self._drafts.source.pools if self._drafts else ())]

    def flags(self, plan: StepPlan) -> StepFlags:
        draft_rows = plan.draft_rows
        return StepFlags(
            tokens=plan.rows,
            disable_speculation=not (draft_rows or any(draft.rows for _, draft in plan.drafted)),
            skip_propose=not draft_rows,
            need_hidden_states=self._features is not None,  # even at rest, so that the drafter can catch up
            draft_tokens=draft_rows,
            decodes=len(plan.segments) if plan.only_decodes else 0,
            trees=tuple(tree_form(plan)),
        )

    @one_torch_thread()
    def launch(self, plan: StepPlan, passes: Passes) -> Launched:
        """Queue the whole step. It waits for the device only if a guide must see what the drafter grew."""
        self._admit(plan)
        lost_adapters = self._load_adapters(plan)
        timeline, report = Timeline(self._ops.device), Report()
        proposal = self._drafts.propose(plan, passes) if self._drafts and passes.drafts else None
        timeline.mark("draft")
        if not passes.target:
            return Launched(timeline, report, lost_adapters)
        pruned = proposal.plan if proposal else plan
        batch = Batch(pruned, shape := batch_shape(pruned, passes, self._pad_context), self.seats)
        if proposal:
            batch.graft(proposal.nodes)
        score = partial(self._score, batch, shape, Overlays(plan.overlays, batch.row_starts, self._ops.device))
        rows, states, *features = self._graphs.run(shape if shape.padded else None, score, batch.inputs)
        batch.advance()
        self._scorer.score(plan, batch.row_starts, Rows(*rows), states, report)
        scored = Scored(Rows(*rows).slots, features[0] if features else None)
        if sampled := batch.sampled_rows(rows):
            logits = self._model.head.logits(states.index_select(0, sampled.rows))
            timeline.mark("score")
            taken = self._sample(plan, logits, sampled, proposal, report)
            scored = replace(scored, rows=sampled, logits=logits, taken=taken)
        if proposal:
            report.add(proposal.record, proposal.read)
        report.send()
        if self._drafts:
            self._drafts.source.observe(scored)
        timeline.mark("sample" if sampled else "score")
        return Launched(timeline, report, lost_adapters)

    def collect(self, step: Launched) -> StepResult:
        seconds = step.timeline.wait()
        times = seconds["draft"], seconds["score"], seconds["sample"]
        return step.report.read(StepResult([], *times, lost_adapters=step.lost_adapters))

    def _source(self, drafter: Drafter | Recycling, blocks: int) -> Source:
        if isinstance(drafter, Recycling):
            return Recycler(drafter, self._ops, self.seats)
        return ModelPasses(drafter, self._ops, self.seats, blocks, self._acceptance.needs_draft_logits)

    def _admit(self, plan: StepPlan) -> None:
        if self.dock and any(plan.transfers):
            self.dock.move(plan.transfers)
        self.seats.update(plan)
        if copies := [admission.copy for admission in plan.admissions if admission.copy]:
            shared, own = upload(np.array(copies), self._ops.device).unbind(1)
            for pages, _ in self.pools:
                pages[:, own] = pages[:, shared]
        if self._drafts:
            for admission in plan.admissions:
                self._drafts.source.admit(admission)

    def _load_adapters(self, plan: StepPlan) -> dict[bytes, str]:
        """Returns what went wrong."""
        wanted, slots = dict.fromkeys(one.adapter for one in plan.admissions if one.adapter), self._adapters
        return {seat.digest: why for seat in wanted if slots and (why := slots.fill(seat))}

    def _score(self, batch: Batch, shape: BatchShape, overlays: Overlays, inputs: Tensor) -> Outputs:
        (rows, layout), model, features, seats = batch.lay_out(inputs), self._model, self._features, self.seats
        own, adapters, rotations = Rows(*rows), None, None
        if self._adapters and (shape.padded or batch.has_adapters):  # a recording must serve any requests
            adapters = seats.adapters[own.seats]
        if model.rope_axes is not None:
            rotations = overlays.rotations(model.cos_sin, model.rope_axes, layout, seats.rope_shifts[own.seats])
        embedded, taps = overlays.cover(model.embedding.embed(own.tokens)), features.taps if features else ()
        states = model.forward(embedded, PassInputs(layout, self._cache, shape.group_rows, adapters, rotations), taps)
        return (rows, states.final, features.join(states)) if features else (rows, states.final)

    def _sample(
        self, plan: StepPlan, logits: Tensor, rows: SampledRows, proposal: Proposal | None, report: Report
    ) -> Tensor:
        """Leaves the accepted tokens and their KV in place for the next step. Returns `Scored.taken`."""
        drafted = None
        if proposal and proposal.logits is not None and isinstance(self._drafter, Drafter):
            drafted = chain_logits(plan, proposal.logits, self._drafter.token_ids, logits.shape[1])
        tokens, paths = self._sampler.sample(logits, rows, drafted, report)
        if any(draft.rows > 1 for _, draft in plan.drafted):  # a lone draft is already in its slot
            self._ops.compact_kv(self._cache, rows.trees, paths)
        taken = rows.roots + paths.clamp(min=0)
        self.seats.tokens[rows.seats, rows.positions[taken]] = tokens[taken].clamp(min=0)
        self.seats.lengths.index_add_(0, rows.seats, paths.clamp(0, 1))
        return taken
