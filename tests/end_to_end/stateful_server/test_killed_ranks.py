"""A hybrid and DeepSeek V4 on one real server. Their sequences have state beside their pages."""

import json
import random

import psutil
import pytest
from engines import generate, open_rank
from servers import Server, wait_for

from latentserve.workers.protocol.messages import Key, Sampling, Submit

pytestmark = pytest.mark.slow
MODELS = ["glm5-next", "v4"]
PROMPT, TOKENS = 200, 120


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    models = [{"model": str(checkpoint(name)), "served-model-name": name} for name in MODELS]
    settings = tmp_path_factory.mktemp("stateful") / "settings.yaml"
    settings.write_text(json.dumps({"models": models}))
    with Server("--config", settings, "--rank-cpus", 0.2, "--cache-tokens", 1024, "--speculate", "off") as server:
        yield server


def ready_groups(server, model, count):
    groups = [group for group in server.request("/v1/cluster")[1]["groups"] if group["model"] == model]
    return [group["state"] for group in groups] == ["ready"] * count and groups


def held_bytes(server):
    return sum(cache["held_bytes"] for cache in server.request("/v1/cluster")[1]["caches"])


@pytest.mark.parametrize(("model", "groups"), [("glm5-next", 1), ("v4", 2)])
def test_a_seeded_reply_goes_on_unchanged_from_the_host_cache_after_its_rank_is_killed(
    server, checkpoint, model, groups
):
    prompt = random.Random(groups).choices(range(3, 200), k=PROMPT)
    [expected] = generate(open_rank(checkpoint(model)).engine, [Submit(Key("a", 0, 0), prompt, Sampling(7, TOKENS))])
    assert server.request("/v1/cluster", {"groups": groups, "model": model}, "PUT")[0] == 200
    wait_for(lambda: ready_groups(server, model, groups), 120)
    held = held_bytes(server)
    server.complete(prompt, model=model, max_tokens=1)  # A tiny model could finish before its first pages are written.
    wait_for(lambda: held_bytes(server) > held)
    fields = {"ignore_eos": True, "return_token_ids": True}
    ask = {"model": model, "prompt": prompt, "seed": 7, "max_tokens": TOKENS, "stream": True}
    stream, tokens = server.client.completions.create(**ask, extra_body=fields), []
    while len(tokens) < 24:
        tokens += next(stream).choices[0].token_ids
    [busy] = [group for group in ready_groups(server, model, groups) if group["running"]]
    psutil.Process(busy["ranks"][0]["pid"]).kill()
    assert tokens + [token for chunk in stream for token in chunk.choices[0].token_ids] == expected
    after = wait_for(lambda: ready_groups(server, model, groups), 120)
    assert sum(group["host_hit_tokens"] for group in after) >= PROMPT - 32
