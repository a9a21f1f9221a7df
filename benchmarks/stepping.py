"""Starts an engine, and times its steps while every request decodes."""

import gc
import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..kernels.interface import Ops
from ..parallel.mesh import lone_mesh
from ..workers.checkpoint.checkpoint import Checkpoint
from ..workers.core.config import EngineConfig
from ..workers.core.outputs import Finish
from ..workers.core.params import SamplingParams
from ..workers.engine.engine import Engine
from ..workers.engine.startup import pick_device, start_engine
from ..workers.spec_decode.proposer import HostProposer

_WARM_STEPS = 4
_WINDOW_STEPS = 32  # long enough to hold what the controller does only now and then
_SPARE_TOKENS = 8  # for the step in flight, and a draft that is right by chance


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    drafts_per_step: float  # of one request


def start(config: EngineConfig, ops: Ops | None = None, proposer: HostProposer | None = None) -> Engine:
    release_memory()
    return start_engine(config, Checkpoint(config), lone_mesh(pick_device(config)), ops, proposer)


def start_sound(config: EngineConfig, ops: Ops | None = None, proposer: HostProposer | None = None) -> Engine:
    """After a failed check of its graphs an engine runs eagerly, and that speed would mislead."""
    engine = start(config, ops, proposer)
    if pick_device(config).type == "cuda" and (failed := [check for check in engine.findings if not check.ok]):
        raise RuntimeError(f"the start-up check of {failed[0].name} failed: {failed[0].detail}")
    return engine


def release_memory() -> None:
    """Of whatever the caller has dropped. An engine's parts refer to each other, so they wait for the collector."""
    gc.collect()
    torch.cuda.empty_cache()


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    rng = random.Random(0)
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]


def reply_length(steps: int, prefill_steps: int) -> int:
    """The first request already decodes while the others are in prefill."""
    return prefill_steps + _WARM_STEPS + steps + _SPARE_TOKENS


def time_decoding(
    engine: Engine, prompts: Sequence[Sequence[int]], steps: int, max_tokens: int, speculation: bool
) -> Pace:
    """The median over windows of steps. One step's time means nothing, since it may overlap with the next."""
    for index, prompt in enumerate(prompts):
        params = SamplingParams(
            max_tokens=max_tokens, temperature=0, ignore_eos=True, speculation=speculation, cache_salt=str(index)
        )
        engine.add(engine.input_processor.requests(prompt, params)[0])
    finishes: list[Finish] = []
    ends: list[float] = []  # of the steps that gave every request a token
    while engine.has_work:
        updates = engine.step()
        if sum(bool(update.tokens) for update in updates) == len(prompts):
            ends.append(time.perf_counter())
        finishes += [update.finish for update in updates if update.finish]

    if failed := [finish for finish in finishes if finish.reason != "length"]:
        raise RuntimeError(f"a request ended early: {failed[0].message or failed[0].reason}")
    if any(finish.metrics.preemptions for finish in finishes):
        raise RuntimeError(f"the KV cache cannot hold {len(prompts)} requests")
    ends = ends[_WARM_STEPS : _WARM_STEPS + steps + 1]
    if len(ends) <= steps // 2:
        raise RuntimeError(f"all {len(prompts)} requests decoded together for only {len(ends)} steps of {steps}")
    window = min(_WINDOW_STEPS, len(ends) - 1)
    seconds = [(ends[end] - ends[end - window]) / window for end in range(window, len(ends), window)]
    drafts = sum(finish.metrics.draft_tokens for finish in finishes) / sum(finish.metrics.steps for finish in finishes)
    return Pace(statistics.median(seconds), drafts)
