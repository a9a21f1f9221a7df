"""Two ways to have a server: `outrider serve` itself, and the bare app with its ranks on threads."""

import asyncio
import contextlib
import json
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from dataclasses import replace
from functools import partial

import openai
import psutil
import uvicorn

from outrider.parallel.mesh import lone_mesh
from outrider.parallel.transport import QueuedTransport
from outrider.serve_app.api.app import create_app
from outrider.serve_app.deploy.pinning import pinned
from outrider.serve_app.generation.adapters import LocalRegistry
from outrider.serve_app.generation.served_model import ServedModel
from outrider.serve_app.routing.router import Router
from outrider.serve_app.settings.options import read_options
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.engine.startup import pick_device, start_engine
from outrider.workers.rank.follower import start_follower
from outrider.workers.rank.loop import RankLoop
from outrider.workers.rank.protocol import RankInfo, ReplicaInfo
from tests.ranks import in_thread, meshes_for, together

OUTRIDER = [sys.executable, "-m", "outrider"]


def free_port():
    """Below the ports that the system hands out and above Ray's, since it may be a minute until it is used."""
    while True:
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", port := 20_000 + secrets.randbelow(9999))),
        ):
            return port


def wait_until(condition, seconds=60, period=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(period)
    return value


class Server:
    def __init__(self, key=None, admin_key=None, port=None):
        self.port, self.key, self.admin_key = port or free_port(), key, admin_key or key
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
            is_json = response.headers.get_content_type() == "application/json"
            return response.status, json.load(response) if is_json else response.read().decode(), response.headers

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

    def statuses(self):
        return self.call("/worker_status", key=self.admin_key)[1]["replicas"]

    def status(self):
        return self.statuses()[0]

    def stream(self, body):
        """Returns once the first chunk has come. Call the result for the whole text, ids and logprobs."""
        fields = body | {"return_token_ids": True, "logprobs": 1}
        chunks = self.client.completions.create(model="", prompt="", stream=True, extra_body=fields)
        first = next(chunks)

        def whole():
            choices = [chunk.choices[0] for chunk in (first, *chunks)]
            ids = [token for choice in choices for token in choice.token_ids]
            logprobs = [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]
            return "".join(choice.text for choice in choices), ids, logprobs

        return whole

    def load(self):
        status = self.status()
        return status["running"], status["waiting"]

    def wait_until_clean(self):
        def holds_anything(status):
            return status["state"] == "ready" and status["running"] + status["waiting"] + status["kv_blocks_used"]

        wait_until(lambda: not any(map(holds_anything, self.statuses())))


@contextlib.contextmanager
def real_server(log, model, *flags, key=None, admin_key=None, env=None, prefix=()):
    with log.open("w") as output:
        command = [*prefix, *OUTRIDER, "serve", str(model), "--port", str(free_port()), *flags]
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True, env=env)
    try:
        wait_until(lambda: process.poll() is not None or "is serving" in log.read_text(), 300)
        assert process.poll() is None, log.read_text()
        printed_port = re.search(r"is serving .* at http://127\.0\.0\.1:(\d+)/v1\n", log.read_text())[1]
        server = Server(key, admin_key, int(printed_port))
        server.process, server.log, server.exit_status = psutil.Process(process.pid), log, process.poll
        yield server
    finally:
        process.send_signal(signal.SIGTERM)
        process.wait(60)


class FakeNetwork:
    """The transport between the ranks. `tamper` may delay a message, or return False to lose it."""

    def __init__(self):
        self.transports, self.carried, self.tamper = {}, [], lambda message: None

    def open(self):
        sender = secrets.token_hex(4)

        def deliver(address, message):
            if sender in self.transports and self.tamper(message) is not False:
                self.carried.append(message)
                self.transports[address].receive(message)

        self.transports[sender] = QueuedTransport(sender, deliver)
        return self.transports[sender]


class BareReplica:
    """Its ranks are threads. A request whose prompt is `poison` kills it, just after its next token."""

    def __init__(self, server, config, poison=None, recorder=None):
        layout, checkpoint = config.layout, Checkpoint(config)
        self._transports = [server.transport.open() for _ in range(layout.ranks)]
        meshes = meshes_for(layout) if layout.ranks > 1 else [lone_mesh(pick_device(config))]

        def start(mesh):
            begin = start_follower if mesh.tp.rank else partial(start_engine, new_graph_backend=recorder)
            return begin(config, checkpoint, mesh, transport=self._transports[meshes.index(mesh)])

        ranks = list(zip(together(start, meshes), meshes, strict=True))
        for follower in (rank for rank, mesh in ranks if mesh.tp.rank):
            in_thread(follower.run)
        self.engines = [rank for rank, mesh in ranks if not mesh.tp.rank]
        loops = [RankLoop(rank, mesh, "127.0.0.1") for rank, mesh in ranks if not mesh.tp.rank]
        self._server, self._poison, self.role = server, poison, config.role
        self.engine, self.loop, self.endpoint, self.alive = self.engines[0], loops[0], loops[0].endpoint, True
        sites = [RankInfo("node", "127.0.0.1", 1, None, "machine")] * len(meshes)
        self.info = ReplicaInfo(secrets.token_hex(4), config.role, sites, [loop.endpoint for loop in loops])
        self._threads = [threading.Thread(target=self._run, args=[loop], daemon=True) for loop in loops]
        for thread in self._threads:
            thread.start()

    def kill(self):
        self.alive = False
        for thread in self._threads:
            thread.join(30)

    def _run(self, loop):
        def poisoned():
            return any(sequence.request.prompt == self._poison for sequence in self.engine._scheduler.queues.running)

        try:
            while self.alive and not poisoned():
                loop.run_once(idle_timeout=0.05)
                time.sleep(self._server.step_delay)
        finally:
            self.alive = False
            for key in list(loop._selector.get_map().values()):  # as the end of its process would
                key.fileobj.close()
            for transport in self._transports:
                self._server.transport.transports.pop(transport.address, None)


class BareDiscovery:
    def __init__(self, server, role, least):
        self._server, self._role, self.least, self.wakes = server, role, least, 0

    async def replica_infos(self):
        return [replica.info for replica in self._server.replicas if replica.alive and replica.role == self._role]

    async def wake(self):
        self.wakes += 1


@contextlib.contextmanager
def bare_server(model, poison=None, recorder=None, **options):
    """Its `step_delay` slows the ranks down, so that a test can act while a request runs."""
    config = pinned(read_options({"model": str(model), "served_model_name": "tiny", **options}))
    server = Server(*config.api_key[:1])
    server.replicas, server.step_delay, server.transport = [], 0, FakeNetwork()
    server.fleet = BareDiscovery(server, config.decode_engine.role, config.size.least)
    prefills = config.prefill_engine and BareDiscovery(server, "prefill", config.prefill_size.least)
    http = uvicorn.Server(uvicorn.Config(None, port=server.port, log_level="warning"))

    def start_replica(engine=config.decode_engine, **changes):
        server.replicas.append(BareReplica(server, replace(engine, **changes), poison, recorder))
        return server.replicas[-1]

    async def serve():
        model = ServedModel.load(config)
        server.router, server.event_loop = (
            Router(server.fleet, prefills, config, model.vocabulary),
            asyncio.get_running_loop(),
        )
        await server.router.connect()
        http.config.app = create_app(config, model, server.router, LocalRegistry(config.adapters))
        await http.serve()

    server.start_replica, server.config = start_replica, config
    for engine in [config.decode_engine] * max(1, config.size.least) + [
        config.prefill_engine
    ] * config.prefill_replicas:
        start_replica(engine)
    thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
    thread.start()
    try:
        wait_until(lambda: http.started and len(server.router.replicas) == len(server.replicas))
        yield server
    finally:
        http.should_exit = True
        thread.join(30)
        for replica in server.replicas:
            replica.kill()
