"""Seeded random runs of a prefill and a decode engine in one thread, with the test as their ingress and their clock."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain
from types import SimpleNamespace

import pytest

from outrider import SamplingParams
from outrider.parallel.mesh import lone_mesh
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import pick_device, start_engine
from outrider.workers.kv_transfer import decode, paired, worker
from outrider.workers.kv_transfer.messages import Route
from outrider.workers.scheduler.sequence import IN_KV_TRANSFER
from tests.heads.formats import save_drafter
from tests.tiny import answers, config_for, engine_for, run_requests
from tests.workers.kv_transfer.fake_transport import FakeTransport, SeededNetwork
from tests.workers.spec_decode.test_equivalence import twin

SEEDS = range(9)
FAULT_RATES = (0, 0.03, 0.08)
NUM_CALLS = 12
TICK_S = 0.1
TIMEOUT_S = 4
SMALL = {"block_size": 4, "kv_cache_tokens": 128, "max_num_seqs": 4, "max_num_batched_tokens": 24, "cpu_threads": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return twin(tmp_path_factory.mktemp("models"), 0.05, "Llama")


@pytest.fixture(scope="module")
def plain_engine(models):
    return engine_for(models[0], speculation={"method": "none"}, cpu_threads=1)


@pytest.fixture
def clock(monkeypatch):
    """Also takes the worker's thread away, and makes its chunks so small that their pacing matters."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    for module in (decode, paired):
        monkeypatch.setattr(module, "time", clock)
    inline = SimpleNamespace(submit=lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(worker, "ThreadPoolExecutor", lambda *_: inline)
    monkeypatch.setattr(worker, "_CHUNK_BYTES", 3000)
    monkeypatch.setattr(worker, "_MAX_CHUNKS_IN_TRANSIT", 3)
    return clock


class Cluster:
    def __init__(self, model, clock, **settings):
        self.clock = clock
        self.network = SeededNetwork()
        self.prefill = self._start(config_for(model, role="prefill", **SMALL, **settings))
        self.decode = self._start(config_for(model, role="decode", **SMALL, **settings))
        self.seen = Counter()

    def _start(self, config):
        transport = FakeTransport(self.network, config.role)
        return start_engine(config, Checkpoint(config), lone_mesh(pick_device(config)), transport=transport)

    def run(self, seed, fault_rate):
        """Returns the requests that were not aborted, and their outputs."""
        rng = random.Random(seed)
        stem = rng.choices(range(200), k=50)
        actions = defaultdict(list)  # by tick
        kept = []
        for _ in range(NUM_CALLS):
            kept += self._plan_call(rng, stem, actions)
        outputs = {}
        for tick in range(3000):
            self.clock.now += TICK_S
            for action in actions.pop(tick, ()):
                action()
            self.network.tick(rng, fault_rate)
            if rng.random() < 0.8:
                self._step(self.prefill)
                assert_no_second_token(self.prefill)
            if rng.random() < 0.8:
                for output in self._step(self.decode):
                    output.merge_into(outputs)
            if not actions and self._is_idle():
                return kept, [outputs[request.id] for request in kept]
        pytest.fail(f"seed {seed} never ended")

    def _plan_call(self, rng, stem, actions):
        prompt = stem[: rng.choice([0, 0, rng.randrange(50)])] + rng.choices(range(200), k=rng.randint(1, 30))
        params = SamplingParams(
            max_tokens=rng.choice([1, 2, 8, 20]),
            temperature=rng.choice([0, 0.8]),
            seed=rng.randrange(1000),
            n=rng.choice([1, 1, 1, 3]),
            priority=rng.randint(-1, 1),
            logprobs=1,
            prompt_logprobs=rng.choice([None, None, None, 1]),
        )
        requests = self.decode.input_processor.requests(prompt, params)
        route = Route(self.prefill.connector.peer_info, rng.choice(["prefill", "decode"]), 8, TIMEOUT_S)
        start = rng.randrange(80)
        if route.entrance == "prefill":  # either side may learn of it first
            back = replace(route, partner=self.decode.connector.peer_info)
            actions[start + rng.randrange(4)].append(partial(self.prefill.add, requests[0], route=back))
        start += rng.randrange(4)
        kept = []
        for request in requests:
            actions[start].append(partial(self.decode.add, request, route=route))
            route = replace(route, entrance="decode")
            if rng.random() < 0.05:  # as when the ingress loses the prefill replica
                actions[start + rng.randrange(15)].append(partial(self.decode.cancel_handoff, request.id))
            if rng.random() < 0.15:
                for engine in (self.prefill, self.decode):
                    actions[start + rng.randint(4, 15)].append(partial(engine.abort, request.id))
            else:
                kept.append(request)
        return kept

    def _step(self, engine):
        running = engine._scheduler.queues.running
        in_transfer = {
            sequence: sequence.metrics.preemptions for sequence in running if sequence.status in IN_KV_TRANSFER
        }
        outputs = engine.step()
        self.seen["preempted"] += sum(sequence.metrics.preemptions > count for sequence, count in in_transfer.items())
        self.seen["overlapped"] += any(sequence.in_flight.num_scheduled for sequence in running)
        assert_blocks_balance(engine)
        return outputs

    def _is_idle(self):
        busy = any(engine.has_work or engine.connector.num_handoffs for engine in (self.prefill, self.decode))
        return not busy and self.network.is_quiet


def assert_no_second_token(engine):
    for sequence in engine._scheduler.requests.sequences.values():
        assert sequence.length <= len(sequence.request.prompt) + 1


def assert_blocks_balance(engine):
    """Each block is held just by the running sequences that list it, and by the step in flight if they have left."""
    manager = engine.kv_cache_manager
    tables = [sequence.kv.blocks for sequence in engine._scheduler.queues.running]
    held = Counter(chain(*tables, *manager._deferred_frees))
    blocks = range(manager.pool.total)
    assert [manager.pool.ref_count(block) for block in blocks] == [held[block] for block in blocks]
    assert manager.pool.available == len(blocks) - len(held)
    if manager.state_manager:
        states = [sequence.kv.state for sequence in engine._scheduler.queues.running]
        pool = manager.state_manager.pool
        assert pool.available == pool.total - sum(1 + len(state.checkpoints) for state in states)


@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
@pytest.mark.parametrize("drafter", [False, True], ids=["plain", "drafter"])
def test_random_handoffs_give_the_tokens_of_plain_decoding(models, plain_engine, clock, overlap, drafter):
    speculation = {"model": str(models[1]), "num_speculative_tokens": 4} if drafter else {"method": "none"}
    cluster = Cluster(models[0], clock, speculation=speculation, async_scheduling=overlap)
    num_accepted = 0
    for seed in SEEDS:
        requests, outputs = cluster.run(f"{seed} {overlap} {drafter}", FAULT_RATES[seed % len(FAULT_RATES)])
        expected = run_requests(plain_engine, requests)
        assert answers(outputs) == answers(expected), seed
        assert [output.scores for output in outputs] == [output.scores for output in expected], seed
        assert cluster.prefill.stats().kv_blocks_used == cluster.decode.stats().kv_blocks_used == 0, seed
        num_accepted += sum(output.finish.metrics.accepted_tokens for output in outputs)

    assert set(cluster.decode.engine_metrics.handoffs) == {"done", "given_up", "not_needed", "ended_at_first_token"}
    assert set(cluster.network.fates) == {"delivered", "held", "lost", "failed", "unconfirmed"}
    assert cluster.seen["preempted"] > 0
    assert (cluster.seen["overlapped"] > 0) == overlap
    assert (num_accepted > 0) == drafter


@pytest.mark.parametrize("overlap", [False, True], ids=["serial", "overlap"])
def test_a_hybrids_state_goes_last_and_what_came_without_it_is_computed_again(tmp_path, clock, overlap):
    model = save_drafter("qwen3_5", tmp_path).target
    plain_engine = engine_for(model, speculation={"method": "none"}, enable_prefix_caching=False, cpu_threads=1)
    cluster = Cluster(model, clock, speculation={"num_speculative_tokens": 4}, async_scheduling=overlap)
    for seed in SEEDS[:6]:
        requests, outputs = cluster.run(f"{seed} {overlap}", FAULT_RATES[seed % len(FAULT_RATES)])
        assert answers(outputs) == answers(run_requests(plain_engine, requests)), seed
    assert {"done", "given_up"} <= set(cluster.decode.engine_metrics.handoffs)
