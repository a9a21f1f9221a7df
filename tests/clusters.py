"""Ray clusters that someone else started: on loopback, or in network namespaces that have no route out."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from outrider.serve_app.deploy.embedded_ray import loopback_environment
from tests.servers import free_port, wait_until

ROOT = Path(__file__).parent.parent
SMALL_STORE = f"--object-store-memory={100 << 20}"
_LOCAL_CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster
cluster = Cluster()
for node in json.loads(sys.argv[1]):
    cluster.add_node(object_store_memory=100 << 20, dashboard_agent_listen_port=0, **node)
print(cluster.address, flush=True)
sys.stdin.read()
"""


@dataclass
class Cluster:
    address: str
    dashboard: str
    env: dict
    pid: int  # of the process that started its head
    on_head: list = field(default_factory=list)  # the words that put a command there

    def run(self, *words, status=0):
        command = [*self.on_head, *map(str, words)]
        done = subprocess.run(command, env=self.env, cwd=ROOT, capture_output=True, text=True, timeout=900)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def job(self, action, *words, status=0):
        return self.run("ray", "job", action, "--address", self.dashboard, *words, status=status).stdout


@contextlib.contextmanager
def running(command, **options):
    """Ends the process and its descendants outright, since a graceful exit may never come."""
    with subprocess.Popen(command, **options) as process:
        root = psutil.Process(process.pid)
        try:
            yield process
        finally:
            for one in [root, *root.children(recursive=True)] if process.poll() is None else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()


@contextlib.contextmanager
def private_environment():
    """The folder's name is short, since Ray's sockets lie in it."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        own = {"RAY_TMPDIR": home, "PATH": path, "PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0"}
        yield os.environ | loopback_environment(Path(home)) | own


@contextlib.contextmanager
def local_cluster(nodes, **resources):
    port, pipes = free_port(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    head = {"include_dashboard": True, "dashboard_host": "127.0.0.1", "dashboard_port": port}
    layout = json.dumps([resources | head, *[resources] * (nodes - 1)])
    with private_environment() as env, running([sys.executable, "-c", _LOCAL_CLUSTER, layout], env=env, **pipes) as ray:
        yield Cluster(ray.stdout.readline().strip(), f"http://127.0.0.1:{port}", env, ray.pid)


@contextlib.contextmanager
def ray_node(env, *flags, prefix=()):
    log = Path(env["HOME"]) / f"node-{secrets.token_hex(4)}.log"
    command = [*prefix, "ray", "start", "--block", SMALL_STORE, "--dashboard-agent-listen-port=0", *flags]
    with log.open("w") as output, running(command, env=env, stdout=output, stderr=output) as process:
        wait_until(lambda: process.poll() is not None or "Ray runtime started" in log.read_text(), 180)
        assert process.poll() is None, log.read_text()
        yield process.pid


@contextlib.contextmanager
def two_hosts():
    """Gives each one's address, and the words that put a command on it. All that either can reach is the other."""

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True)

    hosts = {f"192.0.2.{number}": f"outrider-{secrets.token_hex(4)}" for number in (1, 2)}
    with contextlib.ExitStack() as cleanup:
        for name in hosts.values():
            ip(f"netns add {name}")
            cleanup.callback(ip, f"netns delete {name}")
        ip("link add wire netns {} type veth peer name wire netns {}".format(*hosts.values()))
        for address, name in hosts.items():
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")
        yield {address: ["ip", "netns", "exec", name] for address, name in hosts.items()}


@contextlib.contextmanager
def cluster_of_two_hosts(cpus):
    with two_hosts() as hosts, private_environment() as env:
        (head, on_head), (worker, on_worker) = hosts.items()
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"], env["GLOO_SOCKET_IFNAME"]  # they would keep all on loopback
        with (
            ray_node(env, "--head", f"--node-ip-address={head}", f"--num-cpus={cpus}", prefix=on_head) as pid,
            ray_node(
                env, f"--address={head}:6379", f"--node-ip-address={worker}", f"--num-cpus={cpus}", prefix=on_worker
            ),
        ):
            yield Cluster(f"{head}:6379", "http://127.0.0.1:8265", env, pid, on_head)
