"""Routing by prefix, several ingresses, draining, and waking from zero, on the bare app."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from outrider.serve_app.deploy.scaling import PRESSURE, pressure_of, wanted_replicas
from outrider.serve_app.routing.router import Router
from outrider.serve_app.settings.options import Size, read_options
from outrider.workers.core.errors import StartupError
from outrider.workers.core.outputs import EngineStats, StepTimes
from tests.ranks import in_thread
from tests.serve_app.routing.test_router import BODY, QUICK, running
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt, save_model


def on_its_loop(server, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, server.event_loop)


def second_ingress(server):
    async def connect():
        router = Router(server.fleet, None, server.config, server.replicas[0].endpoint.vocabulary)
        await router.connect()
        return router

    router = on_its_loop(server, connect()).result(30)
    wait_until(lambda: len(router.replicas) == len(server.replicas))
    return router


def test_two_caches_that_each_hold_half_of_the_prefixes_hold_them_all(tiny_model):
    def cached(task, question):
        body = {"prompt": random_prompt(96, task) + random_prompt(5, question), "max_tokens": 2}
        return server.call("/v1/completions", body)[1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    with bare_server(tiny_model, num_replicas=2, **QUICK | {"kv_cache_tokens": 4 * 96 + 32}) as server:
        assert [cached(task, 0) for task in range(8)] == [0] * 8
        assert [cached(task, turn) for turn, task in enumerate(random.Random(0).choices(range(8), k=20))] == [96] * 20

        def views(router):
            return {replica.info.id: replica.ranks[0]._cached for replica in router.replicas}

        other = second_ingress(server)
        cached(9, 0)  # which pushes a prefix out
        wait_until(lambda: views(other) == views(server.router))
        assert sorted(map(len, views(other).values())) == sorted(one["kv_blocks_cached"] for one in server.statuses())


def test_load_outweighs_a_prefix_and_every_ingress_sees_it(tiny_model):
    with bare_server(tiny_model, num_replicas=2, **QUICK) as server:
        other, server.step_delay = second_ingress(server), 0.1
        with server.open_request(BODY | {"prompt": random_prompt(100)}):
            wait_until(lambda: any(one["steps_per_minute"] > 2 for one in server.statuses()))  # past its prefill
            with server.open_request(BODY | {"prompt": random_prompt(100), "n": 4}):  # these go where it is cached
                wait_until(lambda: sorted(running(server)) == [0, 5])
                with server.open_request(BODY | {"prompt": random_prompt(100)}):
                    wait_until(lambda: sorted(running(server)) == [1, 5])
                    wait_until(lambda: sorted(one.load for one in other.replicas) == [1, 5])


def test_a_draining_replica_ends_its_streams_or_passes_them_on_and_zero_is_healthy(tiny_model):
    with bare_server(tiny_model, min_replicas=0, max_replicas=2, **QUICK) as server:
        expected, server.step_delay = server.stream(BODY)(), 0.02
        first, whole = server.replicas[0], server.stream(BODY)
        assert not first.loop.drain()
        wait_until(lambda: server.status()["state"] == "draining")
        waiting = in_thread(lambda: server.stream(BODY)())
        wait_until(lambda: server.fleet.wakes > 1)
        assert server.load() == (1, 0) and server.call("/health")[0] == 200
        server.step_delay = 0
        assert whole() == expected and wait_until(first.loop.drain)
        first.kill()
        wait_until(lambda: server.statuses() == [])
        assert server.call("/health")[0] == 200 and not waiting.done()

        server.step_delay = 0.02
        for _ in range(3):  # more often than a request may lose replicas through faults
            replica = server.start_replica()
            wait_until(lambda: running(server) == [1])
            replica.loop.drain()
            wait_until(lambda: server.status()["state"] == "draining")
            assert not any(request.losses for request in server.router._requests.values())
            replica.kill()
            wait_until(lambda: server.statuses() == [])
        server.step_delay = 0
        server.start_replica()
        assert waiting.result(60) == expected


def test_an_ingress_that_drains_ends_its_streams_and_takes_no_more(tiny_model):
    with bare_server(tiny_model, **QUICK) as server:
        server.step_delay = 0.05
        whole = server.stream(BODY)
        drained = on_its_loop(server, server.router.drain())
        wait_until(lambda: server.call("/health")[0] == 503)
        assert server.call("/v1/completions", BODY)[0] == 503 and not drained.done()
        server.step_delay = 0
        assert len(whole()[1]) == 120 and drained.result(30) is None


def test_a_replica_with_another_tokenizer_is_not_used(tiny_model, tmp_path, caplog):
    save_model(tmp_path)
    with bare_server(tiny_model, min_replicas=1, max_replicas=2, **QUICK) as server:
        server.start_replica(model=str(tmp_path))
        wait_until(lambda: "another tokenizer" in caplog.text)
        assert len(server.statuses()) == 1


def test_pressure_comes_from_the_queue_or_the_kv_or_from_any_use():
    def stats(running=0, waiting=0, backlog=0, used=0, steps=0):
        return EngineStats(running, waiting, backlog, 100, used, 0, 0, steps, StepTimes())

    assert pressure_of(stats(), stats(), 10, 16) == 0 < pressure_of(stats(steps=1), stats(), 10, 16) < 0.1
    assert pressure_of(stats(10, 15, used=20), None, 10, 16) == 2.5
    assert pressure_of(stats(2, 1, backlog=640, used=80), None, 10, 16) == 1.5
    assert pressure_of(stats(1, used=100), None, 10, 16) == 1  # a second replica could not help a lone request

    context = SimpleNamespace(running_replicas=["a", "b"], target_num_replicas=3)
    for pressures, wanted in (({"a": 1.5, "b": 0.25, "gone": 9}, 1.75), ({"a": 0}, 3)):
        context.aggregated_metrics = {PRESSURE: pressures}
        assert wanted_replicas(context)[0] == wanted


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"max_replicas": 3}, Size(1, 3)),
        ({"min_replicas": 0}, Size(0, 1)),
        ({"min_replicas": 2}, Size(2, 2)),
        ({"min_replicas": 3, "max_replicas": 2}, "above max_replicas"),
        ({"num_replicas": 2, "max_replicas": 3}, "num_replicas fixes"),
        ({"prefill_replicas": 2, "max_prefill_replicas": 1}, "above max_prefill_replicas"),
        ({"prefill_tensor_parallel_size": 2}, "needs prefill_replicas"),
        ({"pd_entrance": "both"}, "--pd-entrance"),
    ],
)
def test_sizes(given, expected):
    if isinstance(expected, Size):
        assert read_options({"model": "any", **given}).size == expected
    else:
        with pytest.raises(StartupError, match=expected):
            read_options({"model": "any", **given})
