import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from outrider.benchmarks import gpu_check
from outrider.benchmarks.measures import ONE_STREAM_FP8, TARGETS

ROOT = Path(__file__).parents[2]
ABSENT = ["ray", "pydantic", "fastapi", "msgspec", "typer", "rich", "aiohttp", "numba", "hypothesis", "xdist", "scipy"]


def test_it_runs_on_a_bare_image_and_a_failed_part_loses_nothing(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    missing_test = "tests/kernels/gpu/test_trees.py::test_that_is_missing"  # found out only after all the imports
    arguments = f"ARGS=--cpu --output {tmp_path / 'report.json'} --tests {missing_test}"
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    report = json.loads((tmp_path / "report.json").read_text())

    tests, *benchmarks = report["parts"]
    assert done.returncode != 0 and tests["status"] == "failed" and "not found" in tests["output"]
    assert [part["status"] for part in benchmarks] == ["passed"] * 3, done.stdout
    assert "numba is not installed" in benchmarks[0]["output"]
    targeted = {measure["name"]: measure for measure in report["measures"] if measure["target"]}
    assert targeted.keys() == TARGETS.keys() and targeted.pop(ONE_STREAM_FP8)["error"] == "not measured"
    assert all(measure["value"] > 0 for measure in targeted.values())
    assert [one["details"]["drafts a step"] for name, one in targeted.items() if "host" in name] == [0, 0]
    assert any(measure["name"].endswith("int8") for measure in report["measures"])


def test_a_part_that_hangs_is_ended():
    outcome = gpu_check._Children().run("sleeper", ["-c", "import time; time.sleep(600)"], time.monotonic() + 0.2)
    assert outcome.status == "timed out" and not outcome.ok


def test_the_offline_compilation_is_left_out():
    files = gpu_check._test_files()
    assert "tests/kernels/gpu/test_attention.py" in files and not any("compil" in file for file in files)


def test_without_a_gpu_it_says_so(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="no GPU"):
        gpu_check.main([])
