"""Every stated limit, every route's key, and the OpenAPI schema, against `outrider serve` under a memory cap."""

import subprocess
import sys

import pytest

from tests.oversized import KEY, OVERSIZED, capped_server
from tests.servers import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with capped_server(tmp_path_factory.mktemp("limits")) as server:
        yield server


@pytest.mark.parametrize("name", OVERSIZED)
def test_past_a_limit(server, name):
    body, words = OVERSIZED[name]
    status, reply, _ = server.call("/v1/chat/completions", body())
    assert status in (400, 413) and words in reply["error"]["message"], reply
    assert server.call("/v1/completions", {"prompt": "a"})[0] == 200


def test_past_the_queue(server):
    with server.open_request({"prompt": "a", "n": 128, "max_tokens": 250, "ignore_eos": True}):
        wait_until(lambda: server.load()[1] > 64)
        assert server.call("/v1/completions", {"prompt": "a", "n": 128})[0] == 429
    server.wait_until_clean()


def test_only_health_and_the_playground_answer_without_a_key(server):
    paths = [*server.call("/openapi.json")[1]["paths"], "/", "/openapi.json", "/health/", "//metrics", "/docs"]
    statuses = {(path, body): server.call(path, body, key="wrong")[0] for path in paths for body in (None, b"{}")}
    assert len(paths) > 15 and {case: status for case, status in statuses.items() if status != 401} == {
        ("/health", None): 200,
        ("/health", b"{}"): 405,
        ("/", None): 200,
        ("/", b"{}"): 405,
    }


@pytest.mark.parametrize(
    ("path", "body", "allowed"),
    [("/v1/responses/resp_1", b"{}", "DELETE, GET"), ("/v1/messages", None, "POST"), ("/health", b"{}", "GET")],
)
def test_a_wrong_method_is_told_all_the_right_ones(server, path, body, allowed):
    status, _, headers = server.call(path, body)
    assert (status, headers["Allow"]) == (405, allowed)


@pytest.mark.parametrize(
    ("phases", "examples"), [("fuzzing", 20), pytest.param("coverage,fuzzing,stateful", 300, marks=pytest.mark.slow)]
)
def test_schemathesis_finds_no_fault(server, tmp_path, phases, examples):
    # Left out: a profile waits for steps, a valid body may be too long for the model, and null stands for any field.
    left_out = ["--exclude-path", "/profile", "--exclude-checks", "positive_data_acceptance,negative_data_rejection"]
    options = ["--header", f"Authorization: Bearer {KEY}", "--seed", "0", "--phases", phases, *left_out]
    options += ["--max-examples", str(examples)]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", *options]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    server.wait_until_clean()
