"""The scheduler against a stand-in model whose every KV slot records the text that it was computed from."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.workers.core.draft_tree import NO_DRAFT, ROOT, DraftSource, DraftTree
from outrider.workers.core.request import Request, Sampling, Stopping
from outrider.workers.core.scheduler_output import BatchLimits, DraftPlan, KVTransfers, ModelRunnerOutput, SampledTokens
from outrider.workers.scheduler.block_pool import BlockPool
from outrider.workers.scheduler.kv_cache_manager import KVCacheManager
from outrider.workers.scheduler.scheduler import Scheduler

NO_GRAMMARS = SimpleNamespace(warm_up=lambda: None, start=lambda request: None)


def next_token(text):
    return hash(tuple(text)) % 3


def request(name, prompt, max_tokens=4, **fields):
    return Request(str(name), tuple(prompt), Sampling(), Stopping(max_tokens), **fields)


class Harness:
    def __init__(self, blocks=64, size=4, max_num_seqs=4, rows=32, window=0, caching=True, overlap=False, **options):
        self.size, self.window, self.rows, self.now = size, window, rows, 0.0
        self.pool, self.ended, self.replies = BlockPool(blocks), [], {}
        self.kv_cache_manager = KVCacheManager(self.pool, size, window, caching)
        limits = BatchLimits(max_num_seqs, rows, rows)
        self.scheduler = Scheduler(
            self.kv_cache_manager,
            limits,
            NO_GRAMMARS,
            [],
            lambda ended, _: self.ended.append(ended.id),
            lambda: self.now,
            **options,
        )
        self.kv, self.req_states, self.overlap, self.in_flight = {}, {}, overlap, None

    def add(self, *requests):
        for one in requests:
            self.scheduler.add(one)

    def step(self, draft=lambda entry, text: NO_DRAFT, in_flight=lambda: None):
        """The device runs a step only when it is collected: as late as it may."""
        scheduler, earlier = self.scheduler, self.in_flight
        self.note(scheduler.poll())
        if earlier and not scheduler.can_overlap():
            earlier = self.collect(*earlier)
        scheduled = scheduler.schedule()
        assert sum(entry.num_new_tokens for entry in scheduled) <= self.rows
        assert scheduled or earlier or not (scheduler.queues.running or scheduler.queues.waiting), (
            "the scheduler is stuck"
        )
        drafts = [DraftPlan(draft(entry, entry.sequence.tokens)) for entry in scheduled]
        self.in_flight = scheduled, scheduler.build_output(scheduled, drafts, KVTransfers([], [], []))
        in_flight()
        if earlier:
            self.collect(*earlier)
        if not (self.overlap and scheduled):
            self.in_flight = self.collect(*self.in_flight)
            tables = [sequence.kv for sequence in scheduler.queues.running]
            held = Counter(block for kv in tables for block in kv.blocks[kv.first_block :])
            assert all(self.pool.ref_count(block) == held[block] for block in range(self.pool.total))
            assert self.pool.available == self.pool.total - len(held)
        return [entry.sequence.request.id for entry in scheduled]

    def note(self, updates):
        for update in updates:
            update.merge_into(self.replies)

    def collect(self, scheduled, scheduler_output):
        for one in scheduler_output.new_reqs:
            self.req_states[one.req_index] = SimpleNamespace(
                table=dict(enumerate(one.blocks)), text=one.tokens, length=one.num_computed_tokens
            )
        for req_index, place, block in scheduler_output.new_blocks:
            self.req_states[req_index].table[place] = block
        outcomes = [
            self.compute(entry.sequence, segment)
            for entry, segment in zip(scheduled, scheduler_output.scheduled_reqs, strict=True)
        ]
        self.note(self.scheduler.commit(ModelRunnerOutput(list(filter(None, outcomes)), 0, 0, 0)))

    def compute(self, sequence, segment):
        req_index, host_drafts = self.req_states[segment.req_index], segment.draft.host_drafts.tokens
        start, text = req_index.length, req_index.text[: req_index.length + segment.num_new_tokens]
        assert start <= segment.start and (text == req_index.text) == segment.samples
        tokens, nodes = [], []
        while segment.samples and (not tokens or host_drafts[len(nodes) : len(nodes) + 1] == tokens[-1:]):
            nodes += [len(nodes)] * bool(tokens)
            tokens.append(next_token(text + tokens))
        written = text + host_drafts
        first_seen = max(0, start + 1 - self.window) if self.window else 0
        for position in range(first_seen, len(written)):
            block, source = (
                req_index.table[position // self.size],
                (sequence.request.cache_namespace, written[: position + 1]),
            )
            assert self.pool.ref_count(block), "a step touches a freed block"
            if position >= start:
                assert self.pool.ref_count(block) == 1, "a write to a shared block"
                self.kv[block, position % self.size] = source
            assert self.kv[block, position % self.size] == source
        req_index.text, req_index.length = req_index.text + tokens, len(text) + len(nodes)
        return SampledTokens(tokens, nodes, []) if segment.samples else None

    def drain(self, **hooks):
        for _ in range(20_000):
            if not (self.step(**hooks) or self.scheduler.queues.running or self.scheduler.queues.waiting):
                assert self.pool.available == self.pool.total
                return
        pytest.fail("the requests never finished")


@settings(max_examples=300)
@given(st.integers(0, 2**32), st.sampled_from([1, 4]), st.integers(4, 30), st.sampled_from([0, 0, 3, 9]), st.booleans())
def test_blocks_balance_and_hold_the_right_kv_under_random_schedules(seed, size, blocks, window, caching):
    rng = random.Random(seed)
    max_num_seqs = rng.randint(1, 5)
    harness = Harness(blocks, size, max_num_seqs, rng.randint(max_num_seqs, 20), window, caching, overlap=seed % 2)
    longest, stem = harness.kv_cache_manager.longest_sequence(60), rng.choices(range(3), k=60)
    requests, aborted = [], set()

    def draft(entry, known):
        tree, text = DraftTree(), [*known, *[next_token(known)] * entry.sequence.in_flight.num_placeholders]
        for _ in range(rng.randint(0, 6) if entry.should_sample else 0):
            text.append(next_token(text) if rng.random() < 0.8 else 9)
            tree.add(text[-1], ROOT + len(tree), 1.0, DraftSource.OWN_TEXT)
        return tree

    def maybe_abort():
        if requests and rng.random() < 0.1:
            aborted.add(victim := rng.choice(requests).id)
            harness.scheduler.abort(victim)

    for _ in range(40):
        if rng.random() < 0.5:
            prompt = [*stem[: rng.randrange(longest - 1)], rng.randrange(3)]
            fields = {"priority": rng.randint(0, 2), "cache_namespace": rng.choice([b"a", b"b"])}
            timeout = rng.choice([None, None, None, 5])
            requests.append(
                request(len(requests), prompt, rng.randint(1, longest - len(prompt)), timeout=timeout, **fields)
            )
            harness.add(requests[-1])
        maybe_abort()
        harness.now += 1
        harness.step(draft, maybe_abort)
    harness.drain(draft=draft)

    assert sorted(harness.ended) == sorted(one.id for one in requests)
    for one in requests:
        if one.id not in aborted and harness.replies[one.id].finish.reason != "timeout":
            text = list(one.prompt)
            for _ in range(one.stopping.max_tokens):
                text.append(next_token(text))
            assert harness.replies[one.id].tokens == text[len(one.prompt) :]


def test_prefill_chunks_and_decodes_share_a_step():
    harness = Harness(rows=8)
    harness.add(request("short", [1], 10), request("long", [2] * 20))
    assert [harness.step() for _ in range(3)] == [["short", "long"]] * 3
    assert (len(harness.replies["short"].tokens), len(harness.replies["long"].tokens)) == (3, 1)


def test_a_lower_priority_value_goes_first_and_takes_the_place_of_a_higher_one():
    harness = Harness(max_num_seqs=1)
    harness.add(request("batch", [1], priority=5))
    harness.step()
    harness.add(request("second", [1]), request("third", [1]), request("urgent", [1], priority=-1))
    harness.drain()
    assert harness.ended == ["urgent", "second", "third", "batch"]
    assert harness.replies["batch"].finish.metrics.preemptions == 1


def test_a_prefill_replica_samples_no_second_token_after_a_preemption():
    harness = Harness(caching=False, prefill_only=True)
    harness.add(request("prompt", [1] * 10))
    harness.step()
    scheduler = harness.scheduler
    scheduler.queues.preempt(scheduler.get_sequence("prompt"))
    [entry] = scheduler.schedule()
    assert (entry.num_new_tokens, entry.should_sample) == (11, False)


def test_nothing_is_preempted_for_a_request_that_only_waits_for_room_in_the_step():
    harness = Harness(rows=8)
    harness.add(request("batch", [1], 30, priority=5))
    harness.step()
    harness.add(request("long", [2] * 40), request("behind it", [3]))
    harness.drain()
    assert harness.scheduler.queues.num_preemptions == 0


def test_deadlines_end_running_and_waiting_requests_and_timings_add_up():
    harness = Harness(max_num_seqs=1, rows=4)
    harness.add(request("running", [1] * 6, 50, timeout=3), request("waiting", [1], timeout=2), request("last", [2], 2))
    for _ in range(6):
        harness.step()
        harness.now += 1
    assert {name: reply.finish.reason for name, reply in harness.replies.items()} == {
        "running": "timeout",
        "waiting": "timeout",
        "last": "length",
    }
    running, last = (harness.replies[name].finish.metrics for name in ("running", "last"))
    assert (running.queue_ms, running.prefill_ms, running.ttft_ms, running.decode_ms) == (0, 1000, 1000, 2000)
    assert (last.queue_ms, last.ttft_ms, last.decode_ms, last.steps) == (3000, 3000, 1000, 2)


def test_prefixes_are_shared_within_a_namespace_only():
    harness = Harness()
    for name, cache_namespace in enumerate([b"a", b"a", b"b"]):
        harness.add(request(name, range(12), cache_namespace=cache_namespace))
        harness.drain()
    assert [harness.replies[name].cached_tokens for name in "012"] == [0, 8, 0]


def test_a_sliding_window_runs_a_sequence_far_longer_than_the_pool():
    harness = Harness(blocks=4, window=10)
    assert harness.kv_cache_manager.longest_sequence(500) == 500
    harness.add(request("long", [1] * 200, 200))
    harness.drain()
    assert len(harness.replies["long"].tokens) == 200
    assert harness.scheduler.queues.num_preemptions == 0


def test_a_failure_while_committing_ends_that_request_only():
    harness = Harness()  # its table of token bytes is empty, so matching a stop string raises
    harness.add(Request("bad", (1,), Sampling(), Stopping(4, strings=("x",))), request("good", [1]))
    harness.drain()
    assert (harness.replies["bad"].finish.reason, harness.replies["good"].finish.reason) == ("error", "length")
