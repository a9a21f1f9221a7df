"""The step protocol, with random states on real groups."""

import functools
import random
import threading
import time
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import distributed

from outrider.parallel.layout import ParallelConfig
from outrider.parallel.sync import ForwardPass, ForwardPlan, StepFlags, StepSync, plan_forward
from tests.ranks import in_thread, meshes_for, together

FLAGS = st.builds(
    StepFlags,
    tokens=st.just(0) | st.integers(1, 300),
    disable_speculation=st.booleans(),
    skip_propose=st.booleans(),
    need_hidden_states=st.booleans(),
    draft_tokens=st.lists(st.integers(1, 50), max_size=4).map(tuple),
)


@functools.cache
def replica(layout):
    return [(mesh, StepSync(mesh)) for mesh in meshes_for(layout)]


def collectives_of(passes):
    """What a rank's passes ask of the others: their order and their shapes."""
    return [one.group_tokens for one in passes.drafts], passes.target and passes.target.group_tokens


@given(script=st.lists(st.tuples(FLAGS, FLAGS, FLAGS), max_size=8), spread=st.booleans())
def test_all_ranks_issue_the_same_collectives(script, spread):
    script = [*script, (StepFlags(),) * 3]

    def play(rank):
        (mesh, sync), steps = rank, []
        for index, flags in enumerate(script):
            own, anyone = flags[mesh.dp.rank], any(one.has_work for one in flags)
            if sync.asleep and not anyone:
                continue
            assert sync.wake(own.has_work and not mesh.tp.rank, wait=True)
            plan, passes = sync.follow() if mesh.tp.rank else (index, sync.lead(own, lambda index=index: index))
            assert plan == index and sync.asleep != anyone
            steps.append((own, passes))
        return steps

    for step in zip(*together(play, replica(ParallelConfig(tp=2, dp=3, expert_parallel=spread))), strict=True):
        assert step[0::2] == step[1::2]
        assert not spread or len({repr((collectives_of(passes), passes.need_hidden_states)) for _, passes in step}) == 1
        for own, passes in step:
            real = [one.tokens for one in (*passes.drafts, passes.target) if one and one.tokens]
            assert real == ([*own.draft_tokens[: own.draft_depth], own.tokens] if own.has_work else [])
            assert all(one.tokens <= one.group_tokens for one in (*passes.drafts, passes.target) if one)
            assert spread or all(one.tokens for one in (*passes.drafts, passes.target) if one)  # no needless dummy


def test_an_idle_rank_and_one_that_opted_out_run_dummies_for_one_that_drafts():
    drafting = StepFlags(9, disable_speculation=False, skip_propose=False, need_hidden_states=True, draft_tokens=(5, 2))
    everyone = [drafting, StepFlags(30, draft_tokens=(7, 7, 7)), StepFlags()]
    assert [plan_forward(own, everyone)._replace(partners=()) for own in everyone] == [
        ForwardPlan((ForwardPass(5, 5), ForwardPass(2, 2)), ForwardPass(9, 30), True),
        ForwardPlan((ForwardPass(0, 5), ForwardPass(0, 2)), ForwardPass(30, 30), True),
        ForwardPlan((ForwardPass(0, 5), ForwardPass(0, 2)), ForwardPass(0, 30), True),
    ]


@pytest.mark.parametrize("nodes", ["aaa", "abc"])
def test_work_that_arrives_while_the_group_falls_asleep_is_never_missed(nodes):
    """Each rank's next piece of work comes within a step or two of the last, at a moment of its own."""
    pieces, finished = 150, []

    def loop(mesh):
        sync, rng, done, sleeps = StepSync(mesh), random.Random(mesh.dp.rank), 0, 0
        due = time.monotonic()
        while len(finished) < 3 or not sync.asleep or sync.wake(False):
            has_work = done < pieces and time.monotonic() >= due
            if not sync.wake(has_work):
                time.sleep(1e-5)
                continue
            sync.lead(StepFlags(int(has_work)), lambda: None)
            sleeps += sync.asleep
            if has_work:
                done, due = done + 1, time.monotonic() + rng.choice([0, 1e-4, 1e-3, 1e-2]) * rng.random()
                finished.extend([mesh] * (done == pieces))
        return done, sleeps

    results = together(loop, meshes_for(ParallelConfig(dp=3), nodes))
    assert results == [(pieces, results[0][1])] * 3 and results[0][1] > 0


def test_a_ring_wakes_a_rank_that_was_still_awake_and_a_stale_one_does_not():
    first, second = (StepSync(mesh) for mesh in meshes_for(ParallelConfig(dp=2)))

    def step(tokens):
        together(lambda sync: sync.lead(StepFlags(tokens), lambda: None), [first, second])

    assert first.wake(True) and second.wake(True)  # both ring, and neither hears
    step(1)
    step(0)
    assert not first.wake(False) and not second.wake(False)
    assert first.wake(True)
    assert in_thread(second.wake, False, True).result(30)


@pytest.mark.parametrize(("nodes", "through_torch"), [("abcd", True), ("aaaa", False)], ids=["gloo", "shared memory"])
@pytest.mark.parametrize("plan_bytes", [10, 5000, 3 << 20])
def test_the_plan_goes_by_broadcast_and_the_flags_by_all_gather(monkeypatch, nodes, through_torch, plan_bytes):
    meshes = meshes_for(ParallelConfig(tp=2, dp=2, expert_parallel=True), nodes)
    calls = defaultdict(list)

    def spy_on(name):
        real = getattr(distributed.ProcessGroupGloo, name)

        def spy(backend, *arguments):
            calls[threading.get_ident()].append(name)
            return real(backend, *arguments)

        monkeypatch.setattr(distributed.ProcessGroupGloo, name, spy)

    spy_on("broadcast")
    spy_on("_allgather_base")
    plans = [random.Random(dp_rank).randbytes(plan_bytes) for dp_rank in range(2)]
    flags = [StepFlags(3, disable_speculation=False, need_hidden_states=True), StepFlags(5)]

    def step(mesh):
        sync = StepSync(mesh)
        plan = plans[mesh.dp.rank]
        received, passes = sync.follow() if mesh.tp.rank else (plan, sync.lead(flags[mesh.dp.rank], lambda: plan))
        return received == plan, passes.partners, calls[threading.get_ident()]

    broadcasts = ["broadcast"] * (1 if plan_bytes == 10 else 2)
    expected = [*broadcasts, "_allgather_base"] if through_torch else []
    assert together(step, meshes) == [(True, tuple(flags), expected)] * 4
