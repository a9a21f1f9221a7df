"""`outrider check-config`, and with it the files that ship in cluster_configs/ and docker/."""

import pkgutil
import re
import socket
from types import SimpleNamespace

import pytest
import yaml

from tests.clusters import ROOT

CONFIGS = {file.name: file for file in (*(ROOT / "cluster_configs").iterdir(), ROOT / "docker" / "serve.yaml")}
pytestmark = pytest.mark.filterwarnings("ignore:Using extra keyword arguments")  # in Ray's own models
# Their keys are the user's own names, or the business of a cloud's API.
FREE_FORM = ("node_config", "resources", "rayStartParams", "tolerations", "securityContext", "limits", "requests")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *_: pytest.fail("a check reached for the network"))


def with_one_key_misspelt(value):
    """Each such copy, and the right key."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from (
                ([*value[:index], wrong, *value[index + 1 :]], key) for wrong, key in with_one_key_misspelt(item)
            )
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in ("model", "version"):  # no settings, so they are refused with no suggestion
                yield {name + name[-1] if key == name else key: one for key, one in value.items()}, name
            if name == "serveConfigV2":
                inner = with_one_key_misspelt(yaml.safe_load(item))
                yield from ((value | {name: yaml.safe_dump(wrong)}, key) for wrong, key in inner)
            elif name not in FREE_FORM:
                yield from ((value | {name: wrong}, key) for wrong, key in with_one_key_misspelt(item))


@pytest.mark.parametrize("name", CONFIGS)
def test_a_shipped_config_is_valid_as_windows_saves_it_too(outrider, tmp_path, name):
    (tmp_path / name).write_text("\n" + CONFIGS[name].read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    for file in (CONFIGS[name], tmp_path / name):
        code, output, errors = outrider("check-config", file)
        assert code == 0 and re.search("is valid as a (Ray|KubeRay) ", output), errors


@pytest.mark.parametrize("name", [name for name in CONFIGS if not name.startswith("launch")])
def test_a_shipped_config_builds_its_application(name, monkeypatch):
    from ray import serve

    # Their models are not at hand.
    monkeypatch.setattr("outrider.serve_app.deploy.deployments.check_model", lambda _: SimpleNamespace(notices=[]))
    monkeypatch.setattr("outrider.serve_app.deploy.deployments.ServedModel.load", lambda _: None)
    content = yaml.safe_load(CONFIGS[name].read_text())
    [application] = (yaml.safe_load(content["spec"]["serveConfigV2"]) if "spec" in content else content)["applications"]
    assert isinstance(pkgutil.resolve_name(application["import_path"])(application["args"]), serve.Application)


@pytest.mark.parametrize(("device", "on_the_head"), [("cuda", True), ("cpu", False)])
def test_only_ranks_keep_a_gpu_node_alive(device, on_the_head):
    from outrider.serve_app.deploy.deployments import bind
    from outrider.serve_app.settings.options import read_options

    ingress = bind(read_options({"model": "any", "device": device, "max_replicas": 4}))._bound_deployment
    engine = ingress.init_args[2]._bound_deployment
    for deployment in (ingress, engine):
        assert ("node:__internal_head__" in deployment.ray_actor_options.get("resources", {})) == on_the_head


@pytest.mark.parametrize("name", ["serve_prefill_decode.yaml", "launch_own_machines.yaml", "kuberay_service.yaml"])
def test_every_misspelt_key_is_named_with_the_right_one(outrider, tmp_path, name):
    cases = {key: wrong for wrong, key in with_one_key_misspelt(yaml.safe_load(CONFIGS[name].read_text()))}
    assert len(cases) > 10
    for key, wrong in cases.items():
        (tmp_path / name).write_text(yaml.safe_dump(wrong))
        code, _, errors = outrider("check-config", tmp_path / name)
        assert code == 1 and f"{key}{key[-1]} is unknown (did you mean {key}?)" in errors, errors


@pytest.mark.parametrize(
    ("name", "old", "new", "reason"),
    [
        ("serve_cpu.yaml", "port: 8000", "port: eighty", "http_options.port: Input should be a valid integer"),
        ("serve_cpu.yaml", "device: cpu", "port: 9000", "args.port has no effect; set http_options.port"),
        ("serve_cpu.yaml", "device: cpu", "block_size: 3", "args: block_size must be a power of two"),
        ("serve_cpu.yaml", "build_app", "build", "has none whose import_path is outrider.serve_app:build_app"),
        ("serve_cpu.yaml", "name: outrider", "runtime_env: {env_var: {}}", "did you mean env_vars?"),
        ("serve_cpu.yaml", "  port", "\tport", "line 5"),
        ("serve_cpu.yaml", "device: cpu", "device: &loop [*loop]", "more than 100000 values"),
        ("launch_aws.yaml", "min_workers", "min_worker", "one_gpu.min_worker is unknown (did you mean min_workers?)"),
        ("launch_aws.yaml", "head_node_type: head", "head_node_type: haed", "head_node_type"),
        ("launch_gcp.yaml", "auth_mode: token", "auth_mode: none", "auth_mode: 'none' is not"),
        ("serve_cpu.yaml", "device: cpu", "api_key: secret", "api_key must not be in `args`"),
        ("serve_cpu.yaml", "device: cpu", "model: other", "gives model again"),
        ("launch_own_machines.yaml", "  head_ip: YOUR_HEAD_ADDRESS\n", "", "head_ip"),
        ("kuberay_service.yaml", "serveConfigV2: |", "serveConfigV2:", "a Serve config as the text of"),
    ],
)
def test_a_wrong_value_gives_one_line(outrider, tmp_path, name, old, new, reason):
    (tmp_path / name).write_text(CONFIGS[name].read_text().replace(old, new))
    code, output, errors = outrider("check-config", tmp_path / name)
    [line] = [line for line in errors.splitlines() if not line.startswith("notice")]
    assert (code, output) == (1, "") and reason in line


def test_other_kinds_of_file(outrider, tmp_path):
    def check(text, encoding="utf-8"):
        (tmp_path / "file").write_text(text, encoding)
        return "".join(outrider("check-config", tmp_path / "file")[1:])

    assert "valid as a config of `outrider serve`" in check("port: 9000", "utf-16")
    assert "max_num_seq is unknown (did you mean max_num_seqs?)" in check("max_num_seq: 9")
    assert "save it as UTF-8" in check(CONFIGS["serve_cpu.yaml"].read_text(), "utf-16")
    assert "valid as a KubeRay" in check("kind: Secret\n---\n" + CONFIGS["kuberay_service.yaml"].read_text())
    assert "set OUTRIDER_API_KEY" in check(CONFIGS["serve_cpu.yaml"].read_text().replace("host: 127.0.0.1", ""))
    assert "must hold one config" in check("")


def test_the_image_has_what_rays_launcher_looks_for():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "")
    settings = " ".join(re.findall(r"^ENV (.+)", dockerfile, re.MULTILINE)).split()
    assert {"HOME=/home/outrider", "NVIDIA_VISIBLE_DEVICES=all"} <= set(settings)


def test_the_deployment_files_agree_with_each_other():
    docker = ROOT / "docker"
    services = yaml.safe_load((docker / "compose.yaml").read_text())["services"].values()
    assert all(port.startswith("127.0.0.1:") for service in services for port in service.get("ports", ()))
    mounts = [mount.partition(":")[0] for service in services for mount in service["volumes"] if mount[0] == "."]
    assert mounts and all((docker / mount).exists() for mount in mounts)
    version = yaml.safe_load(CONFIGS["kuberay_service.yaml"].read_text())["spec"]["rayClusterConfig"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().split()
