"""Two ways to have a server: `outrider serve` itself, and the bare app with its rank on a thread."""

import asyncio
import contextlib
import json
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import openai
import psutil
import uvicorn

from outrider.serve_app.api.app import create_app
from outrider.serve_app.api.served_model import ServedModel
from outrider.serve_app.options import read_options
from outrider.serve_app.replica_client import ReplicaClient
from outrider.workers.channel import Endpoint
from outrider.workers.model.checkpoint import Checkpoint
from outrider.workers.rank import RankLoop
from outrider.workers.startup import start_engine

OUTRIDER = [sys.executable, "-m", "outrider"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


class Server:
    def __init__(self, key=None, admin_key=None):
        self.port, self.key, self.admin_key = free_port(), key, admin_key or key
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def call(self, path, body=None, key=None, headers=()):
        """Returns the status, the JSON and the headers. `body` may be raw bytes."""
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {key or self.key}", **dict(headers)}
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            response = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=120)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, json.load(response), response.headers

    def open_request(self, body):
        """A socket with a completion request sent on it: close it to leave."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {self.key}\r\n"
        connection.sendall(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )
        return connection

    def answers(self):
        try:
            return self.call("/health")[0] == 200
        except (OSError, ValueError):  # nothing listens, or Serve has no route yet
            return False

    def status(self):
        return self.call("/worker_status", key=self.admin_key)[1]["replicas"][0]

    def load(self):
        status = self.status()
        return status["running"], status["waiting"]

    def wait_until_clean(self):
        wait_until(lambda: self.load() == (0, 0))
        assert self.status()["kv_blocks_used"] == 0


@contextlib.contextmanager
def real_server(log, model, *flags, key=None, admin_key=None, env=None, prefix=()):
    server = Server(key, admin_key)
    with log.open("w") as output:
        command = [*prefix, *OUTRIDER, "serve", str(model), "--port", str(server.port), *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, env=env)
    server.process, server.log = psutil.Process(process.pid), log
    try:
        wait_until(lambda: process.poll() is not None or "is serving" in log.read_text(), 300)
        assert process.poll() is None, log.read_text()
        yield server
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)


@contextlib.contextmanager
def bare_server(model, **options):
    """Its `step_delay` slows the rank down, so that a test can act while a request runs."""
    config, server = read_options({"model": str(model), "served_model_name": "tiny", **options}), Server()
    engine = start_engine(config.engine, Checkpoint(config.engine))
    server.rank, server.step_delay = RankLoop(engine, "127.0.0.1"), 0
    server.endpoint = Endpoint("127.0.0.1", server.rank.port, server.rank.secret, engine.rules, "node", 1)
    http = uvicorn.Server(uvicorn.Config(None, port=server.port, log_level="warning"))

    async def locate():
        return "replica", server.endpoint

    async def serve():
        replica = ReplicaClient(locate, config.max_num_queued_reqs)
        await replica.connect()
        http.config.app = create_app(config, ServedModel.load(config), replica)
        await http.serve()

    def run_rank():
        while threads[0].is_alive():
            server.rank.turn(idle_timeout=0.05)
            time.sleep(server.step_delay)

    threads = [threading.Thread(target=job, daemon=True) for job in (lambda: asyncio.run(serve()), run_rank)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: http.started)
        yield server
    finally:
        http.should_exit = True
        for thread in threads:
            thread.join(30)
