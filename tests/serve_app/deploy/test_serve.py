"""`outrider serve` as a user runs it: a real model on two ranks, embedded Ray and the real client, in one server."""

import contextlib
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.servers import OUTRIDER, free_port, real_server, wait_until
from tests.tiny import LOOP, SMOLLM

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PIRATE = "You are a pirate who has sailed every sea. Answer each question in the voice of one, in a single line."
ENDLESS = {"prompt": "Once upon a time", "max_tokens": 4000, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--api-key", "one", "two", "--admin-key", "boss", "--max-num-seqs", "3", "--trust-remote-code"]
    flags += ["-tp", "2", "--stall-timeout", "5", "--max-num-batched-tokens", "64"]
    folder = tmp_path_factory.mktemp("serve")
    (folder / "tasks.yaml").write_text(f"version: 1\ntasks:\n  pirate: {PIRATE}")
    flags += ["--system-prompts", str(folder / "tasks.yaml")]
    with real_server(folder / "log", SMOLLM, *flags, key="one", admin_key="boss") as server:
        yield server


def test_chat_streamed_or_not(server):
    assert [model.id for model in server.client.models.list()] == [SMOLLM]
    ask = {"model": SMOLLM, "messages": QUESTION, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    choice = server.client.chat.completions.create(**ask).choices[0]
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"
    spelt = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
    assert spelt == choice.message.content + "<|im_end|>"
    with server.client.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content

    city = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
    shape = {"type": "json_schema", "json_schema": {"name": "city", "schema": city | {"additionalProperties": False}}}
    reply = server.client.chat.completions.create(**ask, response_format=shape, extra_body={"task_id": "pirate"})
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
    assert reply.usage.prompt_tokens_details.cached_tokens >= 16


@pytest.mark.parametrize("stop", [None, "blue", "pink, r"])
def test_it_speculates_by_default_and_that_changes_nothing(server, stop):
    ask = {"model": SMOLLM, "prompt": LOOP, "temperature": 0, "max_tokens": 40, "logprobs": 2, "stop": stop}
    plain, default = (
        server.client.completions.create(**ask, extra_body={"cache_salt": f"{stop}{on}", "speculation": on})
        for on in (False, None)
    )
    assert (default.choices, default.usage) == (plain.choices, plain.usage)
    assert plain.metrics["draft_tokens"] == 0
    assert stop or default.metrics["accepted_tokens"] > 10
    assert not stop or default.choices[0].text == LOOP[: LOOP.index(stop)]


def test_predicted_outputs(server):
    ask = {"model": SMOLLM, "messages": [{"role": "user", "content": "Describe rain."}], "seed": 3, "max_tokens": 60}
    text = server.client.chat.completions.create(**ask, extra_body={"speculation": False}).choices[0].message.content
    reply = server.client.chat.completions.create(**ask, prediction={"type": "content", "content": text})
    assert reply.choices[0].message.content == text
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > reply.usage.completion_tokens / 3


def test_keys(server):
    def cached(key, **fields):
        body = server.call("/v1/completions", {"prompt": "one two three " * 20, "max_tokens": 1, **fields}, key)[1]
        return body["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("one"), cached("two"), cached("one", cache_salt="salt")] == [0, 48, 0, 0]
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").models.list()
    assert [server.call(path, key="wrong")[0] for path in ("/health", "/version", "/worker_status")] == [200, 401, 401]
    assert [server.call("/worker_status", key=key)[0] for key in ("one", "boss")] == [403, 200]
    urgent = {"prompt": "x", "max_tokens": 1, "priority": -1}
    assert [server.call("/v1/completions", urgent, key)[0] for key in ("one", "boss")] == [403, 200]


def test_it_says_what_it_runs_on(server):
    pattern = (
        r"Engine: device: 2 x CPU; dtype: bfloat16; kernels: Numba for .*; KV cache: (.*) tokens; drafters: lookup"
    )
    tokens = re.search(pattern, server.log.read_text())[1]
    assert tokens == f"{16 * server.status()['kv_blocks_total']:,}"


def test_a_request_id_is_taken_or_made_returned_and_logged(server):
    headers = server.call("/v1/completions", {"prompt": "x", "max_tokens": 1}, headers={"X-Request-Id": "mine-1"})[2]
    assert headers.get_all("X-Request-Id") == ["mine-1"]
    assert server.call("/health")[2]["X-Request-Id"]
    line = r"\d\dT\d\d:\d\d:\d\d[+-]\d{4} INFO POST /v1/completions 200 finish=\w+ prompt=1 .* id='mine-1'"
    wait_until(lambda: re.search(line, server.log.read_text()))
    wait_until(lambda: re.search(r"INFO prompt [\d.]+ tokens/s, generation", server.log.read_text()))


@pytest.mark.parametrize("stream", [False, True])
def test_clients_that_leave_free_their_kv(server, stream):
    with server.open_request(ENDLESS | {"n": 3, "stream": stream}):
        wait_until(lambda: server.load() == (3, 0))
        with server.open_request(ENDLESS | {"n": 3, "stream": stream}):
            wait_until(lambda: server.load() == (3, 3))
        wait_until(lambda: server.load() == (3, 0), 10)
    wait_until(lambda: server.load() == (0, 0), 10)
    server.wait_until_clean()


def test_every_socket_is_on_loopback(server):
    connections = []
    for process in [server.process, *server.process.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess):
            connections += process.net_connections()
    # A port that is not listening may be the hub's, which the model was looked up at.
    addresses = {ipaddress.ip_address(one.laddr.ip) for one in connections if one.status == psutil.CONN_LISTEN}
    assert addresses and all((getattr(one, "ipv4_mapped", None) or one).is_loopback for one in addresses)
    environment = psutil.Process(server.status()["ranks"][0]["pid"]).environ()
    assert os.path.isfile(f"{environment['HOME']}/ray_bootstrap_config.yaml")
    assert environment["RAY_USAGE_STATS_ENABLED"] == "0"


def test_the_chat_command(server):
    command = [*OUTRIDER, "chat", "--url", server.url, "--api-key", "one", "--temperature", "0", "--max-tokens", "30"]
    done = subprocess.run(command, input=QUESTION[0]["content"], capture_output=True, text=True)
    assert done.returncode == 0 and "Paris" in done.stdout


def test_the_benchmark(server, tmp_path):
    flags = ["--workload", "edit", "--num-prompts", "2", "--max-tokens", "24", "--concurrency", "2"]
    flags += ["--request-rate", "5", "--compare-speculation", "--output", str(tmp_path / "out.json")]
    command = [*OUTRIDER, "bench", "serve", "--url", f"{server.url}/v1", "--api-key", "two", *flags]
    assert "speculation off" in subprocess.run(command, capture_output=True, text=True, check=True).stdout
    document = json.loads((tmp_path / "out.json").read_text())
    assert document["format_version"] == 1
    default, off, _, off_at_a_rate = document["results"]
    assert (default["requests"], default["failed"], off["tokens_per_step"]) == (2, 0, 1)
    assert default["output_tokens"] == off["output_tokens"] == off_at_a_rate["output_tokens"]


@pytest.mark.parametrize(
    ("fault", "rank", "reason"),
    [
        ("kill", 0, "rank 0 has died"),
        pytest.param("suspend", 1, "rank 1 has not answered for 5 s", marks=pytest.mark.slow),
    ],
)
def test_a_stream_outlives_a_rank_that_is_killed_or_paused(server, fault, rank, reason):
    body = {"prompt": "Once upon a time", "seed": 7, "max_tokens": 150, "ignore_eos": True}
    expected = server.stream(body | {"speculation": False})()
    ranks, logged = [psutil.Process(one["pid"]) for one in server.status()["ranks"]], len(server.log.read_text())
    whole = server.stream(body)
    getattr(ranks[rank], fault)()
    if fault == "suspend":
        wait_until(lambda: server.status()["last_step_age_s"] > 0.5)
    wait_until(lambda: server.call("/health")[0] == 503, 30)
    assert server.status()["state"] == "restarting"
    assert whole() == expected
    assert server.call("/health")[0] == 200 and not any(one.is_running() for one in ranks)
    log = server.log.read_text()[logged:]
    assert reason in log and log.count("last collective") == 2 and "shared_memory.py" in log
    server.wait_until_clean()


@pytest.mark.slow
def test_a_stream_outlives_serves_controller_and_a_rank_that_die_together(server):
    body = {"prompt": "Once upon a time", "seed": 7, "max_tokens": 150, "ignore_eos": True}
    expected = server.stream(body)()
    rank = psutil.Process(server.status()["ranks"][0]["pid"])
    processes = server.process.children(recursive=True)
    [controller] = [process for process in processes if "ServeController" in "".join(process.cmdline()[:1])]
    whole = server.stream(body | {"speculation": False})
    controller.kill()
    rank.kill()
    assert whole() == expected
    server.wait_until_clean()


def test_ctrl_c_leaves_no_process_behind(server):
    processes = server.process.children(recursive=True)
    with server.open_request(ENDLESS | {"stream": True}):
        wait_until(lambda: server.load() == (1, 0))
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        wait_until(lambda: server.process.status() == psutil.STATUS_ZOMBIE)
    assert [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE] == []
    log = server.log.read_text()
    assert "notice: --trust-remote-code" in log and f"{server.url}/v1" in log
    assert "Traceback" not in log.partition("Stopping")[2]
    assert "event loop is not running" not in log


@pytest.mark.slow
def test_a_failure_in_the_rank_at_start_up_is_one_line(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: one for name, one in tensors.items() if name != "lm_head.weight"}, folder / "model.safetensors")
    done = subprocess.run([*OUTRIDER, "serve", folder, "--port", str(free_port())], capture_output=True, text=True)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1] == "error: the checkpoint has no tensor lm_head.weight"


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_asking_for_a_gpu_that_is_not_there_does_not_wait_for_ever(tiny_model):
    command = [*OUTRIDER, "serve", tiny_model, "--device", "cuda", "--port", str(free_port())]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr.splitlines()[-1] == "error: device is cuda, but this machine has no GPU"


@pytest.mark.slow
def test_it_outlives_a_hangup_under_nohup_and_exits_with_its_ray(tiny_model, tmp_path):
    with real_server(tmp_path / "log", tiny_model, prefix=["nohup"]) as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 200
        next(one for one in server.process.children() if one.name() == "raylet").kill()
        assert wait_until(server.exit_status) == 1
    assert "Stopping" not in server.log.read_text()


@pytest.mark.slow
def test_a_server_that_cannot_recover_ends_its_streams_and_exits_with_the_reason(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    with real_server(tmp_path / "log", folder, "--hf-overrides", '{"max_position_embeddings": 8192}') as server:
        (folder / "model.safetensors").unlink()
        rank = psutil.Process(server.status()["ranks"][0]["pid"])
        whole = server.stream(ENDLESS | {"speculation": False})
        rank.kill()
        with pytest.raises(openai.APIError, match="cannot be started"):
            whole()
        assert wait_until(server.exit_status) == 1
    last_line = server.log.read_text().splitlines()[-1]
    assert last_line.startswith("error: no Engine replica can be started") and "has no model.safetensors" in last_line
