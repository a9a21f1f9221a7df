"""`serve deploy`, again and again, on a cluster whose one CPU holds only one replica."""

import contextlib
import json
import threading
from pathlib import Path

import psutil
import pytest
import yaml

from tests.adapters import save_adapter
from tests.clusters import local_cluster
from tests.ranks import in_thread
from tests.servers import Server, wait_until
from tests.tiny import random_prompt

BODY = {"prompt": random_prompt(10), "max_tokens": 100, "seed": 1, "ignore_eos": True}


class Service(Server):
    def __init__(self, cluster, folder, model):
        super().__init__()
        self.cluster = cluster
        self._file = folder / "serve.yaml"
        self._args = {
            "model": str(model),
            "served_model_name": "first",
            "lora_dir": str(folder),
            "lora_modules": f"given={folder / 'given'}",
            "kv_cache_tokens": 1024,
            "max_num_batched_tokens": 16,
            "cpu_threads": 1,
            "speculative_config": {"method": "none"},
            "trust_remote_code": True,
        }

    def deploy(self, **changes):
        application = {"name": "outrider", "import_path": "outrider.serve_app:build_app", "args": self._args | changes}
        config = {"http_options": {"host": "127.0.0.1", "port": self.port}, "applications": [application]}
        self._file.write_text(json.dumps(config))
        self.cluster.run("serve", "deploy", "--address", self.cluster.dashboard, self._file)

    def wait_for_failure(self, reason):
        def has_failed():
            text = self.cluster.run("serve", "status", "--address", self.cluster.dashboard).stdout
            application = yaml.safe_load(text)["applications"]["outrider"]
            return application["status"] == "DEPLOY_FAILED" and reason in json.dumps(application)

        wait_until(has_failed, 300, period=2)

    def models(self):
        return [model.id for model in self.client.models.list()]

    @contextlib.contextmanager
    def streaming(self):
        """Every reply that is asked for meanwhile must come, and be the same."""
        expected = self.stream(BODY)()
        done = threading.Event()

        def ask():
            while not done.wait(1):
                assert self.stream(BODY)() == expected

        asking = in_thread(ask)
        try:
            yield
        finally:
            done.set()
        asking.result(300)
        assert self.stream(BODY)() == expected


@pytest.fixture(scope="module")
def service(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    for seed, name in enumerate(("given", "later")):
        save_adapter(tiny_model, folder / name, seed=seed)
    with local_cluster(nodes=1, num_cpus=1) as cluster:
        service = Service(cluster, folder, tiny_model)
        service.deploy()
        wait_until(service.answers, 180)
        yield service


def test_notices_and_the_summary_are_in_serves_logs(service):
    logs = Path(service.cluster.env["RAY_TMPDIR"], "ray", "session_latest", "logs", "serve")

    def logged(pattern):
        return "".join(file.read_text() for file in logs.glob(pattern))

    assert "notice: --trust-remote-code" in logged("controller_build_*")
    assert "notice: --trust-remote-code" in logged("replica_outrider_Ingress_*")
    assert "KV cache: 1,024 tokens" in logged("replica_outrider_Engine_*")


def test_adapters_outlive_their_registry(service):
    assert service.call("/v1/load_lora_adapter", {"lora_name": "later", "lora_path": "later"})[0] == 200
    assert service.call("/v1/unload_lora_adapter", {"lora_name": "given"})[0] == 200
    expected = service.stream(BODY | {"model": "later"})()
    processes = psutil.Process(service.cluster.pid).children(recursive=True)
    [registry] = [process for process in processes if "".join(process.cmdline()[:1]).endswith(":Adapters")]
    registry.kill()
    wait_until(lambda: service.call("/v1/models")[0] == 200)
    assert service.models() == ["first", "later"]
    assert service.stream(BODY | {"model": "later"})() == expected


@pytest.mark.slow
def test_a_wrong_model_fails_before_a_replica_is_touched(service):
    replica = service.status()["id"]
    service.deploy(model="/no/such/model")
    service.wait_for_failure("cannot load /no/such/model")
    assert service.status()["id"] == replica


def test_an_update_borrows_the_old_replicas_devices_and_loses_no_request(service):
    adapters = service.models()[1:]
    with service.streaming():
        service.deploy(served_model_name="second", kv_cache_tokens=2048)
        wait_until(lambda: service.models() == ["second", *adapters], 300, period=1)
    assert [status["kv_blocks_total"] for status in service.statuses()] == [128]


@pytest.mark.slow
def test_the_old_replica_comes_back_if_the_new_one_cannot_start(service):
    models = service.models()
    replica = service.status()["id"]
    service.client = service.client.with_options(timeout=600)
    with service.streaming():
        service.deploy(served_model_name="never", kv_cache_tokens=2**31 - 1)
        service.wait_for_failure("the free memory holds")
    assert (service.models(), service.status()["id"]) == (models, replica)
