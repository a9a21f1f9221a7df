"""Runs made-up steps through the real path, to learn how much memory the largest needs and what each size costs."""

import math
import time
from collections.abc import Callable
from dataclasses import replace

import torch

from ...kernels.checks.findings import CheckResult, one_line
from ...parallel.mesh import Mesh
from ...parallel.sync import plan_forward
from ...parallel.topology import spare_host_memory
from ..batch.buckets import BUCKETS
from ..batch.graphs import GRAPH_BYTES
from ..core.draft_tree import MAX_NODES, ROOT, DraftSource, DraftTree
from ..core.params import MAX_LOGPROBS
from ..core.request import Penalties, Sampling
from ..core.scheduler_output import (
    NO_DRAFTS,
    BatchLimits,
    DrafterPlan,
    DraftPlan,
    ModelRunnerOutput,
    NewRequestData,
    SampledTokens,
    ScheduledRequest,
    SchedulerOutput,
)
from ..layers.kv_cache import PoolKind
from ..runner.model_runner import ModelRunner, Models
from ..spec_decode.controller.costs import DrafterCosts, StepCosts
from .safety import compare_replay

_TIMED_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_LARGE_ROWS = (1024, 2048, 4096)
_CHECKED_TOKENS = 24
_LINEAR_FROM = 3.0  # times the cost of one row: from there on a step is bound by arithmetic, and need not be timed
_ROUNDS = 3
_GREEDY = Sampling()
_DEAREST = Sampling(1.0, top_k=40, top_p=0.9, logprobs=MAX_LOGPROBS, penalties=Penalties(0, repetition=1.1))
_CAUGHT_UP_TOKENS = 96
_LONG_CONTEXT = 2048
_LONG_ROWS = 12


class Warmup:
    """Works on a small KV cache of its own, whose blocks all the made-up sequences share.

    Every rank of a replica runs the same steps, and takes the slowest rank's time for each, so all decide alike.
    """

    def __init__(self, models: Models, mesh: Mesh, limits: BatchLimits, block_size: int, overlap: bool) -> None:
        self._overlap = overlap
        self._padded = models.pad_context > 0
        self._mesh = mesh
        self._device = mesh.device
        self._limits = limits
        self._size = block_size
        self._max_length = models.target.max_length
        self._vocab_size = models.target.model_config.vocab_size
        self._drafter_length = models.drafter.spec.max_length if models.drafter else 0
        self._drafter_depth = models.drafter.spec.max_depth if models.drafter else 0
        self._levels_of_a_pass = self._drafter_depth if models.drafter and models.drafter.spec.block_rows else 1
        self._blocks = -(-(_LONG_CONTEXT + MAX_NODES + 1) // block_size)
        models = replace(models, listener=None)  # it has room for the real cache's slots, which may be fewer
        self._runner = ModelRunner(
            models, mesh, replace(limits, max_num_seqs=1), blocks=self._blocks - 1, block_size=block_size, state_slots=1
        )
        pools = self._runner.pools
        self.state_bytes = sum(pool.pages.nbytes for pool in pools if pool.kind is PoolKind.STATE)
        self.block_bytes = (sum(pool.pages.zero_().nbytes for pool in pools) - self.state_bytes) // self._blocks
        self.window_block_bytes = self._runner.window_block_bytes

    def check_graphs(self) -> CheckResult:
        """A shape's first step is eager, and its second is recorded. The third replays that on the first's inputs."""
        text = [(7 * index + 3) % 200 % self._vocab_size for index in range(min(_CHECKED_TOKENS, self._max_length - 4))]
        sampling = Sampling(logprobs=MAX_LOGPROBS)
        blocks = self._plan(0, []).new_reqs[0].blocks

        def step(start: int, end: int, draft: DraftPlan) -> SampledTokens:
            new_req = NewRequestData(0, sampling, text[:end], start, blocks, need_hidden_states=True)
            return self._result(
                SchedulerOutput([new_req], [ScheduledRequest(0, start, end - start, True, draft)])
            ).accepted[0]

        if len(text) < 4:
            return CheckResult("graphs", False, "the context is too short to check a replay")
        try:
            # Each step overwrites the KV after its own token and moves any state on, so each has a prefill before it.
            eager, _, replayed = (
                [step(0, end - 1, NO_DRAFTS), step(end - 1, end, _chain(2))][1] for end in (len(text), 3, len(text))
            )
        except Exception as error:
            return CheckResult("graphs", False, one_line(error))
        return compare_replay(eager, replayed)

    def compile_kernels(self) -> None:
        """Few rows on a long context take kernels of their own on a GPU, and no request should wait for those."""
        for rows in (1, _LONG_ROWS):
            self._run(self._verify_step(rows, _long_context(self._max_length)))
            if self._drafter_length:
                self._run(self._draft_step(rows, _long_context(self._drafter_length), depth=2))

    def memory_for_kv(self, gpu_share: float) -> int:
        """The bytes that are left. On a GPU, that is beside the peak of the largest step."""
        spared = self.block_bytes * self._blocks - self._runner.req_states.bytes_per_request * self._limits.max_num_seqs
        if self._device.type != "cuda":
            # Only to compile the sampler's kernels. A step's memory is small beside what the pool leaves a host.
            self._run(self._plan(0, self._verify_step(2, 0).scheduled_reqs, _DEAREST))
            return spare_host_memory() // self._mesh.ranks_on_node + spared
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        self._run(self._largest_step())
        free, total = torch.cuda.mem_get_info(self._device)
        peak = torch.cuda.max_memory_reserved(self._device) - torch.cuda.memory_reserved(self._device)
        return free - peak + spared - GRAPH_BYTES * self._padded - int((1 - gpu_share) * total)

    def step_costs(self, window: int) -> StepCosts:
        return self._costs(lambda *size: self._run(self._verify_step(*size)), self._max_length, window)

    def drafter_costs(self, target: StepCosts) -> DrafterCosts:
        def seconds_for(trees: int, context: int) -> float:
            return self._run(self._draft_step(trees, context, self._levels_of_a_pass), score=False)

        passes = self._costs(seconds_for, self._drafter_length, 0)
        tokens = min(_CAUGHT_UP_TOKENS, self._limits.rows, self._drafter_length)
        catching_up = self._plan(0, [ScheduledRequest(0, 0, tokens, False, DraftPlan(model=DrafterPlan(0, tokens, 0)))])
        seconds = min(self._run(catching_up, score=False) for _ in range(_ROUNDS))
        return DrafterCosts(passes, seconds / tokens, target)

    def _costs(self, seconds_for: Callable[[int, int], float], max_length: int, window: int) -> StepCosts:
        """`seconds_for` times some rows behind some context."""
        sizes = [*(BUCKETS if self._padded else _TIMED_ROWS), *_LARGE_ROWS]
        sizes = [rows for rows in sizes if rows <= max(2, self._limits.sampled_rows)]
        seconds: dict[int, float] = {}
        for rows in sizes:
            seconds[rows] = min(seconds_for(rows, 0) for _ in range(3 if self._padded else 1))  # the third replays
            if rows >= 16 and seconds[rows] > _LINEAR_FROM * seconds[1]:
                break
        long_rows = max(rows for rows in seconds if rows <= _LONG_ROWS)
        context = _long_context(max_length)
        long_seconds = math.inf
        # Sizes take turns, and the least time counts: the machine's speed wanders, and noise only ever adds.
        for _ in range(_ROUNDS):
            for rows in seconds:
                seconds[rows] = min(seconds[rows], seconds_for(rows, 0))
            long_seconds = min(long_seconds, seconds_for(long_rows, context))
        last = max(seconds)
        seconds |= {rows: seconds[last] * rows / last for rows in sizes if rows > last}
        keys = long_rows * max(1, min(context, window or context))
        return StepCosts(seconds, max(0.0, long_seconds - seconds[long_rows]) / keys, window, self._padded)

    def _largest_step(self) -> SchedulerOutput:
        """As many rows with logits as a step may have, sampled in the dearest way, and prefill up to the limit."""
        segments = self._verify_step(self._limits.sampled_rows, 0).scheduled_reqs
        left = self._limits.rows - self._limits.sampled_rows
        while left > 0:
            count = min(left, _LONG_CONTEXT, self._max_length)
            segments.append(ScheduledRequest(0, 0, count, False))
            left -= count
        return self._plan(0, segments, _DEAREST)

    def _verify_step(self, rows: int, context: int) -> SchedulerOutput:
        most = min(MAX_NODES + 1, self._max_length - context)
        chains = [_chain(min(most, rows - first) - 1) for first in range(0, rows, most)]
        return self._plan(context, [ScheduledRequest(0, context, 1, True, chain) for chain in chains])

    def _draft_step(self, trees: int, context: int, depth: int = 1) -> SchedulerOutput:
        depth = min(depth, self._drafter_depth, self._max_length - context - 1, self._drafter_length - context)
        work = DrafterPlan(context, 1, 0, depth, nodes=depth)
        return self._plan(context, [ScheduledRequest(0, context, 1, True, DraftPlan(model=work))] * trees)

    def _plan(self, context: int, segments: list[ScheduledRequest], sampling: Sampling = _GREEDY) -> SchedulerOutput:
        """All its requests share a `req_index`, so they all start behind `context` tokens."""
        blocks = list(range(min(self._blocks, self._runner.req_states.blocks.shape[1])))
        return SchedulerOutput([NewRequestData(0, sampling, [], context, blocks, need_hidden_states=True)], segments)

    def _result(self, plan: SchedulerOutput, score: bool = True) -> ModelRunnerOutput:
        flags = self._runner.flags(plan)
        passes = plan_forward(flags, [flags])
        return self._runner.collect(self._runner.launch(plan, passes if score else passes._replace(target=None)))

    def _run(self, plan: SchedulerOutput, score: bool = True) -> float:
        """Returns the seconds of the whole step, or of its drafting if that is all that runs."""
        start = time.perf_counter()
        result = self._result(plan, score)
        whole = result.score_seconds + result.sample_seconds if self._overlap else time.perf_counter() - start
        return max(self._mesh.world.all_gather_object(whole if score else result.draft_seconds, "warm-up times"))


def _chain(nodes: int) -> DraftPlan:
    chain = DraftTree()
    for node in range(nodes):
        chain.add(0, ROOT + node, 1.0, DraftSource.OWN_TEXT)
    return DraftPlan(chain)


def _long_context(max_length: int) -> int:
    return max(0, min(_LONG_CONTEXT, max_length - _LONG_ROWS))
