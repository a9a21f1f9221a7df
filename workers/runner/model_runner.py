"""Carries out step plans on one device: propose, score, sample, accept."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np
from torch import Tensor

from ...kernels.interface import Ops
from ...parallel.mesh import Mesh
from ...parallel.sync import ForwardPlan, StepFlags
from ..batch.async_output import AsyncOutput
from ..batch.device_timer import DeviceTimer
from ..batch.graphs import GraphBackend, GraphRunner, Outputs
from ..batch.image_inputs import ImageInputs
from ..batch.input_batch import BatchShape, InputBatch, Rows, batch_shape
from ..batch.packed_inputs import upload
from ..batch.request_states import RequestStates
from ..batch.sampling_metadata import SamplingMetadata
from ..core.scheduler_output import BatchLimits, KVTransfers, ModelRunnerOutput, SchedulerOutput
from ..layers.decoder_layer import ForwardBatch
from ..layers.kv_cache import Pool
from ..lora.slots import LoRAManager
from ..models.decoder import Decoder
from ..sample.acceptance import Acceptance
from ..sample.prompt_scores import PromptScorer
from ..sample.sampler import Sampler
from ..spec_decode.drafter import Drafter
from ..spec_decode.recycling import Recycler, Recycling
from ..spec_decode.tree.autoregressive import AutoregressiveProposer
from ..spec_decode.tree.builder import DeviceProposer, VerifyOutput
from ..spec_decode.tree.draft_batch import tree_form
from ..spec_decode.tree.runner import DraftRunner, Proposal, chain_logits
from .torch_threads import one_torch_thread


class KVMover(Protocol):
    def start(self, meta: KVTransfers) -> None: ...


@dataclass(frozen=True)
class Models:
    ops: Ops
    target: Decoder
    drafter: Drafter | Recycling | None
    acceptance: Acceptance
    new_graph_backend: Callable[[], GraphBackend] | None = None  # with none, every pass runs eagerly and unpadded
    adapters: LoRAManager | None = None


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    timer: DeviceTimer
    report: AsyncOutput
    lost_adapters: dict[bytes, str]


class ModelRunner:
    """Only the passes are captured. What follows them varies with the requests, and is queued while they run."""

    def __init__(self, models: Models, mesh: Mesh, limits: BatchLimits, blocks: int, block_size: int) -> None:
        self._ops = models.ops
        self._model = models.target
        self._acceptance = models.acceptance
        self.req_states = RequestStates(
            mesh.device, limits.max_num_seqs, self._model.max_length, block_size, scratch_block=blocks
        )
        self._cache = self._model.allocate_cache(blocks + 1, block_size)
        self._sampler = Sampler(self._ops, models.acceptance, mesh.tp)
        self._scorer = PromptScorer(self._ops, self._model.head.logits, self.req_states, limits.sampled_rows)
        new_graph_backend: Callable[[], GraphBackend | None] = models.new_graph_backend or (lambda: None)
        self._graphs = GraphRunner(new_graph_backend())
        self._pad_context = self._model.max_length if models.new_graph_backend else 0
        self._drafter = models.drafter
        self._drafts = None
        self._adapters = models.adapters
        self.kv_worker: KVMover | None = None
        self._features = models.drafter.tap if models.drafter else None
        if models.drafter:
            # Kept logits would take a graph's memory many times over.
            recorder = None if self._acceptance.needs_draft_logits else new_graph_backend()
            self._drafts = DraftRunner(
                self._source(models.drafter, blocks + 1), self._ops, mesh.tp, self.req_states, recorder
            )

    @property
    def pools(self) -> list[Pool]:
        return [*self._cache.pools, *(self._drafts.source.pools if self._drafts else ())]

    def flags(self, plan: SchedulerOutput) -> StepFlags:
        draft_rows = plan.draft_rows
        return StepFlags(
            tokens=plan.rows,
            disable_speculation=not (draft_rows or any(draft.rows for _, draft in plan.drafted)),
            skip_propose=not draft_rows,
            need_hidden_states=self._features is not None,  # even at rest, so that the drafter can catch up
            draft_tokens=draft_rows,
            decodes=len(plan.scheduled_reqs) if plan.only_decodes else 0,
            trees=tuple(tree_form(plan)),
        )

    @one_torch_thread()
    def launch(self, plan: SchedulerOutput, passes: ForwardPlan) -> LaunchedStep:
        """Queue the whole step. It waits for the device only if a guide must see what the drafter grew."""
        self._admit(plan)
        lost_adapters = self._load_adapters(plan)
        timer = DeviceTimer(self._ops.device)
        report = AsyncOutput()
        proposal = self._drafts.propose(plan, passes) if self._drafts and passes.drafts else None
        timer.mark("draft")
        if not passes.target:
            return LaunchedStep(timer, report, lost_adapters)
        pruned = proposal.plan if proposal else plan
        batch = InputBatch(pruned, shape := batch_shape(pruned, passes, self._pad_context), self.req_states)
        if proposal:
            batch.graft(proposal.nodes)
        score = partial(self._score, batch, shape, ImageInputs(plan.image_slices, batch.row_starts, self._ops.device))
        rows, states, *features = self._graphs.run(shape if shape.padded else None, score, batch.inputs)
        batch.advance()
        self._scorer.score(plan, batch.row_starts, Rows(*rows), states, report)
        scored = VerifyOutput(Rows(*rows).slots, features[0] if features else None)
        if sampled := batch.sampled_rows(rows):
            logits = self._model.head.logits(states.index_select(0, sampled.rows))
            timer.mark("score")
            taken = self._sample(plan, logits, sampled, proposal, report)
            scored = replace(scored, rows=sampled, logits=logits, taken=taken)
        if proposal:
            report.add(proposal.record, proposal.read)
        report.send()
        if self._drafts:
            self._drafts.source.observe(scored)
        timer.mark("sample" if sampled else "score")
        return LaunchedStep(timer, report, lost_adapters)

    def collect(self, step: LaunchedStep) -> ModelRunnerOutput:
        seconds = step.timer.wait()
        times = seconds["draft"], seconds["score"], seconds["sample"]
        return step.report.read(ModelRunnerOutput([], *times, lost_adapters=step.lost_adapters))

    def _source(self, drafter: Drafter | Recycling, blocks: int) -> DeviceProposer:
        if isinstance(drafter, Recycling):
            return Recycler(drafter, self._ops, self.req_states)
        return AutoregressiveProposer(drafter, self._ops, self.req_states, blocks, self._acceptance.needs_draft_logits)

    def _admit(self, plan: SchedulerOutput) -> None:
        if self.kv_worker and any(plan.transfers):
            self.kv_worker.start(plan.transfers)
        self.req_states.update(plan)
        if copies := [new_req.copy for new_req in plan.new_reqs if new_req.copy]:
            shared, own = upload(np.array(copies), self._ops.device).unbind(1)
            for pages, _ in self.pools:
                pages[:, own] = pages[:, shared]
        if self._drafts:
            for new_req in plan.new_reqs:
                self._drafts.source.admit(new_req)

    def _load_adapters(self, plan: SchedulerOutput) -> dict[bytes, str]:
        """Returns what went wrong."""
        wanted = dict.fromkeys(one.adapter for one in plan.new_reqs if one.adapter)
        slots = self._adapters
        return {req_index.digest: why for req_index in wanted if slots and (why := slots.fill(req_index))}

    def _score(self, batch: InputBatch, shape: BatchShape, image_slices: ImageInputs, inputs: Tensor) -> Outputs:
        (rows, layout) = batch.lay_out(inputs)
        model = self._model
        features = self._features
        req_states = self.req_states
        own = Rows(*rows)
        adapters = None
        rotations = None
        if self._adapters and (shape.padded or batch.has_adapters):  # a recording must serve any requests
            adapters = req_states.adapters[own.req_indices]
        if model.rope_axes is not None:
            rotations = image_slices.rotations(
                model.cos_sin, model.rope_axes, layout, req_states.rope_shifts[own.req_indices]
            )
        embedded = image_slices.cover(model.embedding.embed(own.tokens))
        taps = features.layers if features else ()
        states = model.forward(embedded, ForwardBatch(layout, self._cache, shape.group_rows, adapters, rotations), taps)
        return (rows, states.final, features.join(states)) if features else (rows, states.final)

    def _sample(
        self,
        plan: SchedulerOutput,
        logits: Tensor,
        rows: SamplingMetadata,
        proposal: Proposal | None,
        report: AsyncOutput,
    ) -> Tensor:
        """Leaves the accepted tokens and their KV in place for the next step. Returns `VerifyOutput.taken`."""
        drafted = None
        if proposal and proposal.logits is not None and isinstance(self._drafter, Drafter):
            drafted = chain_logits(plan, proposal.logits, self._drafter.token_ids, logits.shape[1])
        tokens, paths = self._sampler.sample(logits, rows, drafted, report)
        if any(draft.rows > 1 for _, draft in plan.drafted):  # a lone draft is already in its slot
            self._cache.commit(rows.trees, paths)
        taken = rows.roots + paths.clamp(min=0)
        self.req_states.tokens[rows.req_indices, rows.positions[taken]] = tokens[taken].clamp(min=0)
        self.req_states.lengths.index_add_(0, rows.req_indices, paths.clamp(0, 1))
        return taken
