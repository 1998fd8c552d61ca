"""docs/clients.md, whose settings for the coding agents are what test_coding_agents.py uses."""

import importlib.metadata
import json
import re

import pytest
from paths import ROOT

from .manual import PAGE, example

AGENTS = {"Codex CLI": "@openai/codex", "Claude Code": "@anthropic-ai/claude-code", "opencode": "opencode-ai"}


@pytest.mark.parametrize("package", ["openai", "anthropic", "openai-agents", "pydantic-ai", "LangChain"])
def test_a_packages_example_prints_the_answer(server, package, capsys):
    exec(example(package, server), {})
    assert "Paris" in capsys.readouterr().out


def test_the_versions_that_it_names_are_those_tested():
    named = dict(re.findall(r"^\| `?([\w -]+)`? \| (\d+\.\d+\.\d+) \|", PAGE, re.MULTILINE))
    pins = json.loads((ROOT / "tests/clients/package.json").read_text())["dependencies"]
    tested = {agent: pins[package] for agent, package in AGENTS.items()}
    tested |= {package: importlib.metadata.version(package) for package in named.keys() - AGENTS.keys()}
    assert named == tested
