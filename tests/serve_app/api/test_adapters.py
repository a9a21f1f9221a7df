"""LoRA through the API."""

import shutil

import openai
import pytest

from outrider import LLM, SamplingParams
from outrider.serve_app.deploy.pinning import pinned
from outrider.serve_app.settings.options import read_options
from outrider.workers.core.errors import StartupError
from tests.adapters import save_adapter
from tests.ranks import in_thread
from tests.servers import bare_server, wait_until
from tests.tiny import random_prompt

LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
FIELDS = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
BODY = FIELDS | {"prompt": random_prompt(60)}
QUICK = {"cpu_threads": 1, "kv_cache_tokens": 1024, "speculative_config": {"adaptive": False}}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("given", "later")):
        save_adapter(tiny_model, folder / name, seed=seed)
    return folder


@pytest.fixture(scope="module")
def expected(tiny_model, folder):
    llm = LLM(tiny_model, lora_modules=[f"{name}={folder / name}" for name in ("given", "later")], **QUICK)
    names = (None, "given", "later")
    results = llm.generate([BODY["prompt"]] * 3, [SamplingParams(adapter=name, **FIELDS) for name in names])
    with pytest.raises(ValueError, match="'other' is not one of lora_modules"):
        llm.generate("a", SamplingParams(adapter="other"))
    assert len({tuple(one.outputs[0].token_ids) for one in results}) == 3
    return {name: one.outputs[0].token_ids for name, one in zip(names, results, strict=True)}


@pytest.fixture(scope="module")
def server(tiny_model, folder):
    options = {"lora_modules": f"given={folder / 'given'}", "lora_dir": str(folder), "admin_key": "boss"}
    with bare_server(tiny_model, **options, **QUICK) as server:
        yield server


def test_load_use_on_a_new_replica_and_unload(server, expected):
    assert [server.stream(BODY | {"model": name})()[1] for name in (None, "given")] == [
        expected[None],
        expected["given"],
    ]
    with pytest.raises(openai.NotFoundError):
        server.stream(BODY | {"model": "later"})
    assert server.call(LOAD, {"lora_name": "later", "lora_path": "later"}, "boss")[0] == 200
    listed = [(one.id, one.parent) for one in server.client.models.list()]
    assert listed == [("tiny", None), ("given", "tiny"), ("later", "tiny")]
    assert server.call("/v1/completions", BODY | {"model": "later"})[1]["model"] == "later"

    server.step_delay = 0.1
    whole = server.stream(BODY | {"model": "later", "speculation": False})
    unloading = in_thread(server.call, UNLOAD, {"lora_name": "later"}, "boss")
    wait_until(lambda: server.call("/v1/models/later")[0] == 404)
    server.replicas[0].kill()
    wait_until(lambda: server.call("/health")[0] == 503)
    assert not unloading.done()
    server.step_delay = 0
    server.start_replica()
    assert whole()[1] == expected["later"] and unloading.result(30)[0] == 200


@pytest.mark.parametrize(
    ("route", "body", "key", "status", "problem"),
    [
        (LOAD, {"lora_name": "a", "lora_path": "later"}, None, 403, "admin key"),
        (UNLOAD, {"lora_name": "given"}, None, 403, "admin key"),
        (UNLOAD, {"lora_name": "a"}, "boss", 404, "no adapter 'a'"),
        (LOAD, {"lora_name": "given", "lora_path": "later"}, "boss", 400, "already loaded"),
        (LOAD, {"lora_name": "tiny", "lora_path": "later"}, "boss", 400, "the model itself"),
        (LOAD, {"lora_name": "a\nb", "lora_path": "later"}, "boss", 400, "printable"),
        (LOAD, {"lora_name": "a", "lora_path": "missing"}, "boss", 400, "'a' cannot be used"),
        (LOAD, {"lora_name": "a", "lora_path": "\0"}, "boss", 400, "lora_path"),
    ],
)
def test_refusals(server, route, body, key, status, problem):
    got, reply, _ = server.call(route, body, key)
    assert got == status and problem in reply["error"]["message"]


def test_nothing_outside_the_folder_is_loaded(server, folder, tmp_path):
    outside = shutil.copytree(folder / "later", tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    for path in (str(outside), f"../{tmp_path.name}/outside", "link"):
        status, reply, _ = server.call(LOAD, {"lora_name": "a", "lora_path": path}, "boss")
        assert status == 400 and "inside --lora-dir" in reply["error"]["message"]


def test_across_a_handoff_and_with_no_folder_to_load_from(tiny_model, folder, expected):
    pools = {"prefill_replicas": 1, "pd_min_prompt_tokens": 1, "prefill_tensor_parallel_size": 2}
    with bare_server(tiny_model, lora_modules=f"given={folder / 'given'}", **pools, **QUICK) as server:
        for name in (None, "given"):
            reply = server.call("/v1/completions", BODY | {"model": name, "return_token_ids": True})[1]
            assert reply["metrics"]["disaggregated"] and reply["choices"][0]["token_ids"] == expected[name]
        status, reply, _ = server.call(LOAD, {"lora_name": "a", "lora_path": str(folder / "later")})
        assert status == 403 and "--lora-dir" in reply["error"]["message"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"lora_modules": "given"}, "takes NAME=FOLDER"),
        ({"lora_modules": "a=/no/such"}, "'a' cannot be used: /no/such is not a folder"),
        ({"lora_modules": "a=b", "served_model_name": "a"}, "'a' is already taken"),
        ({"lora_dir": "/no/such"}, "is not a folder"),
    ],
)
def test_mistakes_at_start_up(tiny_model, options, problem):
    with pytest.raises(StartupError, match=problem):
        pinned(read_options({"model": str(tiny_model), **options}))
