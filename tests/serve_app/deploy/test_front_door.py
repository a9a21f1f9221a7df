"""What stands between a client and the API on real Ray: TLS, a proxy's path, a browser's questions, two ingresses."""

import signal
import ssl
import subprocess

import httpx
import openai
import pytest

from tests.servers import OUTRIDER, free_port, wait_until

SITE = "https://app.example"


@pytest.fixture(scope="module")
def client(tiny_model, tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("tls"), free_port()
    key, certificate, log = (folder / name for name in ("key.pem", "certificate.pem", "log"))
    names = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *names], check=True)
    flags = ["--port", str(port), "--ssl-keyfile", key, "--ssl-certfile", certificate, "--root-path", "/llm"]
    flags += ["--allowed-origins", f'["{SITE}"]', "--api-key", "one", "--num-ingress-replicas", "2"]
    flags += ["--served-model-name", "*", "--hf-token", "hf_secret", "--speculative-config.method", "none"]
    with log.open("w") as output:
        process = subprocess.Popen([*OUTRIDER, "serve", tiny_model, *flags], stdout=output, stderr=output)
    try:
        wait_until(lambda: process.poll() is not None or "is serving" in log.read_text(), 300)
        assert f"https://127.0.0.1:{port}/v1" in log.read_text() and "hf_secret" not in log.read_text()
        trust = ssl.create_default_context(cafile=certificate)
        with httpx.Client(base_url=f"https://127.0.0.1:{port}", verify=trust) as client:
            yield client
    finally:
        process.send_signal(signal.SIGINT)
        process.wait(60)


def test_both_ingresses_go_on_from_a_stored_response_under_any_name(client):
    def respond(**fields):
        body = {"model": "gpt-9", "input": "a", "max_output_tokens": 1, **fields}
        return client.post("/v1/responses", json=body, headers={"x-api-key": "one"}).raise_for_status().json()

    first = respond()
    for _ in range(12):
        assert respond(previous_response_id=first["id"])["usage"]["input_tokens"] > first["usage"]["input_tokens"]


def test_either_ingress_counts_the_requests_of_both(client):
    for _ in range(12):
        assert client.get("/version").status_code == 401

    def counts_all():
        metrics = client.get("/metrics", headers={"x-api-key": "one"}).text
        return 'route="/version",status="401"} 12.0' in metrics

    wait_until(lambda: all(counts_all() for _ in range(8)))


def test_the_root_path_is_in_the_schema_and_guards_hold_under_it(client):
    assert client.get("/openapi.json", headers={"x-api-key": "one"}).json()["servers"] == [{"url": "/llm"}]
    assert [client.get(path).status_code for path in ("/health", "/static/main.js", "/v1/models")] == [200, 200, 401]
    assert client.post("/v1/messages", json={}).json()["type"] == "error"


def test_only_the_allowed_sites_pages_may_call(client):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    allowed, other = (client.options("/v1/responses", headers=asking | {"Origin": at}) for at in (SITE, "https://b"))
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, SITE)
    assert "access-control-allow-origin" not in other.headers
    assert client.get("/v1/models", headers={"Origin": SITE}).headers["access-control-allow-origin"] == SITE


def test_plain_http_gets_no_answer(client):
    plain = openai.OpenAI(base_url=f"http://127.0.0.1:{client.base_url.port}/v1", api_key="one", max_retries=0)
    with pytest.raises(openai.APIConnectionError):
        plain.models.list()
