import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from outrider.workers.core.config import SpeculativeConfig
from outrider.workers.core.draft_tree import ROOT, DraftSource, DraftTree
from outrider.workers.core.request import Request, Sampling, Stopping
from outrider.workers.core.scheduler_output import BatchLimits, ModelRunnerOutput, ScheduledRequest, SchedulerOutput
from outrider.workers.scheduler.sequence import ScheduledSequence, Sequence, Timings
from outrider.workers.spec_decode.controller import controller as controller_module
from outrider.workers.spec_decode.controller.controller import SpeculationController
from outrider.workers.spec_decode.controller.costs import StepCosts

# Six rows for the price of one, and then a sixth of that price for each. Long steps make real time negligible.
CURVE = {1: 600.0, 6: 601.0, 12: 1200.0, 60: 6000.0}


class Chains:
    """Each request's chain has the acceptance rate that its id spells."""

    calls = 0

    def propose(self, request, tokens, min_probs, max_depth):
        self.calls += 1
        tree, rate = DraftTree(), float(request.id)
        while len(tree) < min(len(min_probs), max_depth) and rate ** (len(tree) + 1) >= min_probs[len(tree)]:
            tree.add(1, ROOT + len(tree), rate ** (len(tree) + 1), DraftSource.OWN_TEXT)
        return tree


def decoding(rate, length=10, **fields):
    request = replace(Request(str(rate), (0,) * length, Sampling(), Stopping(100)), **fields)
    return ScheduledSequence(
        Sequence(request, (0, 0), Timings(0.0), [0] * length, num_computed_tokens=length - 1), 1, True
    )


def controller(proposer=None, per_key=0.0, limits=BatchLimits(64, 256, 256), **config):  # noqa: B008
    return SpeculationController(
        proposer or Chains(), None, StepCosts(CURVE, per_key), limits, SpeculativeConfig(**config)
    )


def drafted(chunks, **settings):
    return [draft.rows for draft in controller(**settings).draft(chunks)]


def test_one_stream_fills_the_free_rows_with_its_best_guesses():
    assert drafted([decoding(0.5)]) == [5]


def test_free_rows_go_to_the_likeliest_nodes_of_the_whole_batch():
    assert drafted([decoding(0.3), decoding(0.6)]) == [1, 3]


def test_under_load_no_draft_pays():
    assert drafted([decoding(0.8) for _ in range(16)]) == [0] * 16


def test_rows_are_not_free_beside_a_prefill_or_behind_a_long_context():
    prefill = ScheduledSequence(replace(decoding(0.5, length=100).sequence, num_computed_tokens=0), 40, False)
    assert drafted([decoding(0.15), prefill]) == [0, 0]
    assert drafted([decoding(0.15)], per_key=0.1) == [2]
    assert drafted([decoding(0.15, length=5000)], per_key=0.1) == [0]


def test_caps_of_the_server_the_request_and_the_step():
    assert drafted([decoding(0.9)], num_speculative_tokens=2) == [2]
    assert drafted([decoding(0.9, max_drafts=1), decoding(0.9, max_drafts=0)]) == [1, 0]
    assert drafted([decoding(0.9, stopping=Stopping(3))]) == [2]
    assert drafted([decoding(0.9)], limits=BatchLimits(4, 4, 4)) == [3]
    assert drafted([decoding(0.1) for _ in range(16)], adaptive=False, num_speculative_tokens=3) == [3] * 16


@pytest.fixture
def slow_clock(monkeypatch):
    """Proposing seems to take a tenth of a step of one row."""
    monkeypatch.setattr(controller_module, "time", SimpleNamespace(perf_counter=itertools.count(0, 60).__next__))


def test_a_proposer_that_does_not_pay_rests_and_is_woken_by_a_probe(slow_clock):
    proposer = Chains()
    control = controller(proposer)
    for _ in range(160):
        control.draft([decoding(0.0)])
    assert 20 < proposer.calls < 50
    assert [control.draft([decoding(0.7)])[0].rows > 0 for _ in range(40)][-20:] == [True] * 20


def test_drafting_comes_back_at_once_when_the_load_falls(slow_clock):
    control = controller()
    for _ in range(98):
        control.draft([decoding(0.7) for _ in range(16)])
    assert [control.draft([decoding(0.7)])[0].rows >= 5 for _ in range(3)] == [True] * 3


def test_a_step_whose_tokens_are_in_flight_does_not_use_up_the_probe(slow_clock):
    limits = BatchLimits(64, 256, 256)
    control = SpeculationController(Chains(), None, StepCosts(CURVE, 0.0), limits, SpeculativeConfig(), overlap=True)
    for _ in range(98):
        control.draft([decoding(0.7) for _ in range(16)])
    overlapped = decoding(0.7)
    overlapped.sequence.in_flight.num_placeholders = 1
    assert not control.needs_tokens([overlapped.sequence] * 16)
    assert control.draft([overlapped])[0].rows == 0
    assert control.needs_tokens([overlapped.sequence])
    assert control.draft([decoding(0.7)])[0].rows >= 5


def test_a_tree_that_is_larger_than_asked_for_is_cut():
    eager = SimpleNamespace(propose=lambda request, tokens, _, depth: Chains().propose(request, tokens, [0] * 40, 40))
    assert drafted([decoding(0.9)], proposer=eager, adaptive=False, num_speculative_tokens=3) == [3]


def test_rows_up_to_the_end_of_a_bucket_are_free_where_steps_are_padded():
    def rows(padded):
        costs = StepCosts({1: 600.0, 8: 620.0, 16: 700.0, 24: 1400.0}, 0.0, padded=padded)
        control = SpeculationController(Chains(), None, costs, BatchLimits(64, 256, 256), SpeculativeConfig())
        return 9 + sum(draft.rows for draft in control.draft([decoding(0.05) for _ in range(9)]))

    assert (rows(padded=False), rows(padded=True)) == (9, 16)


@pytest.mark.parametrize(("idle_seconds", "waits"), [(30.0, True), (400.0, False)])
def test_lookup_holds_up_overlapped_steps_only_while_it_wins_back_the_wait(idle_seconds, waits):
    control = SpeculationController(
        Chains(), None, StepCosts(CURVE, 0.0), BatchLimits(64, 256, 256), SpeculativeConfig(), True
    )
    chunk, waited = decoding(0.25), []
    for _ in range(160):
        chunk.sequence.in_flight.num_placeholders = chunk.sequence.in_flight.num_scheduled = 1
        waited.append(control.needs_tokens([chunk.sequence]))
        chunk.sequence.in_flight.num_placeholders = chunk.sequence.in_flight.num_scheduled = int(not waited[-1])
        [draft] = control.draft([chunk])
        assert bool(draft.rows) == waited[-1]
        plan = SchedulerOutput([], [ScheduledRequest(0, 9, 1, True, draft)])
        control.observe_step(plan, ModelRunnerOutput([], 0, 600.0, 0), idle_seconds if waited[-1] else None)
    assert sum(waited[-80:]) == (80 if waits else 5)


def test_the_curve_follows_the_machine():
    costs = StepCosts(CURVE, 0.0)
    for _ in range(300):
        costs.observe(1, 0, 900.0)
        costs.observe(6, 0, 1800.0)
    assert costs.seconds(1, 0) == pytest.approx(900, rel=0.03)
    assert costs.seconds(6, 0) == pytest.approx(1800, rel=0.03)
    assert costs.seconds(12, 0) >= costs.seconds(6, 0)
    costs.observe(6, 0, 1e6)
    assert costs.seconds(6, 0) == pytest.approx(1800, rel=0.12)
