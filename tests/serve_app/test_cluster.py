"""On a Ray cluster that someone else started, with Ray's own defaults apart from staying on loopback."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from outrider.serve_app.embedded_ray import loopback_environment
from tests.servers import Server, real_server, wait_until

HEAD = """
import sys, ray
print(ray.init(address="local", num_cpus=2, include_dashboard=False).address_info["address"], flush=True)
sys.stdin.read()
"""
ASK = {"prompt": "abc", "max_tokens": 5, "ignore_eos": True}


@contextlib.contextmanager
def running(command, **options):
    """Ends the process and its descendants outright, since a graceful exit may never come."""
    with subprocess.Popen(command, **options) as process:
        root = psutil.Process(process.pid)
        try:
            yield process
        finally:
            for one in [root, *root.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    one.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    env = os.environ | loopback_environment(tmp_path_factory.mktemp("home"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with running([sys.executable, "-c", HEAD], env=env, **pipes) as head:
        yield head.stdout.readline().strip(), env


def test_serve_joins_it_and_frees_the_port_on_leaving(cluster, tiny_model, tmp_path):
    address, env = cluster
    with real_server(tmp_path / "log", tiny_model, "--ray-address", address, env=env) as server:
        assert server.call("/v1/completions", ASK)[1]["usage"]["completion_tokens"] == 5
    wait_until(lambda: not server.answers())


def test_the_example_serve_config(cluster, tiny_model, tmp_path):
    (address, env), server = cluster, Server()
    config = yaml.safe_load((Path(__file__).parents[2] / "cluster_configs" / "serve_one_device.yaml").read_text())
    config["http_options"]["port"] = server.port
    config["applications"][0]["args"]["model"] = str(tiny_model)
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("serve"), "run", "--address", address, tmp_path / "serve.yaml"]
    with running(command, env=env):
        wait_until(server.answers, 180)
        assert server.call("/v1/completions", ASK)[1]["usage"]["completion_tokens"] == 5
