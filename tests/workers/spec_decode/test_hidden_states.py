"""`need_hidden_states` decides whether a pass taps the states that a head reads."""

import threading
from collections import defaultdict
from dataclasses import replace

import pytest

from outrider import SamplingParams
from outrider.workers.spec_decode.tree.autoregressive import AutoregressiveProposer
from tests.captured import Replayer
from tests.heads.formats import save_drafter
from tests.ranks import Replica
from tests.tiny import answers, engine_for, random_prompt, run

PARAMS = SamplingParams(seed=1, max_tokens=12, ignore_eos=True, logprobs=1)
OPTED_OUT = replace(PARAMS, speculation=False)
MTP = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_drafter("glm", tmp_path_factory.mktemp("glm")).target


@pytest.fixture
def taps(monkeypatch):
    """For each rank's proposer, whether its passes gave states."""
    seen = defaultdict(set)
    observe = AutoregressiveProposer.observe
    lock = threading.Lock()

    def watch(proposer, verified):
        with lock:
            seen[proposer].add(verified.hidden_states is not None)
        observe(proposer, verified)

    monkeypatch.setattr(AutoregressiveProposer, "observe", watch)
    return seen


@pytest.mark.parametrize("nodes", ["aa", "ab"], ids=["shared memory", "gloo"])
@pytest.mark.parametrize("share_passes", [True, False])
def test_ranks_that_share_a_pass_tap_if_any_of_them_needs_to(model, taps, nodes, share_passes):
    replica = Replica(model, nodes=nodes, speculation=MTP, data_parallel_size=2, enable_expert_parallel=share_passes)

    def tapping(*params):
        taps.clear()
        replies = replica.run(*([(random_prompt(9), one)] for one in params))
        return answers(replies), sorted(map(any, taps.values()))

    plain, neither = tapping(OPTED_OUT, OPTED_OUT)
    mixed, one_needs = tapping(PARAMS, OPTED_OUT)
    assert neither == [False, False]
    assert one_needs == [share_passes, True]
    assert mixed == plain


def test_a_graph_that_does_not_tap_is_not_replayed_for_a_step_that_must(model, taps):
    engine = engine_for(model, recorder=Replayer, speculation=MTP | {"num_speculative_tokens": 1})
    for params, tapped in ((OPTED_OUT, False), (PARAMS, True), (OPTED_OUT, False)):
        taps.clear()
        run(engine, (random_prompt(9), params))
        assert list(taps.values()) == [{tapped}]


def test_a_head_starts_after_the_cached_blocks_that_have_no_states(model, monkeypatch):
    engine = engine_for(model, speculation=MTP, enforce_eager=True)
    first_keys = set()
    propose = AutoregressiveProposer.propose

    def watch(proposer, batch, tree):
        first_keys.add(int(batch.first_level().layout.first_keys[0]))
        return propose(proposer, batch, tree)

    monkeypatch.setattr(AutoregressiveProposer, "propose", watch)
    for seed, (caching, first_key) in enumerate([(OPTED_OUT, 33), (PARAMS, 1)]):
        prompt = random_prompt(40, seed)
        expected = run(engine, (prompt, caching))
        first_keys.clear()
        [cached] = run(engine, (prompt, PARAMS))
        assert answers([cached]) == answers(expected)
        assert (cached.cached_tokens, first_keys) == (32, {first_key})
        assert cached.finish.metrics.draft_tokens > 0
