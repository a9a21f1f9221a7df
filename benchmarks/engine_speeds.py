"""The engine's headline speeds on a built-in shape. Several engines run, one after another."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from ..kernels.checks.findings import one_line
from ..parallel.topology import spare_host_memory
from ..workers.core.config import EngineConfig, Quantization, SpeculativeConfig
from ..workers.core.draft_tree import ROOT, DraftSource, DraftTree
from ..workers.core.errors import StartupError
from ..workers.core.request import Request
from ..workers.engine.engine import Engine
from ..workers.engine.startup import pick_device
from ..workers.spec_decode.proposer import HostProposer
from . import measures
from .measures import Measure
from .shapes import ModelShape
from .stepping import Pace, random_prompts, release_memory, reply_length, start_sound, time_decoding

_VERIFIED_ROWS = 8
_EAGLE3_DEPTH = 4
_BLOCK_NODES = 32
_BATCHED_TOKENS = 4096


class _WrongChain:
    """Proposes at no cost, and is almost never right, so that every step has the same rows."""

    def __init__(self, vocab_size: int) -> None:
        self._tree = DraftTree()
        for node, token in enumerate(random.Random(0).sample(range(vocab_size), _VERIFIED_ROWS - 1)):
            self._tree.add(token, ROOT + node, 1.0, DraftSource.OWN_TEXT)

    def propose(self, request: Request, tokens: list[int], min_probs: Sequence[float], max_depth: int) -> DraftTree:
        return self._tree.best(min(len(min_probs), max_depth))

    def observe(self, request: Request, tokens: list[int]) -> None:
        pass


def measure_engine(shape: ModelShape, settings: EngineConfig) -> Iterator[Measure]:
    """`settings` gives all but the model, the speculation and `deterministic`. A failed engine costs only its rows."""
    if settings.layout.ranks > 1:
        raise StartupError("a built-in shape runs on one rank; for several, name a model with --load-format dummy")
    _require_room(shape, settings)
    with shape.folders() as (model, head):
        bench = _EngineBench(shape, replace(settings, model=model, load_format="dummy"), head)
        for name, engine_measures in (
            ("the default engine", bench.default),
            ("the EAGLE-3 engine", bench.eagle3),
            ("the block drafter's engine", bench.block_drafter),
            ("the FP8 engine", partial(bench.rounded, measures.ONE_STREAM_FP8, "fp8")),
            ("the 4-bit engine", partial(bench.rounded, measures.ONE_STREAM_INT4, "int4")),
            ("the engine that is not deterministic", bench.not_deterministic),
        ):
            try:
                yield from engine_measures()
            except StartupError:
                raise
            except Exception as error:
                yield Measure(name, error=one_line(error))
                if bench.plain is None:  # the others are ratios to it
                    break
    release_memory()


def _require_room(shape: ModelShape, settings: EngineConfig) -> None:
    """Nothing else would say so before the machine ran out of memory, since no download comes first."""
    device = pick_device(settings)
    wide = 4 if settings.dtype in ("float32", "float") else 2
    needed = shape.parameters * (wide if settings.rounding == "none" else 1)
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else spare_host_memory()
    if needed > free and not settings.hf_overrides:
        raise StartupError(
            f"{shape.name} has {needed / 1e9:.0f} GB of weights, and {free / 1e9:.0f} GB are free; "
            "try --quantization int8, or a smaller shape"
        )


class _EngineBench:
    def __init__(self, shape: ModelShape, settings: EngineConfig, head: str) -> None:
        self._shape = shape
        self._head = head
        self._config = replace(
            settings,
            max_num_seqs=settings.max_num_seqs or shape.streams,
            max_num_batched_tokens=settings.max_num_batched_tokens or min(_BATCHED_TOKENS, 2 * shape.prefill),
            kv_cache_tokens=settings.kv_cache_tokens or max(1024, 2 * shape.streams * shape.context),
        )
        self.plain: tuple[Pace, Pace] | None = None  # of one stream and of many

    def default(self) -> Iterator[Measure]:
        shape = self._shape
        chains = SpeculativeConfig(method="ngram", adaptive=False, num_speculative_tokens=_VERIFIED_ROWS - 1)
        engine = self._start(chains, _WrongChain(shape.config["vocab_size"]))
        single, many = self.plain = self._pace(engine, 1), self._pace(engine, shape.streams)
        yield Measure(measures.ONE_STREAM, 1 / single.step_seconds, "tokens/s", self._details(single))
        details = self._details(many) | {"streams": shape.streams}
        yield Measure(measures.MANY_STREAMS, shape.streams / many.step_seconds, "tokens/s", details)
        yield self._over_plain_step(measures.VERIFY, engine, _VERIFIED_ROWS - 1)

    def eagle3(self) -> Iterator[Measure]:
        """Its own plain steps keep states for the head, so the ratio is to those of the default engine."""
        rounds = SpeculativeConfig(method="eagle3", model=self._head, adaptive=False, tree_depth=_EAGLE3_DEPTH)
        yield self._over_plain_step(measures.EAGLE3_ROUND, self._start(rounds), _EAGLE3_DEPTH)

    def block_drafter(self) -> Iterator[Measure]:
        folder = str(Path(self._head).with_name("dflash"))
        nodes = min(_BLOCK_NODES, self._shape.steps)
        rounds = SpeculativeConfig(
            method="dflash", model=folder, adaptive=False, num_speculative_tokens=nodes, tree_width=4
        )
        yield self._over_plain_step(measures.BLOCK_ROUND, self._start(rounds), nodes)

    def rounded(self, name: str, quantization: Quantization) -> Iterator[Measure]:
        if self._config.rounding != "none" or (quantization == "fp8" and pick_device(self._config).type != "cuda"):
            return
        speculation = SpeculativeConfig(method="none")
        engine = start_sound(
            replace(self._config, speculative_config=speculation, quantization=quantization, max_num_seqs=1)
        )
        pace = self._pace(engine, 1)
        yield Measure(name, 1 / pace.step_seconds, "tokens/s", self._details(pace))

    def not_deterministic(self) -> Iterator[Measure]:
        assert self.plain
        engine = self._start(SpeculativeConfig(method="none"), deterministic=False)
        names = measures.DETERMINISTIC_ONE_STREAM, measures.DETERMINISTIC_MANY_STREAMS
        for name, streams, default in zip(names, (1, self._shape.streams), self.plain, strict=True):
            pace = self._pace(engine, streams)
            yield Measure(name, pace.step_seconds / default.step_seconds, "x", self._details(pace))

    def _start(
        self, speculation: SpeculativeConfig, proposer: HostProposer | None = None, deterministic: bool = True
    ) -> Engine:
        config = replace(self._config, speculative_config=speculation, deterministic=deterministic)
        return start_sound(config, proposer=proposer)

    def _pace(self, engine: Engine, streams: int, speculation: bool = False) -> Pace:
        shape = self._shape
        rows = self._config.max_num_batched_tokens or 1
        length = shape.context - shape.steps // 2  # so that the timed steps have the context on average
        max_tokens = reply_length(shape.steps, streams * length // max(1, rows - streams) + 1)
        prompts = random_prompts(streams, length, engine.input_processor.vocab_size)
        return time_decoding(engine, prompts, shape.steps, max_tokens, speculation)

    def _over_plain_step(self, name: str, engine: Engine, drafts: int) -> Measure:
        assert self.plain
        pace = self._pace(engine, 1, speculation=True)
        if pace.drafts_per_step < drafts * 2 / 3:  # a reply's last steps have room for fewer
            return Measure(name, error=f"a step had {pace.drafts_per_step:.1f} drafts, and should have {drafts}")
        details = self._details(pace) | {"drafts a step": pace.drafts_per_step}
        return Measure(name, pace.step_seconds / self.plain[0].step_seconds, "x", details)

    def _details(self, pace: Pace) -> dict[str, float]:
        return {"ms a step": 1000 * pace.step_seconds, "tokens of context": self._shape.context}
