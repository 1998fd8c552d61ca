"""Requests made up from the OpenAPI schema, for every route."""

import subprocess
import sys
from pathlib import Path

import pytest
from servers import Server


@pytest.fixture(scope="module")
def server(checkpoint):
    """A small random model, since a reply may fill the context."""
    flags = ["--cache-tokens", 16384, "--root-path", "/llm", "--cache-api"]
    with Server(checkpoint("v3"), *flags, key="test-key-7f3a") as server:
        yield server


def test_schemathesis_finds_no_server_error(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed=1"]
    command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=10", "--generation-database=none"]
    command += ["--request-timeout=120"]  # A reply with no max_tokens may fill the context, on busy cores.
    command += ["--suppress-health-check=all", f"--header=Authorization: Bearer {server.key}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout[-4000:]
    assert server.group()["restarts"] == 0
