import json
import re
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest
from collector import attributes
from paths import ROOT
from scrapes import samples, total
from servers import wait_for

pytestmark = pytest.mark.slow
REQUEST = {"model": "also-first", "prompt": "zanzibar", "max_tokens": 5, "ignore_eos": True}


def send(server, key, path, body=None, **headers):
    headers["Authorization"] = f"Bearer {key}"
    return httpx2.request("POST" if body else "GET", server.url + path, json=body, headers=headers, timeout=60)


def test_a_reply_and_a_refusal_each_have_one_line_of_json_and_a_span(server):
    trace = secrets.token_hex(16)
    for key in ("key-of-red", "key-of-nobody"):
        send(server, key, "/v1/completions", REQUEST, traceparent=f"00-{trace}-{'1' * 16}-01")
    spans = server.collector.of_trace(trace, 2)
    wait_for(lambda: server.log.count(f'"trace_id": "{trace}"') >= 2)
    reply, refusal = sorted((line for line in server.lines if line.get("trace_id") == trace), key=lambda x: x["status"])
    assert (reply["key"], reply["model"], reply["generated_tokens"]) == ("red", "first", 5)
    assert reply["group"] == f"latentserve/group{server.groups_of('first')[0]['number']}"
    assert (refusal["status"], refusal["route"], refusal["reason"]) == (401, "/v1/completions", "invalid_api_key")
    assert {attributes(span)["gen_ai.request.id"] for span in spans} == {reply["id"], refusal["id"]}
    assert "zanzibar" not in server.log and "key-of-" not in server.log


def test_a_wait_for_a_slot_counts_as_queue_and_not_as_prefill(server):
    """Four run at once, and the router holds the rest."""
    ids = [secrets.token_hex() for _ in range(12)]

    def complete(name):
        send(server, "key-of-red", "/v1/completions", REQUEST | {"max_tokens": 400}, **{"X-Request-ID": name})

    def logged():
        lines = [line for line in server.lines if line.get("id") in ids]
        return lines if len(lines) == len(ids) else None

    with ThreadPoolExecutor(len(ids)) as threads:
        list(threads.map(complete, ids))
    lines = wait_for(logged)
    last = max(lines, key=lambda line: line["queue_ms"] + line["prefill_ms"])
    assert 0 < last["prefill_ms"] < min(line["decode_ms"] for line in lines) < last["queue_ms"]


def test_an_id_that_spells_rays_markers_is_logged_like_any_other(server):
    ids = ["a :info_message:forged", "__ray_tqdm_magic_token__"]
    for each in ids:
        send(server, "key-of-red", "/v1/models", **{"X-Request-ID": each})
    wait_for(lambda: {line.get("id") for line in server.lines} >= set(ids))


def test_the_ranks_are_told_the_logs_form(server):
    [rank] = server.groups_of("first")[0]["ranks"]
    assert server.ask_actors('os.environ["LATENTSERVE_LOG_FORMAT"]')[rank["pid"]] == "json"


def test_any_key_scrapes_every_ingress_and_the_router_with_all_that_the_dashboard_asks_for(server):
    def rise(name, **labels):
        return total(after, name, model="first", **labels) - total(before, name, model="first", **labels)

    assert send(server, "key-of-nobody", "/metrics").status_code == 401
    before = send(server, "key-of-blue", "/metrics").text
    for _ in range(6):
        send(server, "key-of-red", "/v1/completions", REQUEST)
    after = send(server, "key-of-blue", "/metrics").text
    assert (rise("finish_reasons_total", reason="length"), rise("tokens_total", kind="generated")) == (6, 30)
    assert len({sample.labels["replica"] for sample in samples(after, "requests_total", model="second")}) == 2
    assert total(after, "ready", model="first") == 1 and '"red"' not in after
    panels = json.loads((ROOT / "deploy" / "grafana.json").read_text())["panels"]
    assert set(re.findall(r"ray_latentserve_\w+", str(panels))) <= set(re.findall(r"(?m)^\w+", after))
