"""/metrics, the dashboard that reads it, and /profile."""

import gzip
import json
import re
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.ranks import in_thread
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt

ROOT = Path(__file__).parents[3]
NAME = 'a "model"\nwith \\ marks'
BODY = {"prompt": random_prompt(40), "max_tokens": 30, "temperature": 0, "ignore_eos": True}
VLLM = """num_requests_running num_requests_waiting kv_cache_usage_perc prompt_tokens_total generation_tokens_total
num_preemptions_total prefix_cache_queries_total prefix_cache_hits_total time_to_first_token_seconds_count
inter_token_latency_seconds_count e2e_request_latency_seconds_count request_queue_time_seconds_count
request_time_per_output_token_seconds_count request_success_total spec_decode_num_drafts_total
spec_decode_num_draft_tokens_total spec_decode_num_accepted_tokens_total
spec_decode_num_accepted_tokens_per_pos_total request_prompt_tokens_count request_generation_tokens_count
request_prefill_time_seconds_count request_decode_time_seconds_count request_max_num_generation_tokens_count"""


def fetch(server, path, body=None, key="boss"):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(server.url + path, body and json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        return response.read()


def scrape(server):
    families = text_string_to_metric_families(fetch(server, "/metrics", key="user").decode())
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    return sum(one.value for one in samples if one.name == name and labels.items() <= one.labels.items())


@pytest.fixture(scope="module")
def server(tiny_model):
    options = {"num_replicas": 2, "prefill_replicas": 1, "pd_min_prompt_tokens": 30, "kv_cache_tokens": 1024}
    options |= {"api_key": "user", "admin_key": "boss", "served_model_name": NAME, "max_num_batched_tokens": 64}
    with bare_server(tiny_model, speculative_config={"adaptive": False}, **options) as server:
        server.admin_key = "boss"
        salted = BODY | {"cache_salt": "a"}  # so that the second drafts from the first
        bodies = [salted, salted, BODY | {"prompt": [1, 2] * 5, "return_token_sources": True}]
        server.replies = [server.call("/v1/completions", body)[1] for body in bodies]
        yield server


def test_the_counts_are_those_of_the_replies(server):
    wait_until(lambda: total(scrape(server), "vllm:request_success_total", finished_reason="length") == 3)
    samples, replies = scrape(server), server.replies
    assert {one.labels["model_name"] for one in samples} == {NAME}
    assert {f"vllm:{name}" for name in VLLM.split()} <= {one.name for one in samples}

    def summed(part, key):
        return sum(reply[part][key] for reply in replies)

    accepted = summed("metrics", "accepted_tokens")
    for name, expected in {
        "vllm:prompt_tokens_total": summed("usage", "prompt_tokens"),
        "vllm:generation_tokens_total": 90,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:spec_decode_num_draft_tokens_total": summed("metrics", "draft_tokens"),
        "outrider:draft_tokens_total": summed("metrics", "draft_tokens"),
        "vllm:spec_decode_num_accepted_tokens_total": accepted,
        "vllm:spec_decode_num_accepted_tokens_per_pos_total": accepted,
        "vllm:inter_token_latency_seconds_count": summed("metrics", "steps") - 3,
        "vllm:time_to_first_token_seconds_sum": pytest.approx(summed("metrics", "ttft_ms") / 1000, abs=1e-4),
        "outrider:replicas": 3,
    }.items():
        assert total(samples, name) == expected, name
    assert total(samples, "outrider:accepted_tokens_total", proposer="lookup") == accepted > 0
    assert total(samples, "outrider:handoffs_total", outcome="done") == 1
    assert total(samples, "outrider:step_phase_seconds_total", role="prefill", phase="score") > 0
    assert server.call("/metrics", key="wrong")[0] == 401


def test_each_token_says_where_it_came_from(server):
    [choice], metrics = server.replies[2]["choices"], server.replies[2]["metrics"]
    sources = [one["source"] for one in choice["token_sources"]]
    assert (len(sources), sources[0], sources.count("lookup")) == (30, "target", metrics["accepted_tokens"])
    assert b"".join(bytes(one["bytes"]) for one in choice["token_sources"]).decode(errors="replace") == choice["text"]


def test_the_dashboard_and_the_docs_name_only_metrics_and_labels_that_exist(server):
    labels = {}
    for sample in scrape(server):
        labels.setdefault(sample.name, set()).update(sample.labels)
    panels = json.loads((ROOT / "docker/grafana/dashboards/outrider.json").read_text())["panels"]
    for query in [target["expr"] for panel in panels for target in panel["targets"]]:
        uses = re.findall(r"sum(?: by \(([^)]*)\))? \((?:rate\()?([\w:]+)\{([^}]*)\}", query)
        assert len(uses) == query.count("{") > 0
        for by, name, filters in uses:
            assert {*re.findall(r"\w+", by), *re.findall(r"(\w+)=~", filters)} <= labels[name], query
    documented = set(re.findall(r"outrider:\w+", (ROOT / "docs/monitoring.md").read_text()))
    assert documented == {name for name in labels if name.startswith("outrider:")}


def test_a_profile_has_the_steps_that_were_asked_for(server):
    assert server.call("/profile", {"steps": 2})[0] == 403
    for body, status in (({"steps": 65}, 400), ({"step": 1}, 400), ({"replica": "none"}, 404)):
        assert server.call("/profile", body, "boss")[0] == status
    server.step_delay = 0.05
    with server.open_request(BODY | {"prompt": [3], "max_tokens": 250, "speculation": False}):
        wait_until(lambda: any(one["running"] for one in server.statuses()))
        trace = in_thread(fetch, server, "/profile", {"steps": 3}).result(60)
    server.step_delay = 0
    names = [event.get("name", "") for event in json.loads(gzip.decompress(trace))["traceEvents"]]
    assert sum(name.endswith(": _launch") and "engine.py" in name for name in names) == 3
    assert any(name.endswith(": attend") for name in names)
