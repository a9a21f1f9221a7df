"""Every request's line and count, and the periodic line."""

import asyncio
import logging
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from outrider.serve_app.routing import stats_log
from tests.servers import bare_server, wait_until

LONG = {"prompt": "secret words " * 3, "max_tokens": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    small = {"max_num_seqs": 1, "max_num_queued_reqs": 0, "speculative_config": {"adaptive": False}}
    with bare_server(tiny_model, api_key="key", cpu_threads=1, **small) as server:
        yield server


@pytest.fixture
def logged(caplog):
    """Waits for the one line that has these words, and gives its level and text."""
    caplog.set_level(logging.INFO, "outrider")

    def find(words):
        [record] = wait_until(lambda: [one for one in caplog.records if words in one.getMessage()])
        return f"{record.levelname} {record.getMessage()}"

    return find


def count_of(server, **labels):
    families = text_string_to_metric_families(server.call("/metrics")[1])
    [samples] = [family.samples for family in families if family.name == "outrider:http_requests"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@pytest.mark.parametrize(
    ("path", "body", "key", "status", "route", "words"),
    [
        ("/v1/completions", {"prompt": "a", "top_p": 7}, None, 400, "/v1/completions", "error='top_p'"),
        ("/v1/completions", b"{", None, 400, "/v1/completions", "POST /v1/completions 400 finish=- prompt=0"),
        ("/v1/rerank", {}, "wrong", 401, "/v1/rerank", "error='invalid_api_key'"),
        ("/v1/responses/resp_1", None, None, 404, "/v1/responses/{response_id}", "GET /v1/responses/{response_id}"),
        ("/no%0AINFO%1B", None, None, 404, "other", r"GET '/no\nINFO\x1b' 404"),
    ],
)
def test_a_refusal_has_a_line_and_a_count(server, logged, path, body, key, status, route, words):
    before = count_of(server, route=route, status=str(status))
    assert server.call(path, body, key, {"X-Request-Id": "mine"})[0] == status
    assert logged("id='mine'").startswith("WARNING") and words in logged("id='mine'")
    assert count_of(server, route=route, status=str(status)) == before + 1


def test_an_answer_has_its_finish_reason_and_counts_and_never_its_text(server, logged, caplog):
    for name, stream in (("first", False), ("second", True)):
        headers = server.call("/v1/completions", LONG | {"stream": stream}, headers={"X-Request-Id": name})[2]
        assert headers["request-id"] == name
    assert "INFO POST /v1/completions 200 finish=length prompt=40 cached=0 completion=200 seconds=" in logged("'first'")
    assert "200 finish=length prompt=40 cached=32 completion=200" in logged("'second'")
    assert server.answers() and "secret" not in caplog.text and "/health" not in caplog.text


def test_a_full_queue_a_client_that_leaves_and_the_periodic_line(server, logged, caplog, monkeypatch):
    monkeypatch.setattr(stats_log, "PERIOD_S", 0.2)
    periodic = asyncio.run_coroutine_threadsafe(stats_log.log_stats(server.router), server.event_loop)
    server.step_delay = 0.05
    with server.open_request(LONG | {"prompt": "abc" * 9, "temperature": 0, "repetition_penalty": 0.1}):
        wait_until(lambda: server.load() == (1, 0))
        assert server.call("/v1/completions", LONG)[0] == 429
        busy = r"generation [1-9][\d.]* tokens/s, running 1, waiting 0, KV cache [\d.]+%.* drafts accepted [\d.]+%"
        wait_until(lambda: re.search(busy, caplog.text))
    server.step_delay = 0
    periodic.cancel()
    assert "error='queue_full'" in logged(" 429 ") and "finish=abort prompt=28" in logged(" 499 ")
    assert count_of(server, status="429") == 1
