"""One server, harmed in one way after another. The last test stops it."""

import http.client
import json
import re
import signal
import subprocess
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import psutil
import pytest
import resets
import torch
from engines import generate, open_rank
from paths import ROOT
from servers import COMMAND, alive, wait_for

from latentserve.cluster.sdk import connect
from latentserve.cluster.serve.relay.ingress import GRACE_SECONDS
from latentserve.workers.protocol.messages import Key, Sampling, Submit

pytestmark = pytest.mark.slow
LIST = {"type": "array", "items": {"enum": ["left", "right"]}, "minItems": 30}
KINDS = [{"temperature": 0}, {"top_p": 0.9, "frequency_penalty": 0.5}, {"n": 2}, {"guided_json": LIST}]
STREAMS = 16


def texts(server, harm=lambda: None):
    """16 streams, and `harm` while all of them are under way."""
    under_way = threading.Semaphore(0)

    def stream(number):
        fields = KINDS[number % 4] | {"ignore_eos": True, "return_token_ids": True}
        ask = {"model": server.model, "prompt": [5 + number] * 3, "seed": number, "max_tokens": 160, "stream": True}
        found = [["", []], ["", []]]
        for count, chunk in enumerate(server.client.completions.create(**ask, extra_body=fields)):
            found[chunk.choices[0].index][0] += chunk.choices[0].text
            found[chunk.choices[0].index][1] += chunk.choices[0].token_ids
            if count == 2:
                under_way.release()
        return found

    with ThreadPoolExecutor(STREAMS) as pool:
        streams = [pool.submit(stream, number) for number in range(STREAMS)]
        assert all(under_way.acquire(timeout=60) for _ in streams)
        assert sum(each.done() for each in streams) < STREAMS / 2
        harm()
        return [each.result() for each in streams]


@pytest.fixture(scope="module")
def undisturbed(server):
    return texts(server)


def ranks_of(group):
    return [psutil.Process(rank["pid"]) for rank in group["ranks"]]


def latentserve(server, *arguments):
    command = [COMMAND, *map(str, arguments), server.url, "--api-key", server.key]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def open_stream(server, **fields):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    body = json.dumps({"prompt": "a", "ignore_eos": True, "stream": True} | fields)
    connection.request("POST", "/v1/completions", body, {"Authorization": f"Bearer {server.key}"})
    return connection.getresponse()


def test_the_streams_were_drafted_and_are_those_of_an_engine_without_drafts(server, undisturbed, predicting):
    plain = open_rank(predicting("v3")).engine
    for number, fields in enumerate(KINDS[:2]):
        submit = Submit(Key("plain", 0, 0), [5 + number] * 3, Sampling(number, 160, **fields))
        assert generate(plain, [submit]) == [undisturbed[number][0][1]]
    group = server.group()
    assert group["speculate"] == "mtp" and 0 < group["accepted_tokens"] < group["drafted_tokens"]


@pytest.mark.parametrize(("rank", "harm"), [(0, "SIGKILL"), (1, "SIGKILL"), (1, "SIGSTOP")])
def test_streams_go_on_unchanged_after_a_rank_is_lost(server, undisturbed, rank, harm):
    before = server.group()
    ranks = ranks_of(before)
    assert texts(server, lambda: ranks[rank].send_signal(signal.Signals[harm])) == undisturbed
    assert server.group()["restarts"] == before["restarts"] + 1
    wait_for(lambda: server.idle() and not any(map(alive, ranks)))


def test_a_stream_restores_its_edited_cache_when_a_rank_dies_under_it(server):
    context, fields = connect(server.url, server.key), {"temperature": 0, "max_tokens": 400, "ignore_eos": True}
    streams, rank = [context.create_request([]) for _ in range(2)], ranks_of(server.group())[1]
    for stream in streams:
        stream.update_kv(torch.linspace(-2, 2, 3 * 21 * 48).sin().view(1, 3, 21, 48), range(21))
    streams[0].generate(fields)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(streams[1].generate, fields)
        wait_for(streams[1].decoded_tokens)
        rank.kill()
        assert max(running.result().tpot) > 1
    assert streams[1].output_tokens() == streams[0].output_tokens()


def test_streams_go_on_unchanged_after_every_connection_is_reset_and_nothing_restarts(server, undisturbed):
    if not resets.allowed(server.process.pid):
        pytest.skip("This machine does not let a process borrow its children's sockets.")
    wait_for(server.standby)
    before = server.request("/v1/cluster")[1]
    counts = {}
    assert texts(server, lambda: counts.update(resets.reset_all(server))) == undisturbed
    assert min(counts.values()) > 0, counts
    after = server.request("/v1/cluster")[1]
    assert after["router"]["pid"] == before["router"]["pid"]
    assert ranks_of(after["groups"][0]) == ranks_of(before["groups"][0])
    wait_for(server.idle)


def test_streams_go_on_unchanged_after_a_reset_between_ranks(server, undisturbed):
    if not resets.allowed(server.process.pid):
        pytest.skip("This machine does not let a process borrow its children's sockets.")
    before = server.group()
    leader, follower = ranks_of(before)[:2]
    assert texts(server, lambda: resets.reset(follower.pid, leader.pid, status="ESTABLISHED")) == undisturbed
    assert server.group()["restarts"] == before["restarts"] + 1
    wait_for(server.idle)


@pytest.mark.parametrize("harm", ["SIGKILL", "SIGSTOP"])
def test_streams_go_on_unchanged_after_the_router_is_lost_and_no_weights_reload(server, undisturbed, harm):
    standby = wait_for(server.standby)
    before = server.request("/v1/cluster")[1]
    router = psutil.Process(before["router"]["pid"])
    assert texts(server, lambda: router.send_signal(signal.Signals[harm])) == undisturbed
    assert server.request("/v1/cluster")[1]["router"]["pid"] == standby
    assert ranks_of(server.group()) == ranks_of(before["groups"][0])
    wait_for(lambda: server.idle() and not alive(router))


def test_a_second_group_shares_the_load_and_hands_its_requests_over_when_it_leaves(server, undisturbed):
    assert "hold" in latentserve(server, "scale", 999).stderr
    assert latentserve(server, "scale", 2).returncode == 0
    second = ranks_of(wait_for(lambda: server.ready(2), 120)[1])
    assert all(str(rank.pid) in latentserve(server, "status").stdout for rank in second[:1])

    def leave():
        assert all(group["running"] >= 4 for group in server.request("/v1/cluster")[1]["groups"])
        assert server.request("/v1/cluster", {"groups": 1}, "PUT")[0] == 200

    assert texts(server, leave) == undisturbed
    wait_for(lambda: server.idle() and not any(map(alive, second)))


def test_past_max_waiting_a_request_is_told_to_come_back(server):
    with open_stream(server, n=24 + 8), open_stream(server) as refused:
        assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    wait_for(server.idle)
    assert server.complete("a", max_tokens=1)["finish_reason"]


def test_a_reader_that_falls_far_behind_is_cut_off_and_stalls_nobody(server):
    with open_stream(server, n=20, logprobs=20, max_tokens=700, echo=True, prompt="a" * 1800) as unread:
        assert server.complete("a", max_tokens=5, ignore_eos=True)["finish_reason"] == "length"
        wait_for(server.idle, 120)
        time.sleep(2 * GRACE_SECONDS)
        body = unread.read()
    assert b'"slow_reader"' in body[-200:] and len(body) < 32 << 20


def test_the_key_guards_all_but_health_and_is_in_no_log(server):
    for path in ("/v1/models", "/v1/cluster", "/openapi.json", "/nowhere"):
        assert (
            server.request(path, headers={})[0] == server.request(path, headers={"Authorization": "Bearer é"})[0] == 401
        )
    assert server.request("/health", headers={})[0] == 200
    [raylet] = server.named("raylet/raylet")
    logs = Path(next(word for word in raylet.cmdline() if word.startswith("--log_dir=")).partition("=")[2])
    files = [server.log_path, *filter(Path.is_file, logs.rglob("*"))]
    assert len(files) > 20 and [path for path in files if server.key.encode() in path.read_bytes()] == []


def test_every_query_of_the_grafana_dashboard_names_a_scraped_metric(server):
    dashboard = json.loads((ROOT / "deploy" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    names = [re.findall(r"ray_latentserve_\w+", query) for query in queries]
    token = (Path.home() / ".ray" / "auth_token").read_text().strip()
    scrape = urllib.request.Request(
        re.search(r"metrics: (\S+)", server.log)[1], None, {"Authorization": f"Bearer {token}"}
    )

    def scraped():
        with urllib.request.urlopen(scrape, timeout=30) as reply:
            return set(re.findall(r"^(\w+)\{", reply.read().decode(), re.MULTILINE))

    assert all(names)
    wait_for(lambda: scraped() >= {name for each in names for name in each})


def test_a_dead_ingress_has_its_requests_aborted_and_a_rank_that_hangs_while_idle_is_replaced(server):
    [ingress] = server.named(":Ingress")
    with open_stream(server, n=6) as stream:
        stream.readline()
        ingress.kill()

    def back():
        try:
            return server.idle()
        except (OSError, ValueError):  # The proxy's own errors are not JSON.
            return False

    wait_for(back)
    ranks = ranks_of(server.group())
    ranks[0].suspend()
    wait_for(lambda: server.request("/health")[0] == 503)
    with open_stream(server, max_tokens=3) as stream:
        loading = wait_for(lambda: [rank for rank in ranks_of(server.group()) if rank not in ranks])[0]
        loading.suspend()  # A quick machine would rebuild the group before a keep-alive was due.
        body = stream.readline()
        loading.resume()
        body += stream.read()
    assert body.startswith(b": keep-alive") and body.endswith(b"[DONE]\n\n") and b"error" not in body
    assert not any(map(alive, ranks))  # On a GPU, they would hold the memory that the new ranks need.


def test_sigterm_turns_new_requests_away_lets_short_streams_end_and_ends_long_ones_with_an_error(server):
    with open_stream(server, max_tokens=15) as short, open_stream(server, n=6) as long, ThreadPoolExecutor(1) as pool:
        stopped = pool.submit(server.stop)
        wait_for(lambda: server.request("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.client.completions.create(model=server.model, prompt="a")
        assert {server.request(path, headers={})[0] for path in ("/-/healthz", "/-/routes", "/", "/v1/health/")} == {
            503
        }
        assert b'"length"' in short.read() and b"shutting down" in long.read()[-300:]
        stopped.result()
