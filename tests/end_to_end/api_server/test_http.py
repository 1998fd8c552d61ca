"""What depends on Serve's proxy. tests/cluster/api/test_http.py has the rest."""

import contextlib
import http.client
import json
import shutil
import subprocess

import pytest
import websockets
from servers import COMMAND
from websockets.sync.client import connect

from latentserve.cluster import sdk

ORIGIN = "https://app.example"
COMPLETION = {"prompt": [5, 6, 7], "max_tokens": 2, "ignore_eos": True}


@pytest.fixture
def ask(server):
    """Over one connection. Returns the reply and its body."""

    def request(method, path, body=None, **headers):
        connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {server.key}"} | headers)
        reply = connection.getresponse()
        return reply, reply.read()

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)) as connection:
        yield request


@pytest.mark.skipif(not shutil.which("curl"), reason="There is no curl here.")
@pytest.mark.parametrize("header", ["Expect:", "Expect: 100-continue", "Transfer-Encoding: chunked"])
def test_curl_offers_http2_and_is_served_twice_over_one_connection(server, header):
    url = f"{server.url}/v1/completions"
    command = ["curl", "-sS", "--http2", "--noproxy", "*", "--expect100-timeout", "120", "--oauth2-bearer", server.key]
    command += ["-H", header, "--data-binary", "@-", "-w", r"\n%{http_version} %{num_connects}\n", url, url]
    body = " " * (2 << 20) + json.dumps(COMPLETION)
    lines = subprocess.run(command, input=body, capture_output=True, text=True, timeout=60).stdout.splitlines()
    assert [json.loads(line)["usage"]["prompt_tokens"] for line in lines[::2]] == [3, 3]
    assert lines[1::2] == ["1.1 1", "1.1 0"]


def test_a_websocket_gets_the_status_that_turns_codex_to_http(server):
    with pytest.raises(websockets.InvalidStatus) as caught:
        connect(f"ws://127.0.0.1:{server.port}/v1/responses", proxy=None)
    assert caught.value.response.status_code == 426
    assert "plain HTTP" in json.loads(caught.value.response.body)["error"]["message"]


def test_head_leaves_the_connection_and_the_next_answer_whole(ask):
    for path in ("/health", "/", "/llm/v1/models"):
        head, _ = ask("HEAD", path)
        _, body = ask("GET", path)
        assert (head.status, int(head.headers["content-length"])) == (200, len(body)) and json.loads(body)


def test_head_on_a_stream_ends_with_its_headers(ask):
    _, body = ask("POST", "/v1/responses", {"input": "a", "background": True, "stream": True, "max_output_tokens": 16})
    name = json.loads(body.split(b"data: ")[1].splitlines()[0])["response"]["id"]
    head, _ = ask("HEAD", f"/v1/responses/{name}?stream=true")
    assert head.headers["content-type"].startswith("text/event-stream")
    assert ask("GET", "/v1/models")[0].status == 200


@pytest.mark.parametrize("origin", [ORIGIN, "http://localhost:3000"])
def test_a_relayed_stream_and_health_carry_the_pages_origin(ask, origin):
    stream, events = ask("POST", "/completions", COMPLETION | {"stream": True}, Origin=origin)
    health, _ = ask("GET", "/health", Origin=origin)
    assert events.endswith(b"data: [DONE]\n\n") and stream.headers["x-request-id"]
    assert [reply.headers["access-control-allow-origin"] for reply in (stream, health)] == [origin] * 2


def test_our_command_and_sdk_work_under_the_root_path(server):
    command = [COMMAND, "status", f"{server.url}/llm", "--api-key", server.key]
    assert "ready" in subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    context = sdk.connect(f"{server.url}/llm/v1", server.key)
    tokens = list(range(10, 50))
    assert context.create_request(tokens).generate({"max_tokens": 2, "ignore_eos": True}).output_tokens == 2
    assert context.retrieve(tokens).shape[2] == 32
