#!/usr/bin/env python3
"""Has the real Codex CLI complete a turn with a tool call against a local server.

check_codex.py FLOWRIG_BINARY [MODEL [FLAGS FOR `flowrig serve`]]

`codex` must be on the path; `npm install --global @openai/codex` installs it. It runs in a temporary folder, with a
home of its own and a read-only sandbox, and talks to nothing but this server.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from serving import Server, arguments, serve

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
NOTE = "The tide is high at noon."
CALL = json.dumps({"name": "exec_command", "arguments": {"cmd": "cat note.txt"}})
# A model of this size calls a tool only if it is shown how, and Codex's own instructions would not fit its context.
INSTRUCTIONS = "You are a coding agent. When you have a tool's response, tell the user what it says."
TASK = f"What does note.txt say? To find out, reply with exactly this:\n<tool_call>\n{CALL}\n</tool_call>"
CONFIG = """
model = "local"
model_provider = "flowrig"
model_instructions_file = "{home}/instructions.md"
sandbox_mode = "read-only"
approval_policy = "never"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.apps = false
features.plugins = false

[model_providers.flowrig]
name = "flowrig"
base_url = "{url}/v1"
wire_api = "responses"
request_max_retries = 0
stream_max_retries = 0
"""
TIMEOUT_SECONDS = 900


def run_turn(codex: str, server: Server, folder: Path) -> list[dict[str, Any]]:
    """Returns the events that Codex reports."""
    home, project = folder / "home", folder / "project"
    home.mkdir()
    project.mkdir()
    (home / "config.toml").write_text(CONFIG.format(home=home, url=server.url))
    (home / "instructions.md").write_text(INSTRUCTIONS)
    (project / "note.txt").write_text(NOTE)
    # Whatever Codex might send to another host goes to the server instead, which refuses it.
    proxies = dict.fromkeys(["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"], server.url) | {"NO_PROXY": "127.0.0.1"}
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "CODEX_HOME": str(home), **proxies}
    command = [codex, "exec", "--json", "--skip-git-repo-check", TASK]
    run = subprocess.run(
        command, cwd=project, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=TIMEOUT_SECONDS
    )
    print(run.stdout.decode(), end="")
    assert run.returncode == 0, "Codex failed"
    return [json.loads(line) for line in run.stdout.splitlines()]


def main() -> None:
    binary, *rest = arguments(__doc__)
    model, *flags = rest or [MODEL, "--quantization", "int8"]
    codex = shutil.which("codex") or sys.exit("codex is not on the path")
    defaults = json.dumps({"temperature": 0, "max_new_tokens": 100})
    flags += ["--served-model-name", "local", "--override-generation-config", defaults]
    with serve(binary, model, *flags) as server, tempfile.TemporaryDirectory() as folder:
        events = run_turn(codex, server, Path(folder))
        cached = server.metric("prefix_cache_hits_total")
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    commands = [item for item in items if item["type"] == "command_execution"]
    assert any(item["exit_code"] == 0 and NOTE in item["aggregated_output"] for item in commands), (
        "no call read the note"
    )
    assert items[-1]["type"] == "agent_message" and events[-1]["type"] == "turn.completed", "the turn has no answer"
    assert cached > 0, "the request with the tool's output found nothing in the prefix cache"
    print("check_codex: ok")


if __name__ == "__main__":
    main()
