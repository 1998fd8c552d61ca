"""Two ranks that share a cache of 256 tokens and a context of 1,024."""

import contextlib
import http.client
import ipaddress
import json
import random
import re
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import tiny
from servers import alive, wait_for

HELLO = [{"role": "user", "content": "Hello"}]


def test_32_streams_that_preempt_each_other_give_the_text_each_gives_alone(server):
    def stream(number):
        chunks = server.client.completions.create(
            model=server.model, prompt=random.Random(number).choices(range(tiny.VOCABULARY), k=3 + number),
            temperature=number % 2, seed=number, max_tokens=35, stream=True, extra_body={"ignore_eos": True},
        )  # fmt: skip
        return "".join(chunk.choices[0].text for chunk in chunks)

    alone, before = list(map(stream, range(32))), server.group()["preemptions"]
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(stream, range(32))) == alone
    assert server.group()["preemptions"] > before
    assert len(set(alone)) == 32


def test_without_max_tokens_a_reply_fills_the_cache_and_ends_with_length(server):
    before = server.group()["preemptions"]
    choice = server.complete([7] * 200, ignore_eos=True)
    assert (len(choice["token_ids"]), choice["finish_reason"], server.group()["preemptions"]) == (56, "length", before)


@pytest.mark.parametrize("stream", [True, False])
def test_clients_that_disconnect_free_their_pages(server, stream):
    connections = [http.client.HTTPConnection("127.0.0.1", server.port) for _ in range(100)]
    for number, connection in enumerate(connections):
        body = {"prompt": [number] * 5, "ignore_eos": True, "stream": stream}
        connection.request("POST", "/v1/completions", json.dumps(body), {"Authorization": f"Bearer {server.key}"})
    wait_for(lambda: server.group()["waiting"] > 60)
    for connection in connections:
        connection.close()
    # Left to run, they would take some 20,000 steps, and preempt each other throughout.
    before = server.group()["preemptions"]
    wait_for(server.idle)
    assert server.group()["preemptions"] - before < 40


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("completions", b'{"prompt": "a"', 400, "Invalid JSON"),
        ("completions", b"\xff\xfe", 400, "Invalid JSON"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        ("completions", b"[" * 100_000, 400, "Invalid JSON"),
        ("completions", b'{"prompt": "a", "temperature": NaN}', 400, "Invalid JSON"),
        ("completions", {}, 400, "prompt: Field required"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": [1.5]}, 400, "token IDs"),
        ("completions", {"prompt": [300]}, 400, "token ID 300"),
        ("completions", {"prompt": [-1]}, 400, "token ID -1"),
        ("completions", {"prompt": [2**70]}, 400, "outside the vocabulary"),
        ("completions", {"prompt": [5] * 500}, 400, "raise the server's --cache-tokens"),
        ("completions", {"prompt": [5] * 2000}, 400, "length is 1024 tokens. However, your prompt has 2000"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": "a", "top_p": 1.5}, 400, "top_p"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "'other' does not exist"),
        ("chat/completions", {"messages": {}}, 400, "messages"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": HELLO, "max_tokens": 0}, 400, "max_tokens"),
        ("completions", None, 405, "Method Not Allowed"),
        ("embeddings", {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_openai_error_that_names_the_cause(server, path, body, status, words):
    found, reply = server.request(f"/v1/{path}", body)
    assert (found, set(reply["error"])) == (status, {"message", "type", "param", "code"})
    assert words in reply["error"]["message"]


def test_nulls_unknown_fields_and_a_byte_order_mark_change_nothing(server):
    clean = {"messages": HELLO, "seed": 1, "max_tokens": 9}
    nulls = dict.fromkeys(["temperature", "top_p", "stop", "stream", "stream_options", "ignore_eos", "model"])
    messy = b"\xef\xbb\xbf" + json.dumps(clean | nulls | {"novel": 1}, indent=1).replace("\n", "\r\n").encode()
    replies = [server.request("/v1/chat/completions", body)[1]["choices"] for body in (clean, messy)]
    assert replies[0] == replies[1]


def test_a_tiny_temperature_is_greedy(server, checkpoint):
    expected = tiny.greedy(tiny.oracle(checkpoint("v3")), [9, 8, 7], 10)
    assert server.complete([9, 8, 7], temperature=0.00005, max_tokens=10, ignore_eos=True)["token_ids"] == expected


def test_with_retention_a_stored_object_goes_once_it_is_old(server):
    path = f"/v1/conversations/{server.client.conversations.create().id}"
    assert wait_for(lambda: server.request(path)[0] == 404)


def test_the_cluster_describes_its_real_processes(server):
    cluster, pids = server.request("/v1/cluster")[1], {process.pid for process in server.processes}
    [group] = cluster["groups"]
    assert (group["state"], group["restarts"], group["kernels"], group["cache_tokens_total"]) == (
        "ready",
        0,
        "cpu",
        256,
    )
    assert len({cluster["router"]["pid"], *(rank["pid"] for rank in group["ranks"])} & pids) == 3
    assert server.request("/health")[0] == 200
    assert "kernels: cpu" in server.log


def test_only_the_ranks_and_one_spare_load_torch_and_the_ranks_started_before_the_router(server):
    cluster = server.request("/v1/cluster")[1]
    ranks = [psutil.Process(rank["pid"]) for rank in cluster["groups"][0]["ranks"]]
    [spare] = wait_for(lambda: server.named("latentserve: spare"), 300)
    with_torch = set()
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            with_torch |= {process for mapped in process.memory_maps() if "libtorch" in mapped.path}
    assert with_torch == {*ranks, spare}
    assert all(rank.create_time() < psutil.Process(cluster["router"]["pid"]).create_time() for rank in ranks)


def test_each_actor_is_forked_and_imports_only_the_large_libraries_that_it_needs(server):
    large = {"torch", "transformers", "tokenizers", "llguidance", "sqlalchemy", "gguf", "triton", "pandas", "pyarrow"}
    needs = {
        "RankActor": {"torch", "tokenizers", "llguidance"},
        ":Ingress": {"transformers", "tokenizers", "llguidance", "sqlalchemy"},
        ":Router": set(),
        "ProxyActor": set(),
        "ServeController": set(),
    }
    wait_for(server.standby)
    modules = server.ask_actors("list(sys.modules)")
    [fork_server] = server.named("fork server")
    for title, needed in needs.items():
        assert {process.parent() for process in server.named(title)} == {fork_server}
        assert {name for process in server.named(title) for name in modules[process.pid]} & large <= needed, title


def test_ray_status_reports_without_the_dashboard(server):
    address, environment = server.ray
    line = [Path(sys.executable).with_name("ray"), "status", "--address", address]
    assert "Resources" in subprocess.check_output(line, env=environment, text=True, timeout=120)


@pytest.mark.slow
def test_plan_measures_the_nodes_of_a_ray(server, checkpoint):
    address, environment = server.ray
    line = [Path(sys.executable).with_name("latentserve"), "plan", checkpoint("v3"), "--address", address]
    printed = subprocess.check_output(line, env=environment, text=True, timeout=120)
    assert re.search(r"node 1 +\d+ cores; .* GiB free", printed) and "decode limit" in printed


def test_the_dashboard_starts_at_its_first_visit_and_shows_what_came_before(server):
    assert not server.named("ray-dashboard")
    token = Path(re.search(r"Ray's token is in ([^\s;]+)", server.log)[1]).read_text()
    url = re.search(r"Ray dashboard: (\S+)", server.log)[1]

    def page(path):
        request = urllib.request.Request(f"{url}/{path}", headers={"Authorization": f"Bearer {token}"})
        with urllib.request.urlopen(request, timeout=120) as reply:
            return json.load(reply)

    assert page("api/serve/applications/")["applications"]["latentserve"]["status"] == "RUNNING"
    ranks = {rank["pid"] for rank in server.group()["ranks"]}
    wait_for(lambda: ranks <= {actor["pid"] for actor in page("logical/actors")["data"]["actors"].values()})
    wait_for(lambda: "raylet" in str(page("nodes?view=summary")["data"]["summary"][0].get("cmdline")))


def test_rays_private_names_gave_the_dashboard_the_metrics_port_and_one_leader(server):
    listening = {
        each.laddr.port for process in server.processes if alive(process) for each in process.net_connections()
    }
    printed = [int(re.search(rf"{name}: http://127.0.0.1:(\d+)", server.log)[1]) for name in ("dashboard", "metrics")]
    assert set(printed) <= listening
    routers = {process.pid for process in server.named(":Router")}
    assert routers == {wait_for(server.standby), server.request("/v1/cluster")[1]["router"]["pid"]}


def test_every_socket_is_on_loopback(server):
    hosts = set()
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections("tcp"):
                hosts |= {end.ip.removeprefix("::ffff:") for end in (connection.laddr, connection.raddr) if end}
    assert hosts and all(ipaddress.ip_address(host).is_loopback for host in hosts), hosts


def test_a_group_idle_for_longer_than_the_collective_deadline_serves_with_no_restart(server):
    wait_for(server.idle)
    time.sleep(9)
    assert server.complete("a", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
    assert (server.group()["restarts"], server.group()["collectives"]) == (0, "shared memory")
    assert server.group()["all_reduce_ms"] > 0
