"""`outrider generate --resume` goes on only with what made the answers so far."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.serve_app.cli import generate as generate_module
from outrider.serve_app.jobs.origin_file import OriginFile
from outrider.serve_app.jobs.result_lines import plain_answer
from outrider.workers.checkpoint.files import ModelFiles
from outrider.workers.checkpoint.fingerprint import weights_digest
from outrider.workers.core.errors import CommandError
from tests.adapters import save_with_peft
from tests.hub_cache import HUB_ID, cache_as_hub_model
from tests.tiny import edit_json, save_model, save_tokenizer

STORED = Path(__file__).parent / "stored"


class Job:
    """Three lines, of which a run is cut off in the second. No engine starts: an answer is the number of its run."""

    def __init__(self, outrider, folder):
        self._outrider = outrider
        self.model = folder / "model"
        self.source = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.origin = folder / "out.jsonl.origin.json"
        self.runs = 0
        self.source.write_text('{"prompt": "a"}\n' * 3)

    @contextmanager
    def engines(self, *_):
        added = {"outputs": [{"text": str(self.runs), "finish_reason": "stop"}]}
        yield lambda backlog: backlog.finish(
            {at: plain_answer(record, added) for at, record in backlog.take(99).items()}
        )

    def run(self, *flags, model=None):
        self.runs += 1
        files = ["--input", self.source, "--output", self.output, "--resume"]
        code, _, said = self._outrider("generate", model or self.model, *files, *flags)
        return code, said

    def begin(self, *flags, model=None):
        assert self.run(*flags, model=model)[0] == 0
        first, second, _ = self.output.read_text().splitlines(keepends=True)
        self.output.write_text(first + second[:-9])

    def refusal(self, *flags, model=None):
        before = self.output.read_bytes(), self.origin.read_bytes()
        code, said = self.run(*flags, model=model)
        assert code == 1
        assert (self.output.read_bytes(), self.origin.read_bytes()) == before
        return said

    def texts(self):
        return [json.loads(line)["outputs"][0]["text"] for line in self.output.read_text().splitlines()]


@pytest.fixture
def job(outrider, tiny_model, tmp_path, monkeypatch):
    job = Job(outrider, tmp_path)
    shutil.copytree(tiny_model, job.model)
    monkeypatch.setattr(generate_module, "_here", job.engines)
    monkeypatch.setattr(generate_module, "_across_ray", job.engines)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return job


def nudge(folder, name="model.norm.weight"):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: tensors[name] + 1}, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--dtype", "float32"], '--dtype (was "bfloat16", is "float32")'),
        (["--quantization", "int8"], "--quantization"),
        (["--hf-overrides", '{"rms_norm_eps": 0.1}'], "--hf-overrides"),
        (["--generation-config", "vllm"], "--generation-config"),
        (["--load-format", "dummy"], "the model's weights"),
        (["--max-model-len", 64], "--max-model-len (was 256, is 64)"),
        (["--chat-template", "{{ messages }}"], "--chat-template"),
        (["--reasoning-parser", "qwen3"], "--reasoning-parser"),
        (["--tool-call-parser", "hermes"], "--tool-call-parser"),
        (["--default-chat-template-kwargs", '{"a": 1}'], "--default-chat-template-kwargs"),
        (["--chat"], "--chat (was false, is true)"),
        (["--pass-through", "seed"], "--pass-through"),
        (["--max-tokens", 9, "--seed", 0], "--max-tokens (was 256, is 9), --seed (was unset, is 0)"),
        (["--temperature", 0], "--temperature"),
        (["--top-k", 3], "--top-k"),
        (["--top-p", 0.5], "--top-p"),
        (["--min-p", 0.5], "--min-p"),
        (["--stop", "."], "--stop"),
        (["--speculative-config", '{"acceptance": "rejection"}'], "speculative_config.acceptance"),
    ],
)
def test_a_flag_that_changes_answers_is_named(job, flags, named):
    job.begin()
    assert f"differs in {named}" in job.refusal(*flags)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (nudge, "weights"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=0.1), "config.json"),
        (lambda folder: edit_json(folder / "generation_config.json", top_k=3), "generation_config.json"),
        (lambda folder: save_tokenizer(folder, template="{{ messages }}"), "chat_template.jinja"),
        (lambda folder: save_tokenizer(folder, special=["<new>"]), "tokenizer.json"),
    ],
)
def test_other_files_in_the_same_folder_are_another_model(job, change, named):
    job.begin()
    change(job.model)
    assert f"differs in the model's {named}" in job.refusal()


def test_an_adapter_is_known_by_its_files(job, tmp_path):
    save_with_peft(job.model, tmp_path / "one")
    save_with_peft(job.model, tmp_path / "other", seed=1)
    job.begin("--lora-modules", f"sql={tmp_path / 'one'}")
    assert "differs in the adapter 'sql'" in job.refusal("--lora-modules", f"sql={tmp_path / 'other'}")
    assert job.run("--lora-modules", f"sql={(tmp_path / 'one').rename(tmp_path / 'moved')}")[0] == 0


def test_the_drafter_counts_under_a_rule_that_is_not_exact(job, tmp_path):
    drafter = shutil.copytree(job.model, tmp_path / "drafter")
    speculation = json.dumps({"model": str(drafter), "acceptance": "threshold", "acceptance_threshold": 0.5})
    job.begin("--speculative-config", speculation)
    nudge(drafter)
    assert "differs in the drafter's weights" in job.refusal("--speculative-config", speculation)


def test_the_same_model_goes_on_from_another_path_on_other_hardware(job, tmp_path):
    job.begin("--stop", ".")
    save_model(tmp_path / "sharded", dtype=torch.bfloat16, shard_size="40KB")
    save_tokenizer(tmp_path / "sharded")
    edit_json(tmp_path / "sharded" / "config.json", transformers_version="0")
    flags = ["--stop", ".", "--dtype", "bfloat16", "--max-model-len", 256, "--num-replicas", 2, "--cpu-threads", 1]
    flags += ["-tp", 2, "--max-num-seqs", 3, "--speculative-config", json.dumps({"model": str(job.model)})]
    code, said = job.run(*flags, model=tmp_path / "sharded")
    assert code == 0 and "notice" not in said
    assert job.texts() == ["1", "2", "2"]


def test_a_hub_model_is_its_folder_and_another_revision_is_not(job, tmp_path):
    job.begin()
    cache = ["--download-dir", tmp_path / "cache"]
    nudge(cache_as_hub_model(job.model, tmp_path / "cache", "b" * 40))
    cache_as_hub_model(job.model, tmp_path / "cache", "a" * 40)
    assert "differs in the model's weights" in job.refusal(*cache, "--revision", "b" * 40, model=HUB_ID)
    assert job.run(*cache, model=HUB_ID)[0] == 0


def test_a_clusters_driver_needs_no_weights(job, tmp_path):
    job.begin()
    (cache_as_hub_model(job.model, tmp_path / "cache", "a" * 40) / "model.safetensors").unlink()
    flags = ["--download-dir", tmp_path / "cache", "--ray-address", "auto"]
    assert "differs in --seed" in job.refusal(*flags, "--seed", 1, model=HUB_ID)
    assert job.run(*flags, model=HUB_ID)[0] == 0


def test_replicas_with_different_weights_do_not_share_a_new_file(tmp_path):
    origin = OriginFile(tmp_path / "out", "model", kept=0, digest_at=None)
    origin.require_weights({"weights": "one"})
    with pytest.raises(CommandError, match="the replicas differ in their weights"):
        origin.require_weights({"weights": "other"})


def test_a_large_checkpoint_is_sampled_and_no_tensor_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    tensors = {f"norm.{number}": torch.zeros(4) for number in range(1000)} | {"large": torch.zeros(4 << 20)}
    save_file(tensors, tmp_path / "model.safetensors")
    sizes = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: sizes.append(size) or pread(file, size, at))
    before = weights_digest(ModelFiles(str(tmp_path), None, None))
    assert 0 < sum(sizes) < 1 << 20
    nudge(tmp_path, "norm.517")
    assert weights_digest(ModelFiles(str(tmp_path), None, None)) != before


def test_a_finished_file_is_not_taken_for_another_models(job):
    job.run()
    nudge(job.model)
    assert "the model's weights" in job.refusal()


@pytest.mark.parametrize("left", [None, '{"prompt": "a", "outp'], ids=["removed", "crashed in the first line"])
def test_a_record_with_no_answers_binds_nothing(job, left):
    job.begin()
    job.output.unlink()
    if left:
        job.output.write_text(left)
    job.begin("--seed", 1)
    assert "--seed (was 1, is unset)" in job.refusal()


def test_a_record_is_not_believed_of_another_file(job):
    job.begin()
    job.output.write_text(job.output.read_text().replace('"1"', '"of another model"'))
    assert "was written for other answers" in job.refusal()


@pytest.mark.parametrize(("content", "reason"), [('{"version": 2}', "has version 2"), ("{", "cannot be read")])
def test_a_record_that_cannot_be_read_is_not_passed_over(job, content, reason):
    job.begin()
    job.origin.write_text(content)
    assert reason in job.refusal()


def test_a_record_that_cannot_be_written_costs_no_answers(job):
    job.output = job.output.with_name("x" * 250)
    code, said = job.run()
    assert code == 0 and "--resume will not know" in said
    assert job.texts() == ["1", "1", "1"]


def test_a_file_with_no_record_goes_on_and_is_guarded_from_there(job):
    """The stored results are as the first release wrote them."""
    stored = (STORED / "results_with_no_origin.jsonl").read_bytes()
    job.source.write_bytes((STORED / "input.jsonl").read_bytes() + b'{"prompt": "more"}\n')
    for flags in (["--seed", 1], []):  # the second time, as after a crash between the record and its first answer
        job.output.write_bytes(stored)
        code, said = job.run(*flags)
        assert code == 0 and "holds 3 of 4" in said and "does not say what made the answers" in said
        assert job.output.read_bytes().startswith(stored)
        assert job.texts()[3:] == [str(job.runs)]
    assert "differs in --seed" in job.refusal("--seed", 1)


def test_results_keep_their_stored_layout_and_may_go_to_a_pipe(tiny_model):
    command = [sys.executable, "-m", "outrider", "generate", tiny_model, "--input", STORED / "input.jsonl"]
    command += ["--output", "/dev/stdout", "--resume", "--temperature", "0", "--max-tokens", "4"]
    command += ["--kv-cache-tokens", "256", "--max-num-batched-tokens", "16"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)

    def layout(text):
        return [(list(result), list(result["outputs"][0])) for result in map(json.loads, text.splitlines())]

    stored = layout((STORED / "results_with_no_origin.jsonl").read_text())
    assert layout(done.stdout) == [([*keys, "usage"], output_keys) for keys, output_keys in stored]
    assert "origin" not in done.stderr
