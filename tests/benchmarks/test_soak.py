"""A short soak, on the bare app."""

import asyncio
from dataclasses import replace

import pytest

from outrider.benchmarks.soak.traffic import Soak, SoakPlan
from tests.adapters import save_adapter
from tests.images.pictures import save_qwen_vl
from tests.ranks import in_thread
from tests.servers import bare_server

PLAN = SoakPlan(seconds=5, requests=200, clients=12, kill_every=2, seed=0, cases=40)
SMALL = {
    "kv_cache_tokens": 384,
    "max_num_batched_tokens": 48,
    "cpu_threads": 1,
    "speculative_config": {"adaptive": False},
}


@pytest.mark.parametrize("kind", ["adapters", "images and hand-offs"])
def test_every_answer_is_the_one_that_it_gets_alone(tiny_model, tmp_path, kind):
    if kind == "adapters":
        adapters = [save_adapter(tiny_model, tmp_path / str(seed), seed=seed) for seed in range(3)]
        model, options = tiny_model, {"lora_modules": [f"{one.name}={one.path}" for one in adapters], "max_loras": 2}
    else:
        save_qwen_vl(tmp_path)
        model, options = tmp_path, {"prefill_replicas": 1, "pd_min_prompt_tokens": 20, "pooling": "mean"}
    with bare_server(model, num_replicas=2, **options, **SMALL) as server:

        def replace_replica(status):
            [replica] = [one for one in server.replicas if one.info.id == status["id"]]
            replica.kill()
            server.start_replica(
                server.config.prefill_engine if replica.role == "prefill" else server.config.decode_engine
            )

        starts = []
        outcome = asyncio.run(Soak(server.url, PLAN, lambda one: starts.append(in_thread(replace_replica, one))).run())
        for start in starts:
            start.result(60)
    assert outcome.faults == [] and len(outcome.sent) == 4
    assert outcome.kills and outcome.accepted_tokens


def test_a_wrong_answer_is_found(tiny_model):
    with bare_server(tiny_model, **SMALL) as server:

        def spoil():
            server.replicas[0].engine._runner._model.cos_sin[5:].zero_()

        outcome = asyncio.run(Soak(server.url, replace(PLAN, seconds=0, requests=30, cases=5), None).run(spoil))
    assert outcome.fault_count > 5 and "not the answer that it gets alone" in outcome.faults[0]
