"""Codex CLI and Claude Code, where they are installed."""

import shutil
import subprocess
import sys

import pytest


@pytest.mark.parametrize("agent", ["codex", "claude"])
def test_it_edits_a_file_and_each_prompt_extends_the_last(tmp_path, agent):
    if not all(map(shutil.which, (agent, "unshare", "ip"))):
        pytest.skip(f"needs {agent}, unshare and ip")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", "tests.serve_app.agents.coding_agent"]
    result = subprocess.run([*command, agent, tmp_path], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "It says goodbye now." in result.stdout, result.stdout + result.stderr
    assert (tmp_path / "work/greeting.txt").read_text() == "goodbye\n"
    first, second, last = (file.read_text().removesuffix("high") for file in sorted(tmp_path.glob("prompt *")))
    assert second.startswith(first) and last.startswith(second) and "<think>Look first.</think>" in last
