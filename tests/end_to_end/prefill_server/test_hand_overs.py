"""A decode group of one rank and a prefill group of two stages, on a real Ray."""

import random
import subprocess

import psutil
import pytest
import tiny
from servers import COMMAND, Server, wait_for

pytestmark = pytest.mark.slow

TOKENS = 300


@pytest.fixture(scope="module")
def server(checkpoint):
    flags = ["--prefill-groups", 1, "--prefill-pipeline-parallel", 2, "--prefill-threshold", 128]
    with Server(checkpoint("v3"), *flags, "--rank-cpus", 0.4, "--cache-tokens", 4096) as server:
        yield server


def prompt_of(seed):
    return random.Random(seed).choices(range(5, 250), k=200)


def streamed(server, prompt, after_first=lambda: None):
    stream = server.client.completions.create(
        model=server.model, prompt=prompt, temperature=0, max_tokens=TOKENS, stream=True,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )  # fmt: skip
    tokens = list(next(stream).choices[0].token_ids)
    after_first()
    return tokens + [token for chunk in stream for token in chunk.choices[0].token_ids]


def test_a_long_prompt_crosses_from_one_split_to_the_other_and_its_next_turn_stays(server, checkpoint):
    groups = wait_for(lambda: server.ready(2))
    assert [(group["role"], len(group["ranks"])) for group in groups] == [("decode", 1), ("prefill", 2)]
    assert "prefill groups: 1, ranks: 2 in 2 stages" in server.log
    reply = streamed(server, prompt_of(0))
    assert reply == tiny.greedy(tiny.oracle(checkpoint("v3")), prompt_of(0), TOKENS)
    _, body = server.request("/v1/completions", {"prompt": prompt_of(0) + reply, "max_tokens": 2})
    assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == 496
    status = subprocess.run([COMMAND, "status", server.url], capture_output=True, text=True, check=True)
    assert "has handed over 1 sequences, 0 of them without" in " ".join(status.stdout.split())
    assert server.group(1)["prefill_tokens"] == 200 and server.group(0)["prefill_tokens"] < 200


@pytest.mark.parametrize("victim", ["prefill", "decode", "router"])
def test_a_stream_outlives_either_side_and_the_router(server, checkpoint, victim):
    decode, prefill = wait_for(lambda: server.standby() and server.ready(2))
    pids = {"decode": decode["ranks"][0]["pid"], "prefill": prefill["ranks"][1]["pid"]}
    pids["router"] = server.request("/v1/cluster")[1]["router"]["pid"]
    prompt = prompt_of(victim)
    reply = streamed(server, prompt, psutil.Process(pids[victim]).kill)
    assert reply == tiny.greedy(tiny.oracle(checkpoint("v3")), prompt, TOKENS)
    assert [group["role"] for group in wait_for(lambda: server.ready(2))] == ["decode", "prefill"]
