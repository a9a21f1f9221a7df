"""A checkpoint loads whole, or start-up says why not."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from outrider import SamplingParams
from outrider.workers.checkpoint.checkpoint import Checkpoint
from outrider.workers.core.config import EngineConfig
from outrider.workers.core.errors import StartupError
from tests.tiny import EOS, edit_json, engine_for, random_prompt, run, save_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"architectures": ["OtherForCausalLM"], "model_type": "other"}, "OtherForCausalLM .* is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "rope type 'longrope'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "lack 'low_freq_factor'"),
        ({"hidden_act": "gelu"}, "activation 'gelu'"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": "two"}, "config.json"),
    ],
)
def test_what_we_cannot_run_is_refused_from_the_config_alone(folder, changes, reason):
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartupError, match=reason):
        engine_for(folder)


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("lm_head.weight", None, "has no tensor lm_head.weight"),
        ("model.layers.1.mlp.up_proj.weight", None, "has no tensor model.layers.1.mlp.up_proj.weight"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(96), "no place for .*q_proj.bias"),
        ("model.norm.weight", torch.ones(47), r"model.norm.weight has the shape \[47\]"),
        ("model.norm.weight", torch.ones(48, dtype=torch.int8), "stored as torch.int8"),
    ],
)
def test_every_parameter_is_filled_exactly_once(folder, name, tensor, reason):
    tensors = load_file(folder / "model.safetensors") | {name: tensor}
    save_file({key: value for key, value in tensors.items() if value is not None}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=reason):
        engine_for(folder)


def test_a_repeated_a_broken_and_a_missing_shard_are_named(tmp_path):
    save_model(tmp_path, shard_size="100KB")
    first, second, *_ = sorted(tmp_path.glob("model-*.safetensors"))
    shutil.copy(first, second)
    with pytest.raises(StartupError, match=f"stored twice: in {first.name} and in {second.name}"):
        engine_for(tmp_path)
    second.write_bytes(first.read_bytes()[:-100])
    with pytest.raises(StartupError, match=f"cannot read .*{second.name}"):
        engine_for(tmp_path)
    second.unlink()
    with pytest.raises(StartupError, match=f"lacks {second.name}"):
        engine_for(tmp_path)


def test_generation_config_supplies_eos_ids_and_sampling_defaults(folder):
    job = (random_prompt(9), SamplingParams(temperature=0, max_tokens=20))
    [greedy] = run(engine_for(folder), job)
    for position in (1, 3):
        edit_json(folder / "generation_config.json", eos_token_id=[259, greedy.tokens[position]], top_k=1)
        [reply] = run(engine_for(folder), (job[0], SamplingParams()))
        assert (reply.tokens, reply.finish.reason) == (greedy.tokens[: position + 1], "stop")
    [reply] = run(engine_for(folder, generation_config="vllm"), (job[0], SamplingParams(seed=1, max_tokens=8)))
    assert reply.tokens != greedy.tokens[:8]


@pytest.mark.parametrize("place", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("as_object", [False, True])
def test_the_tokenizers_eos_stops_a_reply_too(folder, place, as_object):
    job = (random_prompt(9), SamplingParams(temperature=0, max_tokens=20))
    [before] = run(engine_for(folder), job)
    text = transformers.AutoTokenizer.from_pretrained(folder).convert_ids_to_tokens(before.tokens[3])
    (folder / "special_tokens_map.json").write_text("{}")
    entry = {"content": text} | ({"__type": "AddedToken"} if place == "tokenizer_config.json" else {})
    edit_json(folder / place, eos_token=entry if as_object else text)
    eos = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    engine = engine_for(folder)
    [reply] = run(engine, job)
    assert (reply.tokens, reply.finish.stop) == (before.tokens[:4], eos)
    assert engine.input_processor.defaults.eos_token_ids == {EOS, eos}


@pytest.mark.parametrize(
    ("settings", "noticed"),
    [
        ({"bad_words_ids": [[1, 2]], "sequence_bias": [[[1], -2.0]], "stop_strings": ["a"]}, True),
        ({"forced_eos_token_id": 0, "min_new_tokens": 5, "max_length": 20, "epsilon_cutoff": 3e-4}, True),
        ({"num_beams": 2, "guidance_scale": 2, "a_key_of_the_future": 1}, True),
        ({"suppress_tokens": [1], "max_length": 20, "max_new_tokens": 5, "cache_implementation": "static"}, False),
        ({"max_length": 256, "num_beams": 1, "length_penalty": 1.0, "min_length": 0, "bad_words_ids": []}, False),
        (transformers.GenerationConfig().to_dict(), False),
    ],
)
def test_a_key_of_generation_config_that_is_not_obeyed_gets_a_notice(folder, settings, noticed):
    edit_json(folder / "generation_config.json", **settings)
    notices = Checkpoint(EngineConfig(model=str(folder))).notices
    assert [notice.split()[0] for notice in notices] == (list(settings) if noticed else [])


def test_dummy_weights_need_only_the_config(folder):
    for file in folder.iterdir():
        if file.name != "config.json":
            file.unlink()
    job = (random_prompt(9), SamplingParams(seed=0, max_tokens=5, ignore_eos=True))
    first, second = (run(engine_for(folder, load_format="dummy"), job)[0].tokens for _ in range(2))
    assert first == second and len(first) == 5


def test_turning_on_yarn_keeps_the_stored_theta(tmp_path):
    save_model(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 1e6})
    plain, scaled = (
        Checkpoint(EngineConfig(model=str(tmp_path), hf_overrides=overrides))
        for overrides in (None, {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}})
    )
    slowest = [model.model_config.layers[0].attention.rope.frequencies[-1] for model in (plain, scaled)]
    assert slowest[1] == pytest.approx(slowest[0] / 4)
    assert scaled.max_model_len == 4 * plain.max_model_len


def test_limits_that_the_model_or_the_machine_cannot_meet(folder):
    with pytest.raises(StartupError, match="context is 256 tokens"):
        engine_for(folder, max_model_len=257)
    with pytest.raises(StartupError, match="the free memory holds"):
        engine_for(folder, kv_cache_tokens=2**31 - 1)


@pytest.fixture
def hub(folder, tmp_path):
    """A stand-in for the hub that serves `folder` under any name, and a way to open a model from it."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = folder / self.path.rpartition("/")[2]
            asked.append(file.name)
            is_down = "/flaky/" in self.path and file.name != "config.json"
            if is_down or ("/mirrored/" in self.path and not file.is_file()):
                self.send_error(507 if is_down else 404)
                return folder
            locked = "/gated/" in self.path and self.headers["Authorization"] != "Bearer hf_right"
            self.send_response(401 if locked else 200 if file.is_file() else 404)
            self.send_header("X-Error-Code", "GatedRepo" if locked else "EntryNotFound")
            self.send_header("X-Repo-Commit", "c" * 40)
            self.send_header("ETag", hashlib.sha1(file.name.encode()).hexdigest())
            self.send_header("Content-Length", str(file.stat().st_size if file.is_file() and not locked else 0))
            self.end_headers()
            return file

        def do_GET(self):
            if (file := self.do_HEAD()).is_file():
                self.wfile.write(file.read_bytes())

        def log_message(self, *_):
            pass

    def open_model(name, **variables):
        code = (
            "import sys; from outrider.workers.checkpoint.checkpoint import *;"
            "print(Checkpoint(EngineConfig(model=sys.argv[1])).weight_files()[0].name)"
        )
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")} | variables
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
        asked.clear()
        done = subprocess.run([sys.executable, "-c", code, name], env=env, capture_output=True, text=True)
        return (done.stdout or done.stderr).splitlines()[-1], list(asked)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield open_model
        server.shutdown()


def test_gated_models_need_a_token_and_offline_mode_needs_the_cache(hub):
    assert "it is gated" in hub("some/gated")[0]
    assert hub("some/gated", HF_HUB_OFFLINE="1") == (
        "outrider.workers.core.errors.StartupError: cannot load some/gated: "
        "no such folder, it is not in the local cache, and HF_HUB_OFFLINE is set",
        [],
    )
    assert hub("some/gated", HF_TOKEN="hf_right")[0] == "model.safetensors"
    assert hub("some/gated", HF_HUB_OFFLINE="1") == ("model.safetensors", [])


def test_no_weights_are_downloaded_for_a_model_that_is_refused(hub, folder):
    edit_json(folder / "config.json", quantization_config={"quant_method": "gptq"})
    message, asked = hub("some/model")
    assert "quantized with gptq" in message
    assert "config.json" in asked and "model.safetensors" not in asked


def test_an_outage_is_told_from_a_missing_file(hub):
    assert hub("some/mirrored")[0] == "model.safetensors"
    assert "since the hub failed" in hub("some/flaky")[0]
