"""Several models behind one port, a size that follows the queue, and a change of weights under load."""

import contextlib
import functools
import re
import shutil
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import tiny
from safetensors.torch import load_file, save_file
from servers import wait_for
from team import PLAIN_KEYS, SECRET

pytestmark = pytest.mark.slow
PROMPT = [5, 6, 7, 8, 9]
GREEDY = {"prompt": PROMPT, "temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def greedy(checkpoint):
    return functools.cache(lambda name: tiny.greedy(tiny.oracle(checkpoint(name)), PROMPT, 24))


def tokens(server, model, count=24):
    return server.complete(model=model, max_tokens=count, **GREEDY)["token_ids"]


@pytest.fixture(scope="module")
def replacement(checkpoint, tmp_path_factory):
    """The folder that `first` is served from in the end."""
    return shutil.copytree(checkpoint("kimi"), tmp_path_factory.mktemp("replacement") / "model")


def whole_stream(server):
    fields = {"ignore_eos": True, "return_token_ids": True}
    stream = server.client.completions.create(
        model="first", prompt=PROMPT, temperature=0, max_tokens=1500, stream=True, extra_body=fields
    )
    return [token for chunk in stream for token in chunk.choices[0].token_ids]


@contextlib.contextmanager
def traffic(request, clients):
    """Yields a list that fills with what each request returned. The first failure is raised at the end."""

    def repeat():
        while not done.wait(0.3):
            results.append(request())

    done, results = threading.Event(), []
    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(repeat) for _ in range(clients)]
        try:
            yield results
        finally:
            done.set()
    for future in futures:
        future.result()


def test_each_name_reaches_its_model_and_no_name_the_first(server, greedy):
    assert [model.id for model in server.strict.models.list()] == ["first", "also-first", "second"]
    assert tokens(server, "first") == tokens(server, "also-first") == tokens(server, None) == greedy("v3")
    with pytest.raises(openai.NotFoundError, match="'first', 'also-first', 'second'"):
        server.client.completions.create(model="third", prompt="a")


def test_a_model_with_no_groups_wakes_for_a_request_grows_with_its_queue_and_goes_back_to_none(server, greedy):
    def sizes():
        return [line["after"] for line in server.lines if line.get("event") == "scaling" and line["model"] == "second"]

    assert server.groups_of("second") == []
    with traffic(lambda: tokens(server, "second", 400)[:24], clients=12) as replies:
        wait_for(lambda: [group["state"] for group in server.groups_of("second")] == ["ready"] * 2, 180, pause=0.5)
        wait_for(lambda: all(group["running"] for group in server.groups_of("second")))
    assert replies and all(reply == greedy("v2") for reply in replies)
    server.wait_until_asleep()
    wait_for(lambda: sizes()[-1] == 0)
    assert sizes() in ([1, 2, 0], [1, 2, 1, 0])
    assert len(server.groups_of("first")) == 1


def test_a_resize_names_its_model_and_keeps_within_its_range(server):
    def refusal(body):
        status, answer = server.request("/v1/cluster", body, "PUT")
        return status == 400 and answer["error"]["message"]

    assert "'first', 'second'" in refusal({"groups": 2})
    assert "--max-groups 2" in refusal({"groups": 3, "model": "second"})
    assert "hold 3" in refusal({"groups": 4, "model": "first"})


def test_settings_that_cannot_start_leave_the_old_group_serving_and_the_command_says_why(server, greedy):
    [before] = server.groups_of("first")
    with traffic(lambda: tokens(server, "first"), clients=1) as replies:
        command = server.apply(server.first | {"cache-tokens": 10**12}, server.second)
        _, said = command.communicate(timeout=240)
        wait_for(lambda: len(server.request("/v1/cluster")[1]["models"]) == 2)
    assert command.returncode == 1 and "old groups go on serving" in said and "lower --cache-tokens" in said
    assert replies and all(reply == greedy("v3") for reply in replies)
    assert [group["ranks"] for group in server.groups_of("first")] == [before["ranks"]]


def test_other_weights_take_over_with_no_request_refused_and_a_stream_ends_on_the_old(server, replacement, greedy):
    """It comes late, since it leaves `first` with other weights."""
    old = whole_stream(server)
    with traffic(lambda: whole_stream(server), clients=2) as streams:
        command = server.apply(server.first | {"model": str(replacement)}, server.second)
        _, said = command.communicate(timeout=240)
    new = whole_stream(server)
    assert command.returncode == 0, said
    assert (old[:24], new[:24]) == (greedy("v3"), greedy("kimi"))
    assert old in streams and all(stream in (old, new) for stream in streams)
    assert [model["state"] for model in server.request("/v1/cluster")[1]["models"]] == ["serving"] * 2
    assert len(server.groups_of("first")) == 1


def test_weights_replaced_on_disk_reach_no_request_until_the_model_is_served_again(server, replacement):
    old = whole_stream(server)
    for shard in list(replacement.rglob("*.safetensors")):  # The oracle reads a plain copy in a subfolder.
        if "model.norm.weight" in (weights := load_file(shard)):
            weights["model.norm.weight"] = -weights["model.norm.weight"]
            save_file(weights, replacement / "next", {"format": "pt"})
            (replacement / "next").rename(shard)
    with traffic(lambda: whole_stream(server), clients=8) as streams:
        assert server.request("/v1/cluster", {"groups": 2, "model": "first"}, "PUT")[0] == 200
        wait_for(lambda: [group["state"] for group in server.groups_of("first")] == ["ready", "held"], 240)
    assert streams and all(stream == old for stream in streams)
    command = server.apply(server.first | {"model": str(replacement)}, server.second)
    _, said = command.communicate(timeout=240)
    assert command.returncode == 0, said
    assert tokens(server, "first") == tiny.greedy(tiny.oracle(replacement), PROMPT, 24) != old[:24]


def test_no_secret_is_in_a_command_line_the_dashboard_or_a_log(server):
    """The server was given its secrets in a file, and the commands above were given them as flags."""
    shown = {"the log": server.log}
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            shown[f"process {process.pid}"] = " ".join(process.cmdline())
    [raylet] = server.named("raylet/raylet")
    token = Path(raylet.environ()["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
    dashboard = re.search(r"Ray dashboard: (http://127\.0\.0\.1:\d+)", server.log)[1]
    states = [f"api/v0/{kind}?detail=1&limit=1000" for kind in ("jobs", "actors", "tasks", "runtime_envs", "workers")]
    for page in ["api/jobs/", "api/serve/applications/", "logical/actors", "nodes?view=summary", *states]:
        request = urllib.request.Request(f"{dashboard}/{page}", headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request, timeout=60) as reply:
            shown[page] = reply.read().decode()
    logs = Path(re.search(r"--log_dir=(\S+)", " ".join(raylet.cmdline()))[1])
    shown |= {path: path.read_text(errors="replace") for path in logs.rglob("*") if path.is_file()}
    assert "serve --config" in shown["api/jobs/"] and logs / "gcs_server.out" in shown
    assert [place for place, text in shown.items() if any(secret in text for secret in (SECRET, *PLAIN_KEYS))] == []
