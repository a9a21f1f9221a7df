"""Runs a scheduler's output on one device: propose, score, sample, accept."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ...kernels.interface import Ops, Trees
from ...parallel.mesh import Mesh
from ...parallel.sync import ForwardPlan, StepFlags
from ..batch.async_output import AsyncOutput
from ..batch.device_timer import DeviceTimer
from ..batch.graphs import MOST_UNPADDED_ROWS, GraphBackend, GraphRunner
from ..batch.hidden_states import HiddenStateListener
from ..batch.image_inputs import ImageInputs
from ..batch.input_batch import BatchShape, InputBatch, Rows, batch_shape
from ..batch.packed_inputs import upload
from ..batch.request_states import RequestStates
from ..batch.sampling_metadata import SamplingMetadata
from ..core.scheduler_output import BatchLimits, KVTransfers, ModelRunnerOutput, SchedulerOutput
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import Pool
from ..lora.slots import LoRAManager
from ..models.interfaces import CausalLM
from ..sample.acceptance import Acceptance
from ..sample.prompt_scores import PromptScorer
from ..sample.sampler import Sampler
from ..spec_decode.device_proposer import ProposerFactory, VerifyOutput
from ..spec_decode.tree.draft_batch import tree_form
from ..spec_decode.tree.runner import DraftRunner, Proposal
from .torch_threads import one_torch_thread


class KVMover(Protocol):
    def start(self, meta: KVTransfers) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Models:
    ops: Ops
    target: CausalLM
    acceptance: Acceptance
    drafter: ProposerFactory | None = None
    listener: HiddenStateListener | None = None  # never beside a drafter: a pass has one tap
    adapters: LoRAManager | None = None
    new_graph_backend: Callable[[], GraphBackend] | None = None  # with none, every pass runs eagerly
    pads_graphs: bool = True  # a GPU needs few shapes. A CPU pays for every row, and its kernels need no upper bounds.

    @property
    def pad_context(self) -> int:
        """The context that a padded pass is sized for, or 0 if none is padded."""
        return self.target.max_length if self.new_graph_backend and self.pads_graphs else 0


@dataclass(frozen=True, slots=True)
class LaunchedStep:
    timer: DeviceTimer
    output: AsyncOutput
    lost_adapters: dict[bytes, str]


class _Forward(NamedTuple):
    packed_rows: Tensor
    final_states: Tensor
    tapped_states: Tensor | None = None


class _Verified(NamedTuple):
    rows: Rows
    for_drafter: VerifyOutput
    output: AsyncOutput


class ModelRunner:
    """A graph holds a pass. What follows it varies with the requests, and joins only where the shape settles it."""

    def __init__(
        self, models: Models, mesh: Mesh, limits: BatchLimits, blocks: int, block_size: int, window_blocks: int = 0
    ) -> None:
        """With `window_blocks`, the target's sliding-window layers have a pool of their own."""
        self._ops = models.ops
        self._model = models.target
        self._adapters = models.adapters
        self._listener = models.listener
        self.req_states = RequestStates(
            mesh.device,
            limits.max_num_seqs,
            self._model.max_length,
            block_size,
            scratch_block=blocks,
            window_scratch_block=window_blocks or None,
        )
        self.kv_worker: KVMover | None = None
        self._cache = self._model.allocate_cache(blocks + 1, block_size, window_blocks + 1 if window_blocks else 0)
        self._sampler = Sampler(self._ops, models.acceptance, mesh.tp)
        self._scorer = PromptScorer(self._ops, self._model.head.logits, self.req_states, limits.sampled_rows)
        new_graph_backend: Callable[[], GraphBackend | None] = models.new_graph_backend or (lambda: None)
        self._graphs = GraphRunner(new_graph_backend())
        self._pad_context = models.pad_context
        self._timer = DeviceTimer(mesh.device)  # of the latest step
        reader = models.listener or models.drafter
        self.tap = reader.tap if reader else None
        self._drafts = None
        if models.drafter:
            # Kept logits would take a graph's memory many times over.
            backend = None if models.acceptance.needs_draft_logits else new_graph_backend()
            self._drafts = DraftRunner(
                models.drafter, self._ops, mesh.tp, self.req_states, blocks + 1, backend, self._pad_context
            )

    @property
    def pools(self) -> list[Pool]:
        return [*self._cache.pools, *(self._drafts.proposer.pools if self._drafts else ())]

    @property
    def window_block_bytes(self) -> int:
        return self._cache.window_block_bytes

    def flags(self, scheduled: SchedulerOutput) -> StepFlags:
        draft_passes = self._drafts.pass_sizes(scheduled) if self._drafts else ()
        has_drafts = bool(draft_passes) or any(draft.rows for _, draft in scheduled.drafted)
        return StepFlags(
            tokens=scheduled.rows,
            disable_speculation=not has_drafts,
            skip_propose=not draft_passes,
            need_hidden_states=self._needs_hidden_states(scheduled),
            draft_tokens=draft_passes,
            decodes=len(scheduled.scheduled_reqs) if scheduled.only_decodes else 0,
            trees=tuple(tree_form(scheduled)),
        )

    @one_torch_thread()
    def launch(self, scheduled: SchedulerOutput, passes: ForwardPlan) -> LaunchedStep:
        """Queue the whole step. It waits for the device only if a grammar must see what the drafter grew."""
        self._update_states(scheduled)
        lost_adapters = self._load_adapters(scheduled)
        self._timer = DeviceTimer(self._ops.device)
        step = LaunchedStep(self._timer, AsyncOutput(), lost_adapters)
        proposal = self._drafts.propose(scheduled, passes) if self._drafts and passes.drafts else None
        step.timer.mark("draft")
        if passes.target:
            self._verify(scheduled, passes, proposal, step)
        return step

    def collect(self, step: LaunchedStep) -> ModelRunnerOutput:
        seconds = step.timer.wait()
        output = ModelRunnerOutput(
            accepted=[],
            draft_seconds=seconds["draft"],
            score_seconds=seconds["score"],
            sample_seconds=seconds["sample"],
            lost_adapters=step.lost_adapters,
        )
        return step.output.read(output)

    def _needs_hidden_states(self, scheduled: SchedulerOutput) -> bool:
        """A request that may draft needs them even while the drafter rests, so that it can catch up."""
        if self._listener:
            return True
        return self.tap is not None and self.req_states.any_need_hidden_states(scheduled)

    def _update_states(self, scheduled: SchedulerOutput) -> None:
        if self.kv_worker and any(scheduled.transfers):
            self.kv_worker.start(scheduled.transfers)
        self.req_states.update(scheduled)
        if copies := [new_req.copy for new_req in scheduled.new_reqs if new_req.copy]:
            self._copy_blocks(copies, in_window_pool=False)
        if scheduled.window_copies:
            self._copy_blocks(scheduled.window_copies, in_window_pool=True)
        if self._drafts:
            for new_req in scheduled.new_reqs:
                self._drafts.proposer.add_request(new_req)

    def _copy_blocks(self, copies: list[tuple[int, int]], in_window_pool: bool) -> None:
        sources, destinations = upload(np.array(copies), self._ops.device).unbind(1)
        for pool in self.pools:
            if pool.in_window_pool == in_window_pool:
                pool.pages[:, destinations] = pool.pages[:, sources]

    def _load_adapters(self, scheduled: SchedulerOutput) -> dict[bytes, str]:
        """Returns, by digest, why one could not be loaded."""
        failures = {}
        for slot in dict.fromkeys(new_req.adapter for new_req in scheduled.new_reqs if new_req.adapter):
            if self._adapters and (failure := self._adapters.fill(slot)):
                failures[slot.digest] = failure
        return failures

    def _verify(
        self, scheduled: SchedulerOutput, passes: ForwardPlan, proposal: Proposal | None, step: LaunchedStep
    ) -> None:
        pruned = proposal.pruned if proposal else scheduled
        shape = batch_shape(pruned, passes, self._pad_context)
        batch = InputBatch(pruned, shape, self.req_states, self._ops)
        if proposal:
            batch.graft(proposal.nodes)
        images = ImageInputs(scheduled.image_slices, batch.row_starts, self._ops.device)
        forward = partial(self._forward, batch, shape, images, passes.need_hidden_states)
        finish = partial(self._finish_pass, scheduled, batch, proposal)
        key = self._graph_key(scheduled, batch, shape, passes.need_hidden_states)
        if key and self._sampling_follows_from(shape, scheduled, proposal):
            verified = self._graphs.run((key, "sampled"), lambda: finish(forward()), batch.inputs)
        else:
            verified = finish(self._graphs.run(key, forward, batch.inputs))

        step.output.extend(verified.output)
        if proposal:
            step.output.add(proposal.record, proposal.read)
        step.output.send()
        hidden_states = verified.for_drafter.hidden_states
        if self._drafts:
            self._drafts.proposer.observe(verified.for_drafter)
        if self._listener and hidden_states is not None:
            self._listener.keep(verified.rows, hidden_states, self.req_states)
        step.timer.mark("sample" if verified.for_drafter.sampled else "score")

    def _graph_key(
        self, scheduled: SchedulerOutput, batch: InputBatch, shape: BatchShape, need_hidden_states: bool
    ) -> Hashable | None:
        if self._pad_context:
            return (shape, need_hidden_states) if shape.padded else None
        if shape.rows > MOST_UNPADDED_ROWS or scheduled.image_slices or not scheduled.only_decodes:
            return None
        if torch.autograd._profiler_enabled():  # a CPU's graph would show as one call
            return None
        return shape.rows, len(scheduled.scheduled_reqs), batch.has_adapters, need_hidden_states

    def _sampling_follows_from(self, shape: BatchShape, scheduled: SchedulerOutput, proposal: Proposal | None) -> bool:
        """Whether the shape tells each tree's size, and the device's tables all else."""
        if shape.padded or shape.segments not in (1, shape.rows):
            return False
        if scheduled.prompt_score_specs or scheduled.grammar_matchers or (proposal and proposal.logits is not None):
            return False
        return not any(request.req_index in self.req_states.settings for request in scheduled.scheduled_reqs)

    def _forward(self, batch: InputBatch, shape: BatchShape, images: ImageInputs, need_hidden_states: bool) -> _Forward:
        model = self._model
        packed_rows, attention = batch.lay_out()
        rows = Rows(*packed_rows)
        adapters = None
        if self._adapters and (shape.padded or batch.has_adapters):  # a graph must serve any requests
            adapters = self.req_states.adapters[rows.req_indices]
        rotations = None
        if model.rope_axes is not None:
            shifts = self.req_states.rope_shifts[rows.req_indices]
            rotations = images.rotations(model.cos_sin, model.rope_axes, attention, shifts)
        embedded = images.cover(model.embedding.embed(rows.tokens))
        window_layout = batch.window_layout(attention)
        forward_batch = ForwardBatch(attention, self._cache, shape.group_rows, adapters, rotations, window_layout)
        if not (need_hidden_states and self.tap):
            return _Forward(packed_rows, model.forward(embedded, forward_batch, ()).final)
        output = model.forward(embedded, forward_batch, self.tap.layers)
        return _Forward(packed_rows, output.final, self.tap.join(output))

    def _finish_pass(
        self, scheduled: SchedulerOutput, batch: InputBatch, proposal: Proposal | None, forward: _Forward
    ) -> _Verified:
        batch.advance()
        rows = Rows(*forward.packed_rows)
        output = AsyncOutput()
        self._scorer.score(scheduled, batch.row_starts, rows, forward.final_states, output)
        for_drafter = VerifyOutput(rows.slots, forward.tapped_states)
        if sampled := batch.sampled_rows(forward.packed_rows):
            logits = self._model.head.logits(sampled.select(forward.final_states))
            self._graphs.on_host(self._mark_scored)
            accepted_rows = self._sample(scheduled, logits, sampled, proposal, output)
            for_drafter = replace(for_drafter, sampled=sampled, logits=logits, accepted_rows=accepted_rows)
        return _Verified(rows, for_drafter, output)

    def _mark_scored(self) -> None:
        self._timer.mark("score")

    def _sample(
        self,
        scheduled: SchedulerOutput,
        logits: Tensor,
        sampled: SamplingMetadata,
        proposal: Proposal | None,
        output: AsyncOutput,
    ) -> Tensor:
        """Leaves the accepted tokens and their KV in place for the next step. Returns `VerifyOutput.accepted_rows`."""
        draft_logits = None
        if self._drafts and proposal and proposal.logits is not None:
            draft_logits = self._drafts.chain_logits(scheduled, proposal.logits, vocab_size=logits.shape[1])
        tokens, paths = self._sampler.sample(logits, sampled, draft_logits, output)
        if any(draft.rows > 1 for _, draft in scheduled.drafted):  # a lone draft is already in its slot
            self._cache.commit(sampled.trees, paths, self._window_trees(sampled))
        tables = self.req_states.tables
        return self._ops.append_accepted(tables, sampled.req_indices, sampled.positions, sampled.roots, tokens, paths)

    def _window_trees(self, sampled: SamplingMetadata) -> Trees | None:
        """The trees with their slots in the window pool. A tree's rows have consecutive KV indices."""
        table = self.req_states.window_blocks
        if table is None:
            return None
        root_indices = sampled.positions[sampled.roots] - 1
        places = torch.arange(len(sampled.roots), dtype=torch.int32, device=table.device) - sampled.roots
        return replace(sampled.trees, slots=self.req_states.slots(sampled.req_indices, root_indices + places, table))
