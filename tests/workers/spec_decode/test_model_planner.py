"""When the model drafter runs, against a made-up machine."""

import random
from dataclasses import replace

from outrider.workers.core.config import SpeculativeConfig
from outrider.workers.core.draft_tree import NO_DRAFT
from outrider.workers.core.request import Stopping
from outrider.workers.core.scheduler_output import BatchLimits, DraftFeedback, ModelRunnerOutput, SampledTokens
from outrider.workers.spec_decode.controller.controller import SpeculationController
from outrider.workers.spec_decode.controller.costs import DrafterCosts, StepCosts
from outrider.workers.spec_decode.controller.model_planner import ModelPlanner
from outrider.workers.spec_decode.proposer_spec import ProposerSpec
from tests.workers.spec_decode.test_controller import CURVE, Chains, decoding

STEP = CURVE[1]


def controller(price, max_length=10**6, **config):
    """A pass of the drafter costs `price` of the target's."""
    costs, config = StepCosts(CURVE, 0.0), SpeculativeConfig(**config)
    passes = StepCosts({rows: price * seconds for rows, seconds in CURVE.items()}, 0.0)
    planner = ModelPlanner(
        DrafterCosts(passes, price * STEP / 6, costs),
        ProposerSpec(max_length=max_length, block_size=16, max_num_tokens=256),
        config,
    )
    return SpeculationController(Chains(), planner, costs, BatchLimits(64, 256, 256), config)


def current(lookup_rate=0.0, length=10):
    chunk = decoding(lookup_rate, length, stopping=Stopping(10**6))
    chunk.sequence.kv.num_drafter_tokens = length - 1
    return chunk


def play(control, chunk, hit_rate, steps):
    """Returns the depth of each step."""
    rng, depths, sequence = random.Random(0), [], chunk.sequence
    for _ in range(steps):
        [draft] = control.draft([chunk])
        depths.append(draft.model.depth if draft.model else 0)
        feedback = []
        while len(feedback) < depths[-1] and (not feedback or feedback[-1].rank == 0):
            feedback.append(DraftFeedback(0 if rng.random() < hit_rate else None, 0.7))
        control.observe_feedback([chunk], ModelRunnerOutput([SampledTokens([], [], [], feedback=feedback)], 0, 0, 0))
        sequence.kv.num_drafter_tokens = draft.model.end if draft.model else sequence.kv.num_drafter_tokens
        sequence.tokens += [0] * (1 + sum(verdict.rank == 0 for verdict in feedback))
        sequence.num_computed_tokens = len(sequence.tokens) - 1
    return depths


def test_a_cheaper_or_better_drafter_goes_deeper():
    def usual_depth(price, hit_rate):
        return sorted(play(controller(price), current(), hit_rate, 200))[100]

    assert usual_depth(0.02, 0.8) > usual_depth(0.2, 0.8) > usual_depth(0.2, 0.4) > usual_depth(0.9, 0.8) == 0


def test_it_is_skipped_while_lookup_is_confident_and_feeds_one_tree_while_it_is_not():
    control = controller(0.1)
    [confident], [unsure] = control.draft([current(0.97)]), control.draft([current(0.3)])
    assert (confident.model, confident.rows >= 5) == (None, True)
    assert (unsure.rows, unsure.grows, len(unsure.host_drafts) > 0) == (5, True, True)


def test_it_is_not_worth_a_gap_in_a_text_that_lookup_otherwise_races_through():
    def runs_in_a_gap(tokens_a_step):
        control, chunk = controller(0.35), current(0.97)
        for _ in range(40):
            control.draft([chunk])
            chunk.sequence.tokens += [0] * tokens_a_step
            chunk.sequence.num_computed_tokens = chunk.sequence.kv.num_drafter_tokens = len(chunk.sequence.tokens) - 1
        control._proposer.propose = lambda *_: NO_DRAFT
        return control.draft([chunk])[0].grows

    assert runs_in_a_gap(1) and not runs_in_a_gap(5)


def test_a_bad_drafter_costs_almost_nothing_and_comes_back_when_it_is_good():
    control = controller(0.2)

    def passes(hit_rate, requests):
        chunks = [current(1e-9 * random.random()) for _ in range(requests)]
        return [sum(play(control, chunk, hit_rate, 50)) for chunk in chunks]

    passes(0.0, 10)
    assert 0 < 0.2 * sum(passes(0.0, 40)) < 0.012 * 40 * 50
    assert min(passes(0.9, 80)[-5:]) >= 50


def test_each_request_has_its_own_record():
    control, hard, easy = controller(0.2), current(0.0), current(0.001)
    for _ in range(10):
        play(control, easy, 0.9, 30)
        play(control, hard, 0.0, 30)
    assert sum(play(control, hard, 0.0, 10)) < 10 < sum(play(control, easy, 0.9, 10))


def test_a_long_prompt_is_caught_up_on_only_for_a_reply_that_repays_it():
    def first_work(max_tokens):
        control, chunk = controller(0.1), decoding(0.0, 600, stopping=Stopping(max_tokens))
        return next(filter(None, (control.draft([chunk])[0].model for _ in range(10))), None)

    work = first_work(1000)
    assert first_work(10) is None and (work.start, work.tokens, work.depth) == (0, 256, 0)


def test_under_load_it_does_not_run():
    assert not any(draft.model for draft in controller(0.3).draft([current() for _ in range(32)]))


def test_depth_shrinks_to_none_at_the_end_of_the_drafters_context_and_a_prefill_has_none():
    control = controller(0.01, max_length=20, adaptive=False)
    drafts = control.draft([current(length=length) for length in (10, 18, 20, 21)])
    assert [draft.model and draft.model.depth for draft in drafts] == [5, 3, 1, None]
    last_chunk = replace(decoding(0.0), num_new_tokens=4)
    last_chunk.sequence.num_computed_tokens = 6
    assert [bool(draft.model) for draft in control.draft([last_chunk, current()])] == [False, True]
