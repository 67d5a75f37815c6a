"""The real Claude Code and Codex edit a file, set up as docs/agents.md says."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest
from calling import ANSWER, serving_a_caller
from servers import KEY

PACKAGES = Path(sysconfig.get_path("purelib"))
CONTEXT = 1 << 18  # a token is a byte here


@pytest.fixture
def places(tmp_path):
    for name in "model", "home", "work":
        (tmp_path / name).mkdir()
    return tmp_path


def run_agent(server, places, command, **env):
    env |= {"HOME": str(places / "home"), "PATH": os.environ["PATH"]}
    done = subprocess.run(
        command, cwd=places / "work", env=env, input="", capture_output=True, text=True, timeout=200
    )
    assert ANSWER in done.stdout, done.stdout + done.stderr + server.errors()
    assert (places / "work/tide.txt").read_text() == "12:00\n"
    # The two longest prompts are the agent's turns.
    turns = re.findall(r"(\d+) tokens in \((\d+) cached\)", server.errors())
    (first, _), (_, cached) = sorted((int(a), int(b)) for a, b in turns)[-2:]
    assert first > 5000 and cached > 0.95 * first, turns


def test_claude_code(pd, places):
    arguments = {"file_path": str(places / "work/tide.txt"), "content": "12:00\n"}
    program = PACKAGES / "claude_agent_sdk/_bundled/claude"
    with serving_a_caller(pd, places / "model", "Write", arguments, CONTEXT) as server:
        run_agent(
            server,
            places,
            [program, "--permission-mode", "acceptEdits", "--print", "Note the tide."],
            ANTHROPIC_BASE_URL=server.url,
            ANTHROPIC_AUTH_TOKEN=KEY,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        )


def test_codex(pd, places):
    arguments = {"cmd": "echo 12:00 > tide.txt"}
    manual = (Path(__file__).parents[3] / "docs/agents.md").read_text()
    settings = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    quiet += "features.plugins = false\nfeatures.apps = false\n"
    program = PACKAGES / "codex_cli_bin/bin/codex"
    # Its own sandbox needs rights that a container may lack, and the one command is the script's.
    command = [program, "exec", "--skip-git-repo-check", "--sandbox", "danger-full-access"]
    with serving_a_caller(pd, places / "model", "exec_command", arguments, CONTEXT) as server:
        (places / "home/.codex").mkdir()
        (places / "home/.codex/config.toml").write_text(
            quiet + settings.replace("http://127.0.0.1:8080", server.url)
        )
        run_agent(server, places, [*command, "Note the tide."], PD_API_KEY=KEY)
