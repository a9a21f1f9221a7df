import json
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers

from outrider.kernels.checks.findings import CheckResult
from outrider.kernels.reference import ReferenceOps
from outrider.serve_app.cli.checks import two_ranks
from outrider.serve_app.cli.main import main
from tests.tiny import edit_json, save_tokenizer


@pytest.fixture
def outrider(monkeypatch, capsys):
    def run(*words):
        monkeypatch.setattr(sys, "argv", ["outrider", *map(str, words), "--device", "cpu"])
        with pytest.raises(SystemExit) as exited:
            main()
        return exited.value.code or 0, *capsys.readouterr()

    return run


def test_a_healthy_machine_passes(outrider):
    code, output, _ = outrider("doctor")
    assert code == 0 and "FAILED" not in output
    for expected in (torch.__version__.partition("+")[0], "ok      attend", "ok      collectives", "GB/s", "TFLOP/s"):
        assert expected in output


def test_a_wrong_kernel_fails_it(outrider, monkeypatch):
    ops = ReferenceOps(torch.device("cpu"))
    ops.silu_mul = lambda gate_up: gate_up.chunk(2, 1)[0]
    monkeypatch.setattr("outrider.benchmarks.back_ends.back_end", lambda *_: ops)
    monkeypatch.setattr(two_ranks, "check_collectives", lambda _: CheckResult("collectives", True, ""))
    code, output, errors = outrider("doctor")
    assert code == 1 and "FAILED  silu_mul" in output and errors == "error: these checks failed: silu_mul\n"


def test_collectives_that_reach_nobody_are_wrong():
    alone = SimpleNamespace(
        rank=1,
        all_reduce=lambda x: x,
        broadcast=lambda x: x,
        all_gather=lambda x, dim: torch.cat([x, x], dim),
        reduce_scatter=lambda x: x.chunk(2)[1],
    )
    assert len(two_ranks.wrong_collectives(alone, torch.device("cpu"))) == 4


def test_a_rank_that_cannot_start_is_reported(monkeypatch):
    monkeypatch.setattr(two_ranks, "__name__", "no_such_module")
    finding = two_ranks.check_collectives(torch.device("cpu"))
    assert not finding.ok and "No module named no_such_module" in finding.detail


def test_a_built_in_shape_takes_the_place_of_a_model(outrider, monkeypatch, tmp_path):
    monkeypatch.setattr("outrider.benchmarks.host_cost.measure_host_cost", lambda *_: [])
    code, output, _ = outrider("bench", "engine", "tiny", "--cpu-threads", 1, "--output", tmp_path / "out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert code == 0 and "EAGLE-3" in output and "block drafter" in output and len(report["measures"]) == 8
    assert report["settings"] == {"device": "cpu", "cpu_threads": 1}


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["doctor", "--shape", "gpt"], "these are: llama-3.1-8b"),
        (["doctor", "--quantization", "int3"], "--quantization"),
        (["doctor", "--quantization", "fp8"], "needs a GPU"),
        (["bench", "kernels", "gpt"], "no built-in shape 'gpt'"),
        (["bench", "host", "--output", "/no/such/folder/out.json"], "there is no folder"),
        (["bench", "engine", "tiny", "--concurrency", "4", "--deterministic"], "no --concurrency, --deterministic"),
        (["bench", "engine", "tiny", "-tp", "2"], "runs on one rank"),
    ],
)
def test_a_mistake_gives_one_line(outrider, words, reason):
    code, output, errors = outrider(*words)
    assert code == 1 and output == ""
    assert errors.splitlines()[-1].startswith("error: ") and reason in errors


def test_a_model_is_judged_without_its_weights(outrider, tmp_path):
    transformers.Qwen3_5TextConfig(dtype="bfloat16").save_pretrained(tmp_path)  # the sizes of the 9B
    save_tokenizer(tmp_path, "<think><tool_call><function=<parameter=")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    code, output, _ = outrider("doctor", tmp_path)
    assert code == 0
    for expected in (
        "yes, as Qwen3_5ForCausalLM",
        f"{model.num_parameters() / 1e9:.2f} billion",
        f"{2 * model.num_parameters() / 2**30:.1f} GiB",
        "32.0 KiB a token, and up to 49.1 MiB a request",
        "MTP",
        "--tool-call-parser qwen3_coder --reasoning-parser qwen3",
    ):
        assert expected in output
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"metadata": {"total_size": 2**50}}))
    assert "it does not fit" in outrider("doctor", tmp_path)[1]
    edit_json(tmp_path / "config.json", model_type="qwen4_exp")
    code, _, error = outrider("doctor", tmp_path)
    assert code == 1 and "'qwen4_exp') is not supported" in error
