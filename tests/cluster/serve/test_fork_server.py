"""The fork server and its client, with scripts that stand for Ray's."""

import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray
from servers import alive, wait_for

COMMAND = """
import json, os, sys
from pathlib import Path
from latentserve.cluster.serve.fork_server import fork_server
import ray.serve

os.environ["ONLY_IN_COMMAND"] = "1"
stdin, sys.stdin = sys.stdin, None  # As after `<&-`.
with fork_server(Path(sys.argv[1])) as prefix:
    print(json.dumps(prefix), flush=True)
    stdin.read()
"""
SCRIPT = """
import json, os, sys
replica = sys.modules.get("ray.serve._private.replica")
seen = {"pid": os.getpid(), "arguments": sys.argv[1:], "environment": dict(os.environ), "input": input()}
print(json.dumps(seen | {"in_thread": replica and replica.RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD}), flush=True)
sys.stdin.read()
"""
SETUP_WORKER = Path(ray.__file__).parent / "_private/workers/setup_worker.py"
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    line = [sys.executable, "-P", "-c", COMMAND, tmp_path_factory.mktemp("forks")]
    with subprocess.Popen(line, **PIPES) as command:
        words = json.loads(command.stdout.readline())
        [server] = psutil.Process(command.pid).children()
        yield words
        command.kill()
    wait_for(lambda: not alive(server), 10)


@pytest.fixture
def start(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    clients = []

    def start(prefix, *before):
        line = [*prefix, sys.executable, *before, script, "--flag=a b"]
        clients.append(client := subprocess.Popen(line, env=os.environ | {"OWN": "1"}, **PIPES))
        print("Hello", file=client.stdin, flush=True)
        return client, json.loads(client.stdout.readline())

    yield start
    for client in clients:
        client.communicate()


def as_worker(**context):
    return SETUP_WORKER, "--language=PYTHON", f"--serialized-runtime-env-context={json.dumps(context)}"


def test_a_forked_script_has_its_clients_arguments_variables_and_streams(prefix, start):
    client, seen = start(prefix, "-u")
    assert seen["pid"] != client.pid and (seen["arguments"], seen["input"]) == (["--flag=a b"], "Hello")
    assert "OWN" in seen["environment"] and "ONLY_IN_COMMAND" not in seen["environment"]


@pytest.mark.parametrize("victim", [0, 1], ids=["client", "fork"])
def test_a_client_and_its_fork_die_together(prefix, start, victim):
    client, seen = start(prefix)
    both = [psutil.Process(client.pid), psutil.Process(seen["pid"])]
    both[victim].kill()
    wait_for(lambda: not any(map(alive, both)), 10)


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_forked_worker_gets_the_variables_of_its_runtime_environment(prefix, start, in_thread):
    variables = {"NCCL_DEBUG": "INFO", "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": str(int(in_thread))}
    client, seen = start(prefix, *as_worker(env_vars=variables))
    assert seen["pid"] != client.pid and variables.items() <= seen["environment"].items()
    assert (seen["arguments"], seen["in_thread"]) == (["--flag=a b"], in_thread)


@pytest.mark.parametrize("context", [{"env_vars": {"PYTHONHASHSEED": "1"}}, {"command_prefix": ["cd", "/", "&&"]}])
def test_a_worker_that_needs_a_new_python_gets_one(prefix, start, context):
    client, seen = start(prefix, *as_worker(**context))
    assert seen["pid"] == client.pid


def test_without_the_server_a_command_starts_in_the_usual_way(prefix, start, tmp_path):
    client, seen = start([*prefix[:-1], tmp_path / "gone"])
    assert seen["pid"] == client.pid
