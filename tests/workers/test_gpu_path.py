"""What a GPU does by default, on a CPU: padded passes replayed from static buffers, overlap, and recycled drafts."""

import itertools
import logging
from collections import Counter
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.kernels.interface import Ops
from outrider.workers.batch.graphs import CaptureFailed
from outrider.workers.batch.input_batch import InputBatch
from outrider.workers.engine.engine import Engine
from outrider.workers.spec_decode.controller.costs import Costs, DrafterCosts
from tests.captured import NotCapturable, Replayer, StrictReplayer, outside_the_capture
from tests.heads.formats import save_drafter
from tests.ranks import Replica
from tests.tiny import (
    FixedCosts,
    Oracle,
    answers,
    assert_drafts_were_accepted_and_rejected,
    cheap_drafts,
    engine_for,
    random_prompt,
    run,
)
from tests.workers.spec_decode.test_equivalence import JOBS, TREE, drafted, twin  # noqa: F401
from tests.workers.test_equivalence import PLAIN

GPU_LIKE = {"recorder": Replayer, "async_scheduling": True}
CRAMPED = {"kv_cache_tokens": 256, "max_num_batched_tokens": 29, "block_size": 4}
RECYCLING = {"method": "recycling", "num_speculative_tokens": 30, "tree_width": 6, "tree_depth": 3}


def strict_ops():
    """A CPU kernel may read its tensors. The Triton kernels' own launch code is checked in tests/kernels/gpu."""
    ops = NumbaOps(1)
    for name in filter(lambda name: not name.startswith("_"), vars(Ops)):
        setattr(ops, name, outside_the_capture(getattr(ops, name)))
    return ops


@pytest.fixture
def looked_ahead(monkeypatch):
    """For each launch, whether another step was in flight."""
    seen, launch = [], Engine._launch
    monkeypatch.setattr(Engine, "_launch", lambda self: seen.append(bool(self._scheduler._in_flight)) or launch(self))
    return seen


@pytest.fixture(scope="module")
def plain(tiny_model):
    return run(engine_for(tiny_model, **PLAIN), *JOBS)


@pytest.mark.parametrize("settings", [{}, CRAMPED], ids=["roomy", "cramped"])
def test_plain_steps_overlap_and_replay(tiny_model, plain, looked_ahead, settings):
    engine, before = engine_for(tiny_model, speculation={"method": "none"}, **GPU_LIKE, **settings), Replayer.replays
    assert answers(run(engine, *JOBS)) == answers(run(engine, *JOBS)) == answers(plain)
    assert Replayer.replays - before > 90 and sum(looked_ahead) > 90
    assert [finding.ok for finding in engine.findings] == [True]
    assert (engine.stats().preemptions > 0) == bool(settings)


def test_a_step_waits_for_the_tokens_that_lookup_needs_and_no_other_does(tiny_model, plain, looked_ahead):
    oracle = Oracle()
    oracle.learn(JOBS, plain)
    engine = engine_for(tiny_model, oracle, **GPU_LIKE)
    replies = run(engine, *JOBS)
    assert answers(replies) == answers(plain) and sum(looked_ahead) <= 1
    assert_drafts_were_accepted_and_rejected(replies)
    assert answers(run(engine, (JOBS[0][0], replace(JOBS[0][1], speculation=False)))) == answers(plain[:1])
    assert sum(looked_ahead) > 45


def test_each_drafter_drafts_on_tokens_that_the_host_has_not_seen(drafted, looked_ahead):  # noqa: F811
    target, drafter, plain = drafted
    engine = engine_for(target, speculation=drafter | TREE, **GPU_LIKE, **CRAMPED | {"kv_cache_tokens": 400})
    engine._controller._proposer = None
    cold, cached = run(engine, *JOBS), run(engine, *JOBS)
    assert answers(cold) == answers(cached) == answers(plain)
    assert sum(looked_ahead) > len(looked_ahead) / 3
    assert_drafts_were_accepted_and_rejected(cold + cached)


def test_no_captured_pass_reads_from_the_device_or_has_a_shape_that_depends_on_data(drafted):  # noqa: F811
    target, drafter, plain = drafted
    settings = {"ops": strict_ops(), "recorder": StrictReplayer, "max_num_seqs": 1}
    for speculation in (drafter | TREE, RECYCLING):
        engine, before = engine_for(target, speculation=speculation, **settings), Replayer.replays
        [reply] = run(engine, (JOBS[1][0], replace(JOBS[1][1], max_tokens=20)))
        assert reply.tokens == plain[1].tokens[:20] and engine.findings[0].ok
        assert Replayer.replays - before > reply.finish.metrics.steps / 2


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x.tolist(),
        lambda x: range(x[1]),
        lambda x: x[x > 1],
        lambda x: x.nonzero(),
        lambda x: x.repeat_interleave(x),
        lambda x: x[[0, 2]],
        lambda x: x + torch.tensor(1),
    ],
)
def test_the_stand_in_refuses_what_a_capture_would(work):
    x = torch.arange(4)
    with pytest.raises(NotCapturable):
        StrictReplayer().record(lambda: [work(x)])


def test_a_twin_is_still_always_right(tmp_path):
    """It would not be if it missed a token that the step in flight accepted, or read one at the wrong place."""
    target, head = twin(tmp_path, 0, sliding_window=None)
    speculation = {"method": "draft_model", "model": str(head), "num_speculative_tokens": 3, "tree_width": 1}
    jobs = [(prompt[:count], params) for count, (prompt, params) in zip((1, 2, 40, 40, 40), JOBS, strict=False)]
    replies = run(engine_for(target, speculation=speculation, **GPU_LIKE), *jobs)
    assert all(one.finish.metrics.accepted_tokens == one.finish.metrics.draft_tokens > 25 for one in replies)


def test_replies_that_end_at_the_context_or_on_a_stop_with_a_step_in_flight(tmp_path):
    target, head = twin(tmp_path, 0.05, sliding_window=None)
    jobs = [(random_prompt(256 - room, room), SamplingParams(seed=1, logprobs=1)) for room in range(1, 16, 2)]
    jobs += [(JOBS[1][0], replace(JOBS[1][1], seed=seed, stop_token_ids=list(range(30)))) for seed in range(8)]
    speculation = TREE | {"method": "draft_model", "model": str(head)}
    engine = engine_for(target, speculation=speculation, max_num_batched_tokens=2048, **GPU_LIKE)
    replies = run(engine, *jobs)
    assert answers(replies) == answers(run(engine, *jobs)) == answers(run(engine_for(target, **PLAIN), *jobs))
    assert {reply.finish.reason for reply in replies} == {"stop", "length"}


def test_an_abort_with_a_step_in_flight_sends_nothing_more_and_ends_clean(tiny_model, plain):
    engine = engine_for(tiny_model, speculation=RECYCLING, max_num_seqs=1, **GPU_LIKE)
    [request] = engine.input_processor.requests(*JOBS[0])
    engine.add(request)
    assert sum(len(engine.step()) for _ in range(4)) == 3
    engine.abort(request.id)
    assert engine.stats().kv_blocks_used > 0  # the device may still write to them
    assert answers(run(engine, JOBS[1])) == answers(plain[1:2])


def test_spread_experts_record_together_while_a_rank_drafts_idles_or_opts_out(tmp_path):
    class Noting(Replayer):
        def record(self, work):
            (outputs, replay), number = super().record(work), next(self.numbers)
            return outputs, lambda: self.replayed.append(number) or replay()

        def __init__(self):
            self.numbers, self.replayed = itertools.count(), []
            recorders.append(self)

    layout = {"tensor_parallel_size": 2, "data_parallel_size": 2, "enable_expert_parallel": True}
    target, recorders = save_drafter("glm", tmp_path, modules=2).target, []
    jobs = [(prompt, replace(params, max_tokens=20)) for prompt, params in JOBS[:3]]
    settings = {"speculation": TREE | {"method": "mtp"}, "async_scheduling": True, "max_num_seqs": 4}
    replica = Replica(target, recorder=Noting, **settings, **layout)
    opted_out = [(prompt, replace(params, speculation=False)) for prompt, params in jobs]
    plain = replica.run(opted_out, [])
    alone, mixed = replica.run(jobs, []), replica.run(opted_out[:2], jobs[2:])
    assert answers(alone) == answers(mixed) == answers(plain)
    assert_drafts_were_accepted_and_rejected(alone + mixed)
    histories = Counter(tuple(one.replayed) for one in recorders if len(one.replayed) > 8)
    assert list(histories.values()) == [4, 4]  # the target's passes and the drafter's, alike on every rank


@pytest.mark.parametrize("fault", ["stale", "raises"])
def test_a_faulty_replay_is_found_at_start_up_and_the_engine_runs_eagerly(tiny_model, plain, caplog, fault):
    class Faulty(Replayer):
        def record(self, work):
            if fault == "raises":
                raise RuntimeError("capture failed")
            return work(), lambda: None

    with caplog.at_level(logging.ERROR):
        engine = engine_for(tiny_model, recorder=Faulty)
    assert "Running without graphs" in caplog.text and not engine.findings[0].ok
    assert answers(run(engine, *JOBS)) == answers(plain)


def test_a_capture_that_fails_under_traffic_costs_only_its_graph(tiny_model, plain, caplog, monkeypatch):
    def fail(self, work):
        raise CaptureFailed("out of memory")

    engine = engine_for(tiny_model, speculation=RECYCLING, **GPU_LIKE)
    monkeypatch.setattr(Replayer, "record", fail)
    assert answers(run(engine, *JOBS)) == answers(plain)
    assert "could not be captured" in caplog.text


@pytest.mark.parametrize("method", ["recycling", "self_draft"])
def test_a_request_or_two_find_their_whole_steps_recorded_at_start_up(tiny_model, monkeypatch, method):
    target = FixedCosts({1: 10.0, 101: 30.0}, 0.0, padded=True)
    costs = Costs(target, DrafterCosts(FixedCosts({1: 0.1, 101: 0.3}, 0.0), 0.001, target))
    speculation = {"method": method, "adaptive": True, "tree_depth": 4}
    engine = engine_for(tiny_model, speculation=speculation, costs=costs, max_num_seqs=2, **GPU_LIKE)
    jobs = [(random_prompt(9, seed), SamplingParams(seed=seed, max_tokens=80, temperature=0.3)) for seed in range(2)]
    expected = run(engine_for(tiny_model, speculation={"method": "none"}), *jobs)
    monkeypatch.setattr(Replayer, "record", lambda *_: pytest.fail("recorded under traffic"))
    eager = Mock(side_effect=InputBatch.sampled_rows)
    monkeypatch.setattr(InputBatch, "sampled_rows", lambda *arguments: eager(*arguments))
    replies = run(engine, *jobs)
    assert answers(replies) == answers(expected) and eager.call_count == 1  # the prefill
    assert_drafts_were_accepted_and_rejected(replies)


def test_enforce_eager_records_nothing(tiny_model):
    before = Replayer.replays
    run(engine_for(tiny_model, recorder=Replayer, enforce_eager=True), JOBS[0])
    assert Replayer.replays == before


@pytest.mark.parametrize("settings", [{}, GPU_LIKE, GPU_LIKE | CRAMPED], ids=["eager", "captured", "cramped"])
def test_recycled_drafts_change_no_answer(tiny_model, plain, settings):
    replies = run(engine_for(tiny_model, speculation=RECYCLING, **settings), *JOBS)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


def test_recycled_drafts_beside_lookup_under_the_adaptive_controller(tiny_model, plain):
    oracle = Oracle()
    oracle.learn(JOBS, plain)
    speculation = {"method": "recycling", "adaptive": True}
    replies = run(engine_for(tiny_model, oracle, speculation=speculation, costs=cheap_drafts(), **GPU_LIKE), *JOBS)
    assert answers(replies) == answers(plain)
    assert_drafts_were_accepted_and_rejected(replies)


@pytest.mark.parametrize("remember", [True, False])
def test_what_recycling_learns_stays_with_its_owner(tiny_model, remember):
    class Counting(NumbaOps):
        """Token t is always followed by t + 1, so a reply gains only from an earlier one."""

        def embed(self, tokens, *rest):
            self.tokens = tokens
            return super().embed(tokens, *rest)

        def linear(self, x, weight, bias=None):
            out = super().linear(x, weight, bias)
            return out if weight.outputs != 260 else 9 * torch.eye(260)[(self.tokens[-len(x) :] + 1) % 260]

    speculation = RECYCLING | {"num_speculative_tokens": 3, "tree_width": 1, "remember_replies": remember}
    engine = engine_for(tiny_model, ops=Counting(1), speculation=speculation, enforce_eager=True)

    def accepted(**settings):
        [reply] = run(engine, ([50], SamplingParams(temperature=0, max_tokens=41, **settings)))
        assert reply.tokens == list(range(51, 92))
        return reply.finish.metrics.accepted_tokens

    assert accepted(cache_salt="a", speculation=False) == accepted(cache_salt="a") == 0
    assert accepted(cache_salt="a") == (30 if remember else 0)
    assert accepted(cache_salt="b") == 0
