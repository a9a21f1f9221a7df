"""Interruptions, the bound on the disk, and what a run refuses to touch."""

import json
import re
import signal
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from outrider.training.store import SampleStore
from outrider.training.trainer import Trainer
from outrider.training.work_folder import WorkFolder
from outrider.training.worker import Worker
from outrider.training.writer import Writer
from outrider.workers.core.errors import StartupError
from tests.tiny import edit_json, save_model, save_tokenizer
from tests.training.runs import train_draft, untimed

pytestmark = pytest.mark.usefixtures("counted_time")

FIRST_RELEASES_RUN = """{
  "format_version": 1,
  "model": "e1b20398a95de3a9636799ad670c868057cb5faf74aa946b406aab73c9c462ea",
  "--data": null,
  "--chat-template": null,
  "--num-workers": 1
}
"""


class Killed(BaseException):
    """Nothing catches it, so nothing more is saved."""


def kill():
    raise Killed


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def watching(owner, name, call=0, action=None):
    """Counts the calls of a method, and does `action` in one of them."""
    usual = getattr(owner, name)

    def watched(*arguments):
        watched.calls += 1
        if watched.calls == call:
            action()
        return usual(*arguments)

    watched.calls = 0
    return mock.patch.object(owner, name, watched)


def test_a_run_goes_on_after_ctrl_c_and_after_a_kill(language, tmp_path):
    work = tmp_path / "head.work"
    command = [language.target, "--data", language.data, "--output", tmp_path / "head", "--minutes", 2]
    command += ["--max-num-seqs", 32]
    with watching(Writer, "step", 50, ctrl_c):
        assert train_draft(*command)[0] == 130
    shards = {path: path.read_bytes() for path in work.glob("worker-0/*.safetensors")}
    assert len(shards) >= 2

    with watching(Writer, "step") as writing, watching(Trainer, "step", 10, ctrl_c):
        code, _, said = train_draft(*command)
    assert code == 130 and re.search(r"resuming with [1-9]\d+ replies, after step 0", said)
    assert 0 < writing.calls < 80  # a whole run has some 120
    assert all(path.read_bytes() == content for path, content in shards.items())
    saved = torch.load(work / "checkpoint.pt")

    def check_and_kill(trainer, progress):
        torch.testing.assert_close(trainer.head.state_dict(), saved["head"], rtol=0, atol=0)
        assert trainer.steps == 10 and 0.08 < progress < 0.16
        (work / "partial").write_text("as if it was saving")
        kill()

    with mock.patch.object(Trainer, "step", check_and_kill), pytest.raises(Killed):
        train_draft(*command)
    assert not (tmp_path / "head").exists()

    with untimed(), watching(Writer, "step") as writing, watching(Trainer, "step") as training:
        assert train_draft(*command)[0] == 0
    optimizer_steps = torch.load(work / "checkpoint.pt")["optimizer"]["state"][0]["step"]
    assert writing.calls == 0 and optimizer_steps == 10 + training.calls and 70 < optimizer_steps < 108

    weights = (tmp_path / "head" / "model.safetensors").read_bytes()
    code, _, said = train_draft(*command)
    assert code == 1 and "exists; remove it or pick another --output" in said
    assert (tmp_path / "head" / "model.safetensors").read_bytes() == weights


def test_a_full_disk_share_makes_rounds(language, tmp_path):
    sizes, add = [], SampleStore.add

    def measured(store, samples):
        add(store, samples)
        sizes.append(sum(path.stat().st_size for path in tmp_path.glob("head.work/worker-0/replies-*")))

    flags = ["--output", tmp_path / "head", "--minutes", 2, "--max-disk-gb", 0.0003, "--max-num-seqs", 16]
    with untimed(), mock.patch.object(SampleStore, "add", measured):
        code, _, said = train_draft(language.target, "--data", language.data, *flags)
    assert code == 0 and 200_000 < max(sizes) <= 300_000
    assert re.search("training .*writing .*training 100%", said, re.DOTALL)


def test_a_work_folder_is_refused_to_another_run(tmp_path):
    model, work, data = tmp_path / "model", tmp_path / "head.work", tmp_path / "data.jsonl"
    weights = save_model(model)
    save_tokenizer(model)
    data.write_text("\n".join(json.dumps({"prompt": text}) for text in "abc"))

    def refusal(*flags):
        code, _, said = train_draft(model, "--output", tmp_path / "head", *flags)
        assert code == 1
        return said

    with watching(Writer, "__init__", 1, kill), pytest.raises(Killed):
        train_draft(model, "--output", tmp_path / "head")
    assert "differs in --data;" in refusal("--data", data)
    assert "holds other files" in refusal("--work-dir", model)
    assert "differs in --dtype, --quantization;" in refusal("--dtype", "bfloat16", "--quantization", "int8")
    save_tokenizer(model, template="{{ messages }}")
    assert "differs in the model's chat_template.jinja;" in refusal()
    save_tokenizer(model)
    weights.lm_head.weight.data += 1
    weights.save_pretrained(model)
    assert "differs in model, the model's weights;" in refusal()
    edit_json(work / "run.json", format_version=2)
    assert "has format 2, and this release reads 1" in refusal()


def test_a_work_folder_with_no_details_opens_and_is_guarded_from_there(tmp_path):
    model = tmp_path / "model"
    save_tokenizer(model)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 260}
    config |= {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    (model / "config.json").write_text(json.dumps(config))
    save_file({"lm_head.weight": torch.arange(64.0)}, model / "model.safetensors")
    (tmp_path / "head.work").mkdir()
    (tmp_path / "head.work" / "run.json").write_text(FIRST_RELEASES_RUN)

    with watching(Worker, "__init__", 1, kill), pytest.raises(Killed):
        train_draft(model, "--output", tmp_path / "head")
    code, _, said = train_draft(model, "--output", tmp_path / "head", "--quantization", "int8")
    assert code == 1 and "differs in --quantization;" in said


def test_two_runs_do_not_share_a_work_folder(tmp_path):
    with WorkFolder(tmp_path).claimed({}, {}), pytest.raises(StartupError, match="another run is using"):
        WorkFolder(tmp_path).claimed({}, {}).__enter__()
