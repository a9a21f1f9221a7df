import weakref
from dataclasses import replace

import pytest
import torch

from outrider.benchmarks import engine_speeds, kernel_speeds, measures
from outrider.benchmarks.back_ends import kernel_shape
from outrider.benchmarks.measures import Measure
from outrider.benchmarks.shapes import SHAPES, TINY_SHAPE
from outrider.benchmarks.sheet import Sheet
from outrider.kernels.reference import ReferenceOps
from outrider.workers.core.config import EngineConfig
from outrider.workers.core.errors import StartupError

ON_CPU = EngineConfig(model="built-in", device="cpu", cpu_threads=1)


@pytest.mark.parametrize(
    ("name", "billions"), [("llama-3.1-8b", 8.0), ("llama-3.1-70b", 70.6), ("qwen3-30b-a3b", 30.5)]
)
def test_a_shape_is_as_large_as_its_model(name, billions):
    assert round(SHAPES[name].parameters / 1e9, 1) == billions
    assert (kernel_shape(SHAPES[name]).experts is None) == name.startswith("llama")


def test_each_engine_is_gone_before_the_next_and_one_that_fails_costs_only_its_rows(monkeypatch):
    start, engines, others_alive = engine_speeds.start_sound, [], []

    def start_watched(config, proposer=None):
        if config.speculative_config.method == "eagle3":
            raise RuntimeError("out of memory")
        engine = start(config, proposer=proposer)
        others_alive.append(sum(other() is not None for other in engines))
        engines.append(weakref.ref(engine))
        return engine

    monkeypatch.setattr(engine_speeds, "start_sound", start_watched)
    results = list(engine_speeds.measure_engine(TINY_SHAPE, ON_CPU))
    assert others_alive == [0, 0, 0, 0]
    assert [one.error for one in results] == [None, None, None, "RuntimeError: out of memory", None, None, None, None]


def test_a_shape_that_does_not_fit_is_refused(monkeypatch):
    monkeypatch.setattr(engine_speeds, "spare_host_memory", lambda: 10**10)
    with pytest.raises(StartupError, match="16 GB of weights, and 10 GB are free"):
        next(engine_speeds.measure_engine(SHAPES["llama-3.1-8b"], ON_CPU))


def test_experts_are_timed_and_a_failing_kernel_costs_only_its_rows(monkeypatch):
    ops = ReferenceOps(torch.device("cpu"))
    ops.top_drafts = None
    monkeypatch.setattr(kernel_speeds, "back_end", lambda *_: ops)
    experts = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    results = list(kernel_speeds.measure_kernels(replace(TINY_SHAPE, config=TINY_SHAPE.config | experts), ops.device))
    assert [one.name for one in results if one.error] == ["top_drafts, 1 row", "top_drafts, 4 rows"]
    assert {"route, 1 row", "mix_experts, 1 row, int8"} <= {one.name for one in results}


def test_a_target_is_judged_only_where_it_applies():
    figures = [Measure(measures.ONE_STREAM, 150), Measure(measures.VERIFY, 1.05), Measure(measures.HOST_COST_PLAIN, 5)]

    def feedback(*conditions):
        return [row["met"] for row in Sheet(*conditions).document(figures)["measures"]]

    assert feedback({"cuda": "13.0"}, "llama-3.1-8b") == [False, True, False]
    assert feedback({"cuda": "13.0"}, "llama-3.1-8b", {"quantization": "fp8"}) == [None, None, False]
    assert feedback({}, "llama-3.1-8b") == [None, None, False]
    assert feedback({"cuda": "13.0"}, "tiny") == [None] * 3
