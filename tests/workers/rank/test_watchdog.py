import threading

import numba

from outrider.parallel.heartbeat import Heartbeat
from outrider.workers.rank.watchdog import RankHealth, Watchdog, read_health
from tests.ranks import in_thread

PATIENCE = 10


def verdict_after(seconds, *ranks):
    """Each rank is a function from the time to its answer."""
    watchdog = Watchdog(len(ranks), 0)
    for now in range(seconds):
        for rank, answer in enumerate(ranks):
            if health := answer(now):
                watchdog.record(rank, health, now)
        if verdict := watchdog.stall(now, PATIENCE):
            return now, verdict
    return None


def rank(beats=lambda now: 0, resting=False, compiling=False):
    return lambda now: RankHealth(beats(now), "TP all_reduce", resting, compiling, ())


def test_a_long_prefill_a_compile_and_sleep_are_no_stall():
    assert verdict_after(100, rank(beats=lambda now: now // 9), rank()) is None
    assert verdict_after(100, rank(compiling=True), rank()) is None
    assert verdict_after(100, rank(resting=True), rank(resting=True)) is None


def test_ranks_that_answer_but_wait_for_ever():
    stops_at_20 = rank(beats=lambda now: min(now, 20))
    assert verdict_after(100, stops_at_20, stops_at_20) == (31, "no rank has made progress for 10 s")
    assert verdict_after(100, rank(resting=True), rank()) == (11, "no rank has made progress for 10 s")


def test_a_rank_that_is_paused_in_its_sleep():
    asleep = rank(resting=True)
    assert verdict_after(100, asleep, lambda now: now < 5 and asleep(now)) == (15, "rank 1 has not answered for 10 s")


def test_a_real_compile_is_seen_from_another_thread():
    threads, heartbeat = [], Heartbeat()

    def compile_something():
        threads.append(threading.get_ident())
        return numba.njit("int64(int64)")(lambda x: sum([x * i for i in range(x)]))(3)

    compiling, seen = in_thread(compile_something), []
    while not compiling.done():
        seen += [read_health(heartbeat, thread).preparing for thread in threads]
    here = read_health(heartbeat, threading.get_ident())
    assert any(seen) and not here.preparing and here.stack[-1].endswith("in read_health")
