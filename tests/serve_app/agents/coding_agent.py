"""Has Codex or Claude Code edit a file, against a scripted server. Run it where there is no network but loopback."""

import os
import subprocess
import sys
from pathlib import Path

from outrider.serve_app.routing.router import Router
from tests.scripted import AGENT_TEMPLATE, Script, call, in_turn
from tests.servers import bare_server
from tests.tiny import save_model, save_tokenizer

TASK = "Make greeting.txt say goodbye."
CODEX_CONFIG = """model = "tiny"
model_provider = "outrider"
[model_providers.outrider]
name = "Outrider"
base_url = "{url}/v1"
wire_api = "responses"
"""


def codex(url, home, file):
    (home / "config.toml").write_text(CODEX_CONFIG.format(url=url))
    patch = f"*** Begin Patch\n*** Update File: {file.name}\n@@\n-hello\n+goodbye\n*** End Patch\n"
    replies = [
        call("exec_command", cmd=f"cat {file.name}"),
        call("exec_command", cmd=f"apply_patch <<'EOF'\n{patch}EOF"),
    ]
    command = ["codex", "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access", TASK]
    return command, {"CODEX_HOME": str(home)}, replies


def claude(url, home, file):
    replies = [
        call("Read", file_path=str(file)),
        call("Edit", file_path=str(file), old_string="hello", new_string="goodbye"),
    ]
    variables = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": "none", "ANTHROPIC_MODEL": "tiny"}
    variables |= {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
    return ["claude", "-p", TASK, "--permission-mode", "acceptEdits"], variables, replies


def main(agent, folder):
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    model, home, work = (folder / name for name in ("model", "home", "work"))
    home.mkdir()
    work.mkdir()
    (work / "greeting.txt").write_text("hello\n")
    save_model(model, max_position_embeddings=200_000)
    save_tokenizer(model, AGENT_TEMPLATE)
    Router.submit = (script := Script(model)).submit
    with bare_server(model, kv_cache_tokens=200_000, speculative_config={"method": "none"}) as server:
        command, variables, replies = {"codex": codex, "claude": claude}[agent](server.url, home, work / "greeting.txt")
        script.text = in_turn("<think>Look first.</think>" + replies[0], replies[1], "It says goodbye now.")
        variables |= {"HOME": str(home), "PATH": os.environ["PATH"]}
        subprocess.run(command, cwd=work, env=variables, stdin=subprocess.DEVNULL, check=True, timeout=120)
    for index, prompt in enumerate(script.prompts):
        (folder / f"prompt {index}").write_text(prompt)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
