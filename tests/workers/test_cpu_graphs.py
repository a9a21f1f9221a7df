"""A CPU replays its steps natively, and that changes no bit."""

import logging
from dataclasses import replace

import pytest
import torch

from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.cpu.pool import ThreadPool
from outrider.workers.layers.mlp import MLP
from tests.adapters import save_adapter
from tests.tiny import (
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    engine_for,
    run,
    run_requests,
    save_model,
)
from tests.workers.spec_decode.test_equivalence import JOBS, TREE, drafted  # noqa: F401
from tests.workers.test_equivalence import PLAIN

# With nothing to report but tokens, sampling joins the graph.
BARE_JOBS = [(prompt, replace(params, logprobs=None)) for prompt, params in JOBS]


@pytest.fixture
def launches(monkeypatch):
    """Counts the kernels that Python launches."""
    count, launch = [0], ThreadPool.run

    def counted(*arguments):
        count[0] += 1
        launch(*arguments)

    monkeypatch.setattr(ThreadPool, "run", counted)
    return count


def one_by_one(engine, jobs):
    return [reply for job in jobs for reply in run(engine, job)]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("family", "quantization"), [("Qwen2", "none"), ("Qwen3Moe", "none"), ("Glm4Moe", "int4")])
def test_replayed_steps_give_the_eager_ones_bits(tmp_path, family, quantization, overlap):
    save_model(tmp_path, family, torch.bfloat16)
    eager = engine_for(tmp_path, quantization=quantization, enforce_eager=True, **PLAIN)
    oracle = Oracle()
    engine = engine_for(tmp_path, oracle, quantization=quantization, async_scheduling=overlap)
    for jobs in (JOBS, BARE_JOBS):
        expected = run(eager, *jobs)
        oracle.learn(jobs, expected)
        undrafted = [(prompt, replace(params, speculation=False)) for prompt, params in jobs]
        together, alone = run(engine, *jobs), one_by_one(engine, jobs)
        assert answers(together) == answers(alone) == answers(run(engine, *undrafted)) == answers(expected)
        assert_drafts_were_accepted_and_rejected(alone)


def test_after_a_prefill_python_launches_nothing(tiny_model, launches):
    engine = engine_for(tiny_model, speculation={"method": "none"})
    prompt, params = BARE_JOBS[0]
    run(engine, (prompt, params))
    engine.add(*engine.input_processor.requests(prompt, replace(params, ignore_eos=True)))
    engine.step()
    before = launches[0]
    assert all(len(engine.step()[0].tokens) == 1 for _ in range(10))
    assert launches[0] == before > 0
    assert engine.stats().last_step.score > 0 and engine.stats().last_step.sample > 0


def test_a_drafter_s_rounds_are_replayed_and_draft_the_same(drafted, launches):  # noqa: F811
    target, drafter, plain = drafted
    counts, metrics = [], []
    for enforce_eager in (True, False):
        engine = engine_for(target, speculation=drafter | TREE, enforce_eager=enforce_eager)
        before = launches[0]
        replies = one_by_one(engine, BARE_JOBS[:2])
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain[:2]]
        counts.append(launches[0] - before)
        metrics.append([(one.finish.metrics.draft_tokens, one.finish.metrics.accepted_tokens) for one in replies])
    assert metrics[0] == metrics[1]
    assert counts[1] < counts[0] / 2


def test_a_graph_takes_each_request_s_adapter_as_it_replays(tiny_model, tmp_path):
    adapters = [None, *(save_adapter(tiny_model, tmp_path / name, seed=len(name)) for name in ("a", "bb"))]
    tokens = []
    for enforce_eager in (True, False):
        engine = engine_for(tiny_model, max_loras=2, enforce_eager=enforce_eager, **PLAIN)
        requests = [engine.input_processor.requests(*BARE_JOBS[0], adapter=adapter) for adapter in adapters]
        tokens.append([tuple(run_requests(engine, one)[0].tokens) for one in requests])
    assert tokens[0] == tokens[1] and len(set(tokens[0])) == 3


def test_a_layer_that_computes_in_numpy_is_found_at_start_up(tiny_model, monkeypatch, caplog):
    forward = MLP.forward
    monkeypatch.setattr(MLP, "forward", lambda *given: torch.from_numpy(2 * forward(*given).numpy()))
    with caplog.at_level(logging.ERROR):
        engine = engine_for(tiny_model, **PLAIN)
    assert "Running without graphs" in caplog.text
    eager = engine_for(tiny_model, enforce_eager=True, **PLAIN)
    assert answers(run(engine, JOBS[0])) == answers(run(eager, JOBS[0]))


def test_memory_is_used_again_within_a_graph_but_never_while_it_is_needed():
    ops, x, weight = NumbaOps(1), torch.randn(3, 64), torch.rand(64)
    addresses = set()

    def work():
        first = state = ops.add_rms_norm(x, None, weight, 1e-6)
        for _ in range(20):
            state = ops.add_rms_norm(state, None, weight, 1e-6)
            addresses.add(state.data_ptr())
        return ops.add_rms_norm(state, first * 2, weight, 1e-6)

    out, replay = ops.new_graph_backend().record(work)
    assert len(addresses) == 2
    x.normal_()
    replay()
    assert torch.equal(out, work())


def test_graphs_share_the_memory_of_what_torch_computes_too():
    backend, x = NumbaOps(1).new_graph_backend(), torch.ones(100)
    (first, replay), (second, _) = (backend.record(work) for work in (lambda: x + 1, lambda: torch.cat([x, x])))
    assert first.data_ptr() == second.data_ptr()
    replay()
    assert torch.equal(first, x + 1)
