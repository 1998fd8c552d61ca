"""Codex, Claude Code and opencode, each set up as docs/clients.md says and run for one turn."""

import json
import os
import re
import subprocess
from typing import NamedTuple

import psutil
from paths import ROOT

from .manual import example

PROGRAMS = ROOT / ".venv/clients/agents/node_modules/.bin"


class Turn(NamedTuple):
    """What an agent tells its user."""

    answer: str
    cached: int
    events: list


class User:
    """A home, and a project in it, that hold nothing of this machine's."""

    def __init__(self, home):
        self.home = home
        self.project = home / "project"
        self.project.mkdir()

    def run(self, program, *arguments, **variables):
        """Returns the lines of JSON that it printed."""
        interfaces = [name for name, stats in psutil.net_if_stats().items() if stats.isup]
        assert interfaces == ["lo"], "The agents call home. Run them with `make client-test`, which cuts them off."
        env = {"PATH": os.environ["PATH"], "HOME": str(self.home), "TMPDIR": str(self.home), **variables}
        # In a PID namespace, whatever it starts ends with it.
        command = ["unshare", "--pid", "--kill-child", "--mount-proc", PROGRAMS / program, *arguments]
        result = subprocess.run(
            command, cwd=self.project, env=env, input="", capture_output=True, text=True, timeout=180
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]


def codex(user, server, question):
    (user.home / ".codex").mkdir(exist_ok=True)
    (user.home / ".codex/config.toml").write_text(example("Codex CLI", server))
    events = user.run("codex", "exec", "--json", "--skip-git-repo-check", question, LATENTSERVE_API_KEY=server.key)
    items = [event["item"] for event in events if event["type"] == "item.completed"]
    answers = [item["text"] for item in items if item["type"] == "agent_message"]
    return Turn("".join(answers), events[-1]["usage"]["cached_input_tokens"], items)


def claude_code(user, server, question):
    variables = dict(re.findall(r"export (\w+)=(.*)", example("Claude Code", server)))
    events = user.run("claude", "--print", question, "--output-format=stream-json", "--verbose", **variables)
    [result] = [event for event in events if event["type"] == "result"]
    return Turn(result["result"], result["usage"]["cache_read_input_tokens"], events)


def opencode(user, server, question):
    (user.project / "opencode.json").write_text(example("opencode", server))
    parts = [event["part"] for event in user.run("opencode", "run", "--format=json", question)]
    answers = [part["text"] for part in parts if part["type"] == "text"]
    cached = [part["tokens"]["cache"]["read"] for part in parts if part["type"] == "step-finish"]
    return Turn("".join(answers), sum(cached), parts)
