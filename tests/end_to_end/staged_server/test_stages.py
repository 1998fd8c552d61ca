"""Two stages of two data-parallel ranks, on a real Ray."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import openai
import psutil
import pytest
import tiny
from servers import COMMAND, Server, wait_for

pytestmark = pytest.mark.slow

PROMPT = [9, 8, 7]
TOKENS = 300


@pytest.fixture(scope="module")
def server(checkpoint):
    split = ["--pipeline-parallel", 2, "--tensor-parallel", 2, "--data-parallel-attention", "--rank-cpus", 0.4]
    profiler = ["--profiler-config", '{"profiler": "torch", "torch_profiler_dir": "traces"}']
    with Server(checkpoint("v3"), *split, *profiler, "--cache-tokens", 2048) as server:
        yield server


@pytest.fixture(scope="module")
def expected(checkpoint):
    return tiny.greedy(tiny.oracle(checkpoint("v3")), PROMPT, TOKENS)


def test_the_cluster_shows_the_stages(server):
    group = server.group()
    assert (group["stages"], len(group["ranks"]), group["cache_tokens_total"]) == ([[0, 1], [2, 2]], 4, 2048)
    assert "ranks: 4 in 2 stages" in server.log
    status = subprocess.run([COMMAND, "status", server.url], capture_output=True, text=True, check=True)
    assert "its stages hold layers 0-1, 2-2" in status.stdout


def test_a_profile_has_the_steps_of_every_rank_in_every_stage(server, expected):
    [before] = wait_for(server.ready)
    assert server.request("/stop_profile", b"") == (200, {"traces": []})
    assert server.request("/start_profile", b"") == server.request("/start_profile", b"") == (200, {"ranks": 4})
    assert server.complete(PROMPT, temperature=0, max_tokens=3)["token_ids"] == expected[:3]
    traces = sorted(map(Path, server.request("/stop_profile", b"")[1]["traces"]))
    assert traces == sorted(Path(server.folder.name, "traces").iterdir()) and len(traces) == 4
    for trace in traces:
        names = {event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]}
        assert any(name.startswith("aten::") for name in names) and any("decoder.py" in name for name in names)
    assert server.group()["restarts"] == before["restarts"]


@pytest.mark.parametrize("victim", [3, 0], ids=["first stage", "last stage"])
def test_a_stream_outlives_a_dead_rank_in_any_stage(server, expected, victim):
    [before] = wait_for(server.ready)
    rank = psutil.Process(before["ranks"][victim]["pid"])
    stream = server.client.completions.create(
        model=server.model, prompt=PROMPT, temperature=0, max_tokens=TOKENS, stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )  # fmt: skip
    tokens = list(next(stream).choices[0].token_ids)
    rank.kill()
    tokens += [token for chunk in stream for token in chunk.choices[0].token_ids]
    assert tokens == expected
    assert server.group()["restarts"] == before["restarts"] + 1


DRAIN_NODE = """
import sys, time
from ray._raylet import GcsClient
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
client = GcsClient(sys.argv[1])
[node] = client.get_all_node_info()
print(flush=True)
input()
assert client.drain_node(node.hex(), DRAIN_NODE_REASON_PREEMPTION, "SIGTERM", int(1000 * (time.time() + 9)))[0]
"""


def test_a_stream_gets_an_error_event_before_ray_stops_a_head_that_it_drains(server):
    """It is the call that `ray start --block` makes on SIGTERM, as in a deleted pod. This test must be the last."""
    [group] = wait_for(server.ready)
    rank = psutil.Process(group["ranks"][3]["pid"])
    [raylet] = server.named("raylet/raylet")
    address = re.search(r"--gcs-address=(\S+)", " ".join(raylet.cmdline()))[1]
    command = [sys.executable, "-c", DRAIN_NODE, address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as drainer:
        drainer.stdout.readline()
        stream = server.client.completions.create(
            model=server.model, prompt=PROMPT, max_tokens=TOKENS, stream=True, extra_body={"ignore_eos": True}
        )
        next(stream)
        rank.suspend()
        drainer.communicate(b"\n")
    assert drainer.returncode == 0
    with pytest.raises(openai.APIError, match="shutting down"):
        list(stream)
