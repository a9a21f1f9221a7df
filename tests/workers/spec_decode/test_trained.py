"""Trained drafters must be accepted often. Equal output would prove little: the target corrects a broken drafter."""

from dataclasses import replace
from itertools import pairwise

import pytest

from outrider import SamplingParams
from outrider.kernels.cpu.backend import NumbaOps
from outrider.workers.kv_transfer.messages import TransferDone
from tests.heads.trained import TRAINED_KINDS, prompt, train_drafter
from tests.ranks import Replica
from tests.servers import bare_server
from tests.tiny import answers, engine_for, run

JOBS = [(prompt(seed), SamplingParams(temperature=0, max_tokens=60, logprobs=1)) for seed in range(8)]


class Tally(NumbaOps):
    """Notes the accepted path of every tree that has drafts, unless its step is replayed from a graph."""

    def __init__(self):
        super().__init__(1)
        self.paths = []

    def accept(self, trees, sampled):
        paths, starts = super().accept(trees, sampled), trees.starts.tolist()
        for start, end in pairwise(starts):
            if end - start > 3:
                rows, parents = [row for row in paths[start:end].tolist() if row > 0], trees.parents[start:end].tolist()
                self.paths.append([parents.index(parents[row]) == row for row in rows])  # whether each is a first child
        return paths

    def rates(self):
        """Of acceptance at depth 1, 2 and 3, each given the one before."""
        reached, self.paths = [sum(len(path) >= depth for path in self.paths) for depth in range(4)], []
        return [reached[depth + 1] / reached[depth] for depth in range(3)]


@pytest.fixture(scope="module", params=TRAINED_KINDS)
def trained(request, tmp_path_factory):
    drafter = train_drafter(request.param, tmp_path_factory.mktemp(request.param))
    method = request.param if drafter.head else "mtp"
    chain = {"num_speculative_tokens": 3, "tree_width": 1}
    return drafter.target, chain | {"method": method, "model": drafter.head and str(drafter.head)}


@pytest.mark.parametrize("tp", [1, 2])
def test_at_each_depth_cold_and_cached(trained, tp):
    (target, speculation), engine_metrics = trained, Tally()
    replica = Replica(
        target, ops_of=lambda rank: None if rank else engine_metrics, speculation=speculation, tensor_parallel_size=tp
    )
    engine_metrics.paths.clear()
    for cached_tokens in (0, 32):
        assert {reply.cached_tokens for reply in replica.run(JOBS)} == {cached_tokens}
        assert min(engine_metrics.rates()) > 0.8


def test_through_preemption_and_small_chunks(trained):
    (target, speculation), engine_metrics = trained, Tally()
    engine = engine_for(
        target, ops=engine_metrics, speculation=speculation, kv_cache_tokens=256, max_num_batched_tokens=24
    )
    engine_metrics.paths.clear()
    run(engine, *JOBS)
    assert engine.stats().preemptions > 0 and min(engine_metrics.rates()) > 0.8


def test_on_a_later_branch_of_a_tree(trained):
    (target, speculation), engine_metrics = trained, Tally()
    tree = speculation | {"num_speculative_tokens": 10, "tree_width": 2, "tree_depth": 3}
    engine = engine_for(target, ops=engine_metrics, speculation=tree)
    engine_metrics.paths.clear()
    assert answers(run(engine, *JOBS)) == answers(run(engine_for(target, speculation={"method": "none"}), *JOBS))
    turned = [path for path in engine_metrics.paths if False in path[:2]]
    assert len(turned) >= 5 and sum(path[-1] or len(path) == 3 for path in turned) > 0.7 * len(turned)  # it went on
    assert (
        min(engine_metrics.rates()) > 0.93
    )  # which also needs the states of those branches to have moved with their KV


def test_sampled_forks_are_foreseen_through_the_targets_noise(trained):
    (target, speculation), engine_metrics = trained, Tally()
    engine = engine_for(target, ops=engine_metrics, speculation=speculation)
    engine_metrics.paths.clear()
    run(
        engine,
        *((text, replace(params, temperature=0.8, top_k=2, seed=seed)) for seed, (text, params) in enumerate(JOBS)),
    )
    assert min(engine_metrics.rates()) > 0.8


@pytest.mark.parametrize(("entrance", "decode_tp", "prefill_tp"), [("decode", 1, 2), ("prefill", 2, 1)])
def test_from_the_first_step_after_a_handoff(trained, entrance, decode_tp, prefill_tp):
    target, speculation = trained
    pools = {"tensor_parallel_size": decode_tp, "prefill_tensor_parallel_size": prefill_tp, "prefill_replicas": 1}
    options = {"pd_entrance": entrance, "pd_min_prompt_tokens": 1, "max_num_batched_tokens": 24, "cpu_threads": 1}
    options |= {"speculative_config": speculation | {"adaptive": False}, "kv_cache_tokens": 2048}
    expected = run(engine_for(target, speculation={"method": "none"}), *JOBS)
    with bare_server(target, **pools, **options) as server:
        for longest, least_accepted in ((5, 0.8), (60, 0.7)):  # with 5, there is one step if its drafts are right
            ask = {"temperature": 0, "max_tokens": longest, "return_token_ids": True, "cache_salt": str(longest)}
            replies = [server.call("/v1/completions", ask | {"prompt": text})[1] for text, _ in JOBS]
            assert [one["choices"][0]["token_ids"] for one in replies] == [one.tokens[:longest] for one in expected]
            metrics = [one["metrics"] for one in replies]
            assert all(one["disaggregated"] for one in metrics)
            assert sum(one["accepted_tokens"] for one in metrics) > least_accepted * 8 * (longest - 1) * 3 / 4
        assert all(
            len(one.drafts) >= 3 and one.num_drafter_tokens == 40
            for one in server.transport.carried
            if isinstance(one, TransferDone)
        )
