"""`ray job submit`, with a checkout as the working folder, on a loopback cluster of two nodes."""

import json

import psutil
import pytest
import torch

from outrider import LLM, SamplingParams
from tests.clusters import ROOT, local_cluster
from tests.hub_cache import HUB_ID, cache_as_hub_model
from tests.servers import Server, wait_until
from tests.tiny import save_model

OUTRIDER = ["--working-dir", ROOT, "--", "python", "-m", "outrider"]
ON_THE_CLUSTER = ["--ray-address", "auto", "--cpu-threads", "1", "--max-num-batched-tokens", "16"]


@pytest.fixture(scope="module")
def cluster():
    with local_cluster(nodes=2, num_cpus=1) as running:
        yield running


def processes_of(cluster, title):
    def is_one(process):
        try:
            return process.cmdline()[0].startswith(title)
        except (psutil.Error, LookupError):
            return False

    return list(filter(is_one, psutil.Process(cluster.pid).children(recursive=True)))


@pytest.mark.slow
def test_a_batch_runs_as_a_job(cluster, tiny_model, tmp_path):
    source = tmp_path / "in.jsonl"
    results = tmp_path / "out.jsonl"
    settings = {"seed": 1, "max_tokens": 8, "ignore_eos": True}
    body = {"prompt": "abc"} | settings
    source.write_text(json.dumps([body, {"custom_id": "1", "url": "/v1/completions", "body": body}]))
    cluster.job("submit", *OUTRIDER, "generate", tiny_model, "--input", source, "--output", results, *ON_THE_CLUSTER)
    [expected] = LLM(tiny_model).generate("abc", SamplingParams(**settings))
    plain, batch = map(json.loads, results.read_text().splitlines())
    assert plain["outputs"][0]["text"] == batch["response"]["body"]["choices"][0]["text"] == expected.outputs[0].text


@pytest.mark.slow
def test_a_batch_outlives_a_replica_and_resumes_after_its_job_is_stopped(cluster, tiny_model, tmp_path):
    records = [{"id": seed, "prompt": "abc", "seed": seed, "ignore_eos": True} for seed in range(600)]
    source, results = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    command = [*OUTRIDER, "generate", tiny_model, "--input", source, "--output", results, "--resume"]
    command += [*ON_THE_CLUSTER, "--num-replicas", "2", "--max-tokens", "40", "--max-num-seqs", "2"]

    def written():
        return results.read_bytes().count(b"\n") if results.exists() else 0

    cluster.job("submit", "--no-wait", "--submission-id", "first", *command)
    wait_until(lambda: written() > 40, 300)
    wait_until(lambda: processes_of(cluster, "ray::_Replica.turn"))[0].kill()
    before = written()
    wait_until(lambda: written() > before + 40, 300)
    cluster.job("stop", "first")
    assert "was lost" in cluster.job("logs", "first") and written() < 600
    wait_until(lambda: not processes_of(cluster, "ray::_Replica"))

    results.write_bytes(results.read_bytes()[:-10])
    kept, log = written(), cluster.job("submit", *command)
    assert f"already holds {kept} of 600" in log and "#] 600 of 600 done" in log
    params = [SamplingParams(seed=seed, ignore_eos=True, max_tokens=40) for seed in range(600)]
    usage = {"prompt_tokens": 4, "completion_tokens": 40, "total_tokens": 44}
    assert [json.loads(line) for line in results.read_text().splitlines()] == [
        record | {"outputs": [{"text": one.outputs[0].text, "finish_reason": "length"}], "usage": usage}
        for record, one in zip(records, LLM(tiny_model).generate(["abc"] * 600, params), strict=True)
    ]


@pytest.mark.slow
def test_the_replicas_tell_whether_a_hub_model_is_the_same(cluster, tiny_model, tmp_path):
    source = tmp_path / "in.jsonl"
    results = tmp_path / "out.jsonl"
    cache = tmp_path / "cache"
    command = ["--runtime-env-json", json.dumps({"env_vars": {"HF_HUB_OFFLINE": "1"}}), *OUTRIDER, "generate"]
    flags = ["--input", source, "--output", results, "--resume", "--download-dir", cache, *ON_THE_CLUSTER]
    cache_as_hub_model(tiny_model, cache, "a" * 40)
    source.write_text('{"prompt": "a", "max_tokens": 2}\n')
    cluster.job("submit", *command, HUB_ID, *flags)

    tuned = cache_as_hub_model(tiny_model, cache, "b" * 40)
    model = save_model(tuned, dtype=torch.bfloat16)
    model.lm_head.weight.data += 1
    model.save_pretrained(tuned)
    source.write_text(source.read_text() * 2)
    log = cluster.job("submit", *command, HUB_ID, *flags, status=1)
    assert "differs in the model's weights" in log and "Traceback" not in log
    assert len(results.read_text().splitlines()) == 1

    assert "2 of 2 done" in cluster.job("submit", *command, tiny_model, *flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "in.jsonl, line 2: prompt: has 301 tokens"),
        (["-tp", "2", "--placement-timeout", "2"], "a replica needs 2 CPU(s) on one node"),
    ],
)
def test_a_batch_that_cannot_run_fails_its_job_with_the_reason(cluster, tiny_model, tmp_path, flags, reason):
    (tmp_path / "in.jsonl").write_text('{"prompt": "fine"}\n' + json.dumps({"prompt": "x" * 300}))
    command = [*OUTRIDER, "generate", tiny_model, "--input", tmp_path / "in.jsonl", *ON_THE_CLUSTER, *flags]
    log = cluster.job("submit", *command, status=1)
    assert reason in log and "Traceback" not in log


@pytest.mark.slow
def test_the_service_outlives_the_job_that_deployed_it(cluster, tiny_model):
    server, ask = Server(), {"prompt": "abc", "max_tokens": 5, "seed": 1, "ignore_eos": True}
    command = [*OUTRIDER, "serve", tiny_model, *ON_THE_CLUSTER, "--port", server.port, "--detach"]
    assert "succeeded" in cluster.job("submit", *command)
    text, [first] = server.call("/v1/completions", ask)[1]["choices"][0]["text"], server.status()["ranks"]
    psutil.Process(first["pid"]).kill()  # its successor needs the job's working folder
    wait_until(lambda: [one for one in server.statuses() if one["state"] == "ready" and one["ranks"] != [first]], 300)
    assert server.call("/v1/completions", ask)[1]["choices"][0]["text"] == text
    assert "already runs" in cluster.job("submit", *command, status=1) and server.answers()
    cluster.run("serve", "shutdown", "--yes", "--address", cluster.dashboard)
    wait_until(lambda: not server.answers())
