"""Where keys come from, and that no slip leaves a server open."""

from types import SimpleNamespace

import pytest
from ray import serve

from outrider.serve_app import build_app
from outrider.serve_app.deploy import serve_instance
from outrider.serve_app.settings.options import read_options, read_server_options
from outrider.workers.core.errors import StartupError
from tests.servers import bare_server


def keys_under(monkeypatch, variables, **options):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = read_server_options({"model": "m", **options})
    return config.api_key, config.admin_key


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        ({"VLLM_API_KEY": "v"}, {}, (("v",), None)),
        ({"VLLM_API_KEY": "v", "OUTRIDER_API_KEY": "o"}, {}, (("o",), None)),
        ({"OUTRIDER_API_KEY": "one two\n", "OUTRIDER_ADMIN_KEY": "boss\n"}, {}, (("one", "two"), "boss")),
        ({"OUTRIDER_API_KEY": "", "OUTRIDER_ADMIN_KEY": "b"}, {"api-key": "a", "admin_key": "c"}, (("a",), "c")),
        ({}, {"api_key": "$2b$12$abc%D"}, (("$2b$12$abc%D",), None)),
    ],
)
def test_keys_from_the_environment(monkeypatch, variables, options, expected):
    assert keys_under(monkeypatch, variables, **options) == expected


@pytest.mark.parametrize("variable", ["OUTRIDER_API_KEY", "VLLM_API_KEY", "OUTRIDER_ADMIN_KEY"])
@pytest.mark.parametrize("value", ["", " \n"])
def test_an_empty_variable_stops_a_server_and_no_other_command(monkeypatch, variable, value):
    with pytest.raises(StartupError, match=f"{variable} is set, but empty"):
        keys_under(monkeypatch, {variable: value})
    assert read_options({"model": "m"}).api_key == ()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "example.com"])
@pytest.mark.parametrize("flags", [[], ["--admin-key", "boss"]])
def test_beyond_loopback_it_does_not_start_without_a_key(outrider, host, flags):
    code, _, errors = outrider("serve", "m", "--host", host, *flags)
    assert code == 1 and "OUTRIDER_API_KEY, or --allow-unauthenticated" in errors


@pytest.mark.parametrize(
    ("options", "admin_status"),
    [
        ({"host": "127.0.0.1"}, 200),
        ({"host": "::1"}, 200),
        ({"host": "localhost", "api_key": "user"}, 200),
        ({"host": "0.0.0.0", "api_key": "user"}, 403),
        ({"host": "0.0.0.0", "allow_unauthenticated": True}, 403),
    ],
)
def test_with_no_admin_key_only_a_server_on_loopback_has_admins(tiny_model, tmp_path, options, admin_status):
    small = {"kv_cache_tokens": 256, "max_num_batched_tokens": 8, "speculative_config": {"method": "none"}}
    with bare_server(tiny_model, lora_dir=str(tmp_path), **small, **options) as server:  # it binds loopback anyway
        server.config.require_key_beyond_loopback()
        ask = {"prompt": "a", "max_tokens": 1}
        assert server.call("/v1/completions", ask)[0] == server.call("/metrics")[0] == 200
        assert server.call("/worker_status")[0] == admin_status
        assert server.call("/v1/completions", ask | {"priority": -1})[0] == admin_status
        for path, body in (("/v1/unload_lora_adapter", {"lora_name": "a"}), ("/profile", {"replica": "none"})):
            assert server.call(path, body)[0] == (404 if admin_status == 200 else 403)


@pytest.mark.parametrize("name", ["api_key", "api-key", "admin_key"])
def test_serves_args_take_no_key(name):
    with pytest.raises(StartupError, match=r"must not be in `args`.* Set OUTRIDER_A") as refusal:
        build_app({"model": "m", name: "hunter2"})
    assert "hunter2" not in str(refusal.value)


def test_a_deployed_config_is_judged_by_the_host_that_serve_listens_on(monkeypatch):
    client = SimpleNamespace(http_config=SimpleNamespace(host="0.0.0.0", port=8000))
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr(serve_instance, "_get_global_client", lambda **_: client)
    with pytest.raises(StartupError, match=r"anyone who reaches 0\.0\.0\.0"):
        build_app({"model": "m", "host": "127.0.0.1"})


def test_building_the_application_starts_no_ray(tiny_model):
    assert isinstance(build_app({"model": str(tiny_model)}), serve.Application)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("api-key: ${OUTRIDER_API_KEY}", "leave it out, and set OUTRIDER_API_KEY"),
        ("api-key: [fine, '${SECOND:-x}']", "holds ${SECOND:-x}"),
        ("admin-key: $ADMIN_KEY", "leave it out, and set OUTRIDER_ADMIN_KEY"),
        ("api-key: '{{ .Values.key }}'", "variables are not expanded"),
        ("download-dir: ${HOME}/models", "--download-dir holds ${HOME}"),
        ("port: 1\nhost: localhost\nport: 2", "line 3 gives port again, after line 1"),
        ("api-key: a\napi_key: b", "line 2 gives api_key again"),
        ("tp: 2\ntensor-parallel-size: 4", "line 2 gives tensor-parallel-size again"),
        ("speculative-config:\n  method: none\n  method: ngram", "line 3 gives method again"),
    ],
)
@pytest.mark.parametrize("command", [["serve", "m", "--config"], ["check-config"]], ids=["serve", "check-config"])
def test_a_config_file_that_could_be_misread_is_refused(outrider, tmp_path, command, text, reason):
    (tmp_path / "serve.yaml").write_text(text)
    code, _, errors = outrider(*command, tmp_path / "serve.yaml")
    assert code == 1 and (reason in errors or reason.replace("--download-dir", "download_dir") in errors)
