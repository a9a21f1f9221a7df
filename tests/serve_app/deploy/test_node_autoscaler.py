"""Ray's node autoscaler, with the provider whose nodes are processes of this machine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.clusters import private_environment, ray_node
from tests.servers import free_port, real_server, wait_until

pytestmark = pytest.mark.slow

HEAD_ID = "f" * 51 + "00000"  # the one that the provider expects
STAGES = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"


def launcher_config(address):
    provider = {"type": "external", "module": FAKE_PROVIDER, "gcs_address": address, "use_node_id_as_ip": True}
    provider |= {"disable_node_updaters": True, "disable_launch_config_check": True}
    resources = {"CPU": 1, "object_store_memory": 100 << 20}
    return {
        "cluster_name": "fake",
        "provider": provider,
        **{f"{stage}_commands": [] for stage in STAGES},
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "max_workers": 1,
        "idle_timeout_minutes": 0.1,
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "worker": {"resources": resources, "node_config": {}, "min_workers": 0, "max_workers": 1},
        },
    }


def test_a_burst_brings_a_node_for_a_second_replica_which_goes_again(tiny_model, tmp_path):
    port, calm = free_port(), threading.Event()
    (tmp_path / "cluster.yaml").write_text(json.dumps(launcher_config(f"127.0.0.1:{port}")))
    head = ["--head", f"--port={port}", "--num-cpus=1", "--include-dashboard=false"]
    head += [f"--autoscaling-config={tmp_path / 'cluster.yaml'}"]
    fake = {"RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1", "RAY_enable_autoscaler_v2": "1"}
    fake |= {"RAY_CLOUD_INSTANCE_ID": HEAD_ID, "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID}
    flags = ["--ray-address", f"127.0.0.1:{port}", "--cpu-threads", "1", "--max-num-batched-tokens", "16"]
    flags += ["--max-replicas", "2", "--target-ongoing-requests", "1", "--upscale-delay", "1", "--downscale-delay", "5"]

    with (
        private_environment() as env,
        ray_node(env | fake, *head) as pid,
        real_server(tmp_path / "log", tiny_model, *flags, env=env) as server,
        ThreadPoolExecutor(6) as clients,
    ):

        def raylets():
            return [one for one in psutil.Process(pid).children(recursive=True) if is_raylet(one)]

        def working_nodes():
            return {one["ranks"][0]["node_id"] for one in server.statuses() if one["steps_per_minute"]}

        def ask_until_calm():
            statuses = set()
            while not calm.is_set():
                statuses.add(server.call("/v1/completions", {"prompt": "a", "max_tokens": 200, "ignore_eos": True})[0])
            return statuses

        assert len(raylets()) == 1
        asking = [clients.submit(ask_until_calm) for _ in range(6)]
        try:
            wait_until(lambda: len(working_nodes()) == 2, 300)
        finally:
            calm.set()
        assert len(raylets()) == 2 and [one.result() for one in asking] == [{200}] * 6
        wait_until(lambda: len(raylets()) == 1, 300)
        assert [one["ranks"][0]["node_id"] for one in server.statuses() if one["state"] == "ready"] == [HEAD_ID]
        assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 2})[0] == 200


def is_raylet(process):
    try:
        return process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
