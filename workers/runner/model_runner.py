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
from ..core.draft_tree import MAX_NODES
from ..core.scheduler_output import BatchLimits, KVTransfers, ModelRunnerOutput, SchedulerOutput
from ..layers.forward_batch import ForwardBatch
from ..layers.kv_cache import Pool, PoolKind
from ..layers.rotary import shifted_rotations
from ..lora.slots import LoRAManager
from ..models.interfaces import CausalLM
from ..sample.acceptance import Acceptance, DraftLogits
from ..sample.prompt_scores import PromptScorer
from ..sample.sampler import Sampler, read_paths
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
    speculates: bool = True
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
    rope_shifts: Tensor | None = None


class ModelRunner:
    """A graph holds a pass, and unless a request wants more than the sampling table holds, the rest of its step."""

    def __init__(
        self,
        models: Models,
        mesh: Mesh,
        limits: BatchLimits,
        blocks: int,
        block_size: int,
        window_blocks: int = 0,
        state_slots: int = 0,
    ) -> None:
        """With `window_blocks`, the target's sliding-window layers have a pool of their own.

        `state_slots` is for a hybrid target.
        """
        self._ops = models.ops
        self._tp = mesh.tp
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
            has_states=self._model.model_config.is_hybrid,
        )
        self.kv_worker: KVMover | None = None
        self._cache = self._model.allocate_cache(
            blocks + 1,
            block_size,
            num_window_blocks=window_blocks + 1 if window_blocks else 0,
            num_state_slots=state_slots,
            num_nodes=max(limits.sampled_rows, MAX_NODES),
        )
        self._sampler = Sampler(self._ops, models.acceptance, mesh.tp)
        self._scorer = PromptScorer(self._ops, self._model.head.logits, self.req_states, limits.sampled_rows)
        new_graph_backend: Callable[[], GraphBackend | None] = models.new_graph_backend or (lambda: None)
        self._graphs = GraphRunner(new_graph_backend())
        self._pad_context = models.pad_context
        # Ranks that share collectives must choose the same graphs, and only TP rank 0 knows of penalties and logprobs.
        self._decides_alone = mesh.tp.size == 1 and not mesh.layout.passes_are_collective
        self._timer = DeviceTimer(mesh.device)  # of the latest step
        reader = models.listener or models.drafter
        self.tap = reader.tap if reader else None
        self._drafts = None
        if models.drafter:
            # Kept logits would take a graph's memory many times over.
            backend = None if models.acceptance.needs_draft_logits else new_graph_backend()
            self._drafts = DraftRunner(
                models.drafter, self._ops, mesh.tp, self.req_states, self._cache, backend, self._pad_context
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
            self._copy_blocks(copies, PoolKind.MAIN)
        if scheduled.window_copies:
            self._copy_blocks(scheduled.window_copies, PoolKind.WINDOW)
        for source, destination in scheduled.state_copies:  # one may read what another has written
            for group in self._cache.state_groups:
                group.states[:, destination] = group.states[:, source]
        if self._drafts:
            for new_req in scheduled.new_reqs:
                self._drafts.proposer.add_request(new_req)

    def _copy_blocks(self, copies: list[tuple[int, int]], kind: PoolKind) -> None:
        sources, destinations = upload(np.array(copies), self._ops.device).unbind(1)
        for pool in self.pools:
            if pool.kind is kind:
                pool.pages[:, destinations] = pool.pages[:, sources]

    def _load_adapters(self, scheduled: SchedulerOutput) -> dict[bytes, str]:
        """Returns, by digest, why one could not be loaded."""
        failures = {}
        for slot in dict.fromkeys(new_req.adapter for new_req in scheduled.new_reqs if new_req.adapter):
            if self._adapters and (failure := self._adapters.fill(slot)):
                failures[slot.digest] = failure
        if self._adapters and scheduled.adapter_to_read:
            self._adapters.start_reading(scheduled.adapter_to_read)
        return failures

    def _verify(
        self, scheduled: SchedulerOutput, passes: ForwardPlan, proposal: Proposal | None, step: LaunchedStep
    ) -> None:
        pruned = proposal.pruned if proposal else scheduled
        shape = batch_shape(pruned, passes, self._pad_context)
        batch = InputBatch(pruned, shape, self.req_states, self._ops)
        if proposal:
            batch.graft(proposal.nodes)
        images = ImageInputs(scheduled.image_slices, batch.row_starts, self._ops.device, self._tp)
        forward = partial(self._forward, batch, shape, images, passes.need_hidden_states)
        key = self._graph_key(scheduled, batch, shape, passes.need_hidden_states)
        if key and self._has_plain_sampling(scheduled, proposal):
            whole_step = partial(self._sample_all_rows, batch, shape, forward)
            (outcome,) = self._graphs.run((key, "sampled"), whole_step, batch.inputs)
            step.output.add(outcome, partial(read_paths, batch.row_starts))
        else:
            self._sample_rows(scheduled, batch, proposal, self._graphs.run(key, forward, batch.inputs), step.output)
        if proposal:
            step.output.add(proposal.record, proposal.read)
        step.output.send()
        step.timer.mark("sample" if step.timer.last_phase == "score" else "score")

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

    def _has_plain_sampling(self, scheduled: SchedulerOutput, proposal: Proposal | None) -> bool:
        """Whether the device's tables tell all."""
        if not self._decides_alone or self._listener or scheduled.prompt_score_specs or scheduled.grammar_matchers:
            return False
        if proposal and proposal.logits is not None:
            return False
        settings = self.req_states.settings
        return not (settings and any(request.req_index in settings for request in scheduled.scheduled_reqs))

    def _forward(self, batch: InputBatch, shape: BatchShape, images: ImageInputs, need_hidden_states: bool) -> _Forward:
        model = self._model
        packed_rows, attention = batch.lay_out()
        rows = Rows(*packed_rows)
        adapters = None
        if self._adapters and (shape.padded or batch.has_adapters):  # a graph must serve any requests
            adapters = self.req_states.adapters[rows.req_indices]
        rotations = None
        shifts = None
        if model.rope_axes is not None:
            shifts = images.rope_shifts(attention.positions, self.req_states.rope_shifts[rows.req_indices])
            rotations = shifted_rotations(model.cos_sin, model.rope_axes, attention, shifts)
        embedded = model.embedding.embed(rows.tokens)
        forward_batch = ForwardBatch(
            layout=attention,
            cache=self._cache,
            group_rows=shape.group_rows,
            adapters=adapters,
            rotations=rotations,
            window_layout=batch.window_layout(attention),
            state_tables=self.req_states.state_tables,
            images=images.states_like(embedded),
            last_keys=images.last_keys(attention.positions),
            tokens=rows.tokens,
        )
        if not (need_hidden_states and self.tap):
            return _Forward(packed_rows, model.forward(embedded, forward_batch, ()).final)
        output = model.forward(embedded, forward_batch, self.tap.layers)
        return _Forward(packed_rows, output.final, self.tap.join(output), shifts)

    def _sample_all_rows(self, batch: InputBatch, shape: BatchShape, forward: Callable[[], _Forward]) -> tuple[Tensor]:
        """Padding included, so it takes only the shape from the host."""
        passed = forward()
        batch.advance()
        sampled = batch.all_rows(passed.packed_rows)
        most_nodes = shape.widest - 1 if shape.padded else shape.rows - shape.segments
        return (self._sample(passed, sampled, most_nodes, None, AsyncOutput()),)

    def _sample_rows(
        self,
        scheduled: SchedulerOutput,
        batch: InputBatch,
        proposal: Proposal | None,
        passed: _Forward,
        output: AsyncOutput,
    ) -> None:
        batch.advance()
        rows = Rows(*passed.packed_rows)
        self._scorer.score(scheduled, batch.row_starts, rows, passed.final_states, output)
        if self._listener and passed.tapped_states is not None:
            self._listener.keep(rows, passed.tapped_states, self.req_states)
        sampled = batch.sampled_rows(passed.packed_rows)
        if sampled is None:
            self._show_drafter(passed)
            return
        draft_logits = None
        if self._drafts and proposal and proposal.logits is not None:
            draft_logits = self._drafts.chain_logits(scheduled, proposal.logits, self._model.model_config.vocab_size)
        most_nodes = max((draft.rows for _, draft in scheduled.drafted), default=0)
        extras = AsyncOutput()
        outcome = self._sample(passed, sampled, most_nodes, draft_logits, extras)
        output.add(outcome, partial(read_paths, sampled.tree_starts))
        output.extend(extras)

    def _sample(
        self,
        passed: _Forward,
        sampled: SamplingMetadata,
        most_nodes: int,
        draft_logits: DraftLogits | None,
        output: AsyncOutput,
    ) -> Tensor:
        """As `Sampler.sample`. Leaves the accepted tokens, their KV and their states in place."""
        logits = self._model.head.logits(sampled.select(passed.final_states))
        self._graphs.on_host(self._mark_scored)
        outcome = self._sampler.sample(logits, sampled, draft_logits, output)
        tokens, paths = outcome
        if most_nodes > 1:  # a lone draft's KV is already in its slot
            self._cache.compact_kv(sampled.trees, paths, self._window_trees(sampled))
        if most_nodes and (state_tables := self.req_states.state_tables):
            self._cache.commit_states(state_tables, sampled.trees, paths, sampled.req_indices, sampled.positions)
        places = self.req_states.tables, sampled.req_indices, sampled.positions, sampled.roots
        accepted_rows = self._ops.append_accepted(*places, tokens, paths)
        self._show_drafter(passed, sampled, logits, accepted_rows)
        return outcome

    def _show_drafter(
        self,
        passed: _Forward,
        sampled: SamplingMetadata | None = None,
        logits: Tensor | None = None,
        accepted_rows: Tensor | None = None,
    ) -> None:
        if self._drafts:
            slots = Rows(*passed.packed_rows).slots
            verified = VerifyOutput(slots, passed.tapped_states, passed.rope_shifts, sampled, logits, accepted_rows)
            self._drafts.proposer.observe(verified)

    def _mark_scored(self) -> None:
        self._timer.mark("score")

    def _window_trees(self, sampled: SamplingMetadata) -> Trees | None:
        """The trees with their slots in the window pool. A tree's rows have consecutive KV indices."""
        table = self.req_states.window_blocks
        if table is None:
            return None
        root_indices = sampled.positions[sampled.roots] - 1
        places = torch.arange(len(sampled.roots), dtype=torch.int32, device=table.device) - sampled.roots
        return replace(sampled.trees, slots=self.req_states.slots(sampled.req_indices, root_indices + places, table))
