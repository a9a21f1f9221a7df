"""On a Ray cluster of two nodes that someone else started."""

import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from outrider import LLM, SamplingParams
from tests.clusters import ROOT, local_cluster
from tests.servers import OUTRIDER, Server, free_port, real_server, wait_until
from tests.tiny import random_prompt, save_model, save_tokenizer
from tests.workers.models.test_decoder import our_logits

ASK = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}
LONG = {"prompt": random_prompt(10), "max_tokens": 60, "seed": 1, "ignore_eos": True}
SMALL = ["--max-num-batched-tokens", "16", "--speculative-config", '{"adaptive": false}']


def assert_close_to_one_rank(reply, folder):
    _, tokens, logprobs = reply
    expected = our_logits(folder, LONG["prompt"] + tokens[:-1])[-len(tokens) :].log_softmax(-1)
    assert logprobs == pytest.approx(expected[range(len(tokens)), tokens].tolist(), abs=1e-4)


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(nodes=2, num_cpus=2, num_gpus=2) as running:  # the GPUs are only counts
        yield running


def test_tp_2_by_dp_2_with_experts_spread_over_two_nodes(cluster, tmp_path):
    address, env, folder = cluster.address, cluster.env, tmp_path / "model"
    save_model(folder, "Glm4Moe")
    save_tokenizer(folder)
    flags = ["--ray-address", address, "-tp", "2", "-dp", "2", "--enable-expert-parallel", *SMALL]
    flags += ["--device", "cpu"]
    port = free_port()  # a Serve that already runs keeps it, and the command must print that one
    cluster.run("serve", "start", "--address", address, "--http-port", port)
    with real_server(tmp_path / "log", folder, *flags, env=env) as server:
        ranks = server.status()["ranks"]
        assert server.port == port and "device: 4 x CPU" in server.log.read_text()
        assert [(one["dp_rank"], one["tp_rank"]) for one in ranks] == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert ranks[0]["node_id"] == ranks[1]["node_id"] != ranks[2]["node_id"] == ranks[3]["node_id"]

        plain = server.stream(LONG | {"speculation": False})()
        assert_close_to_one_rank(plain, folder)
        assert [one["steps_per_minute"] for one in server.status()["dp_ranks"]] == [60, 0]
        opted_out = server.stream(LONG | {"speculation": False})
        status, reply, _ = server.call("/v1/completions", LONG | {"prediction": {"type": "content", "content": "ab"}})
        assert opted_out() == plain and (status, reply["choices"][0]["text"]) == (200, plain[0])
        assert reply["metrics"]["draft_tokens"] > 0 < server.status()["dp_ranks"][1]["steps_per_minute"]

        def ask(turn):  # the group falls asleep between these, or is about to
            time.sleep(turn % 7 / 100)
            return server.call("/v1/completions", LONG | {"max_tokens": 1, "return_token_ids": True})[1]

        with ThreadPoolExecutor(2) as clients:
            assert [one["choices"][0]["token_ids"] for one in clients.map(ask, range(40))] == [plain[1][:1]] * 40
        server.wait_until_clean()
    wait_until(lambda: not server.answers() and not any(psutil.pid_exists(one["pid"]) for one in ranks))


START_RANKS = """
import asyncio, sys, psutil, ray
from outrider.serve_app.deploy.replica.placement import ResourceRequest, reserve
from outrider.serve_app.deploy.replica.rank_group import RankGroup
from outrider.workers.core.config import EngineConfig

async def start(config):
    resources = ResourceRequest.of(config)
    ranks = RankGroup(resources.pin_device(config), resources, await reserve(resources, 60), 60)
    await ranks._number_ranks()
    print([(site.gpu, psutil.Process(site.pid).environ().get("CUDA_VISIBLE_DEVICES")) for site in ranks.sites])
    await ranks.start()

ray.init(sys.argv[1], log_to_driver=False)
asyncio.run(start(EngineConfig(model=sys.argv[2], tensor_parallel_size=2)))
"""


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_ranks_that_are_given_gpus_see_each_others_and_never_fall_back_to_the_cpu(cluster, tiny_model):
    done = cluster.run(sys.executable, "-c", START_RANKS, cluster.address, tiny_model, status=1)
    assert done.stdout == "[(0, None), (1, None)]\n"
    assert "StartupError: this rank is to run on a GPU" in done.stderr


@pytest.mark.slow
def test_tp_3_across_the_nodes(cluster, tmp_path):
    address, env, folder = cluster.address, cluster.env, tmp_path / "model"
    save_model(folder)
    save_tokenizer(folder)
    with real_server(
        tmp_path / "log", folder, "--ray-address", address, "-tp", "3", "--device", "cpu", *SMALL, env=env
    ) as server:
        assert len({one["node_id"] for one in server.status()["ranks"]}) == 2
        plain = server.stream(LONG | {"speculation": False})()
        assert_close_to_one_rank(plain, folder)
        assert server.stream(LONG)() == server.stream(LONG)() == plain
        assert server.call("/v1/completions", LONG)[1]["metrics"]["accepted_tokens"] > 0


@pytest.mark.slow
def test_a_stream_moves_from_one_dp_2_replica_to_the_other(cluster, tiny_model, tmp_path):
    address, env = cluster.address, cluster.env
    flags = ["--ray-address", address, "-dp", "2", "--num-replicas", "2", "--device", "cpu", *SMALL]
    with real_server(tmp_path / "log", tiny_model, *flags, env=env) as server:
        wait_until(lambda: len(server.statuses()) == 2)
        body = LONG | {"max_tokens": 240, "speculation": False}
        expected, (first, second) = server.stream(body)(), server.statuses()
        whole = server.stream(body)
        psutil.Process(first["ranks"][1]["pid"]).kill()  # the DP rank that is idle
        assert whole() == expected and server.call("/health")[0] == 200
        states = [(one["id"], one["state"], one["steps_per_minute"] > 0) for one in server.statuses()]
        assert states == [(second["id"], "ready", True), (first["id"], "restarting", True)]


@pytest.mark.slow
def test_a_layout_that_cannot_be_placed_says_what_is_missing(cluster, tiny_model):
    address, env = cluster.address, cluster.env
    flags = ["--num-replicas", "2", "-tp", "3", "--placement-timeout", "2", "--port", str(Server().port)]
    command = [*OUTRIDER, "serve", tiny_model, "--ray-address", address, *flags]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=180)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(
        "error: a replica of 3 rank(s) needs 3 GPU(s), and the cluster has 4"
    )


def test_generate_across_the_cluster_gives_what_one_process_does(cluster, tiny_model, tmp_path):
    records = [{"id": seed, "prompt": "abc", "seed": seed, "max_tokens": 20 - seed} for seed in range(12)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--ray-address", cluster.address, "--num-replicas", "2", "--device", "cpu", "--cpu-threads", "1", *SMALL]
    done = cluster.run(*OUTRIDER, "generate", tiny_model, "--input", tmp_path / "in.jsonl", *flags)
    assert "12 of 12 done" in done.stderr
    params = [SamplingParams(seed=one["seed"], max_tokens=one["max_tokens"]) for one in records]
    expected = LLM(tiny_model, max_num_batched_tokens=16).generate(["abc"] * 12, params)
    assert [(line["id"], line["outputs"][0]["text"]) for line in map(json.loads, done.stdout.splitlines())] == [
        (seed, one.outputs[0].text) for seed, one in enumerate(expected)
    ]


@pytest.mark.slow
def test_serve_deploy_of_the_cpu_config_as_windows_saves_it(cluster, tiny_model, tmp_path):
    server, text = Server(), (ROOT / "cluster_configs" / "serve_cpu.yaml").read_text()
    text = text.replace("8000", str(server.port)).replace("HuggingFaceTB/SmolLM2-360M-Instruct", str(tiny_model))
    (tmp_path / "serve.yaml").write_text(text, "utf-8-sig", newline="\r\n")
    cluster.run("serve", "deploy", "--address", cluster.dashboard, tmp_path / "serve.yaml")
    wait_until(server.answers, 180)
    assert server.call("/v1/completions", ASK)[1]["usage"]["completion_tokens"] == 5
    cluster.run("serve", "shutdown", "--yes", "--address", cluster.dashboard)
    wait_until(lambda: not server.answers())


@pytest.mark.slow
def test_a_rolling_update_and_scaling_to_zero_and_back_lose_no_stream(cluster, tiny_model, tmp_path):
    server, done = Server(), threading.Event()

    def deploy(**settings):
        args = {"model": str(tiny_model), "device": "cpu", "cpu_threads": 1, "min_replicas": 0, "downscale_delay": 5}
        application = {"name": "outrider", "import_path": "outrider.serve_app:build_app", "args": args | settings}
        config = {"http_options": {"host": "127.0.0.1", "port": server.port}, "applications": [application]}
        (tmp_path / "serve.yaml").write_text(json.dumps(config))
        cluster.run("serve", "deploy", "--address", cluster.dashboard, tmp_path / "serve.yaml")

    def stream_until_done():
        replies = []
        while not done.is_set():
            replies.append(server.stream(LONG | {"max_tokens": 200, "speculation": False})())
        return replies

    deploy(kv_cache_tokens=1024)
    wait_until(server.answers, 180)
    with ThreadPoolExecutor(3) as clients:
        streaming = [clients.submit(stream_until_done) for _ in range(3)]
        try:
            deploy(kv_cache_tokens=2048)
            wait_until(lambda: [one["kv_blocks_total"] for one in server.statuses() if one["running"]] == [128], 180)
            time.sleep(5)  # the old ingress may go after the old engine
        finally:
            done.set()
    first, *others = [reply for one in streaming for reply in one.result()]
    assert len(first[1]) == 200 and others == [first] * len(others)
    wait_until(lambda: server.statuses() == [], 120)
    assert server.answers() and server.stream(LONG | {"max_tokens": 200})() == first
    cluster.run("serve", "shutdown", "--yes", "--address", cluster.dashboard)
