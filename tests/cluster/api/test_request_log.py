"""One line for every request, with nothing of its text."""

import asyncio
import contextlib
import json
import logging
import socket
import uuid

import pytest
from servers import wait_for

from latentserve.cluster.api.batches import routes as batch_routes
from latentserve.cluster.api.middleware.stack import Api
from latentserve.cluster.api.responses.turn import ResponseTurn
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import Caller, RequestContext
from latentserve.cluster.ingress.generation import Generator, Job
from latentserve.cluster.parameters import Parameters
from latentserve.workers.protocol.logs import LineFormatter
from latentserve.workers.protocol.messages import SHUTTING_DOWN

SECRET = "zanzibar"
CHAT = "/v1/chat/completions"
HELLO = {"model": "model", "messages": [{"role": "user", "content": SECRET}]}
LONG = "word " * 3000
TOOL = {"type": "function", "function": {"name": f"{SECRET} !"}}
# The route and what is sent to it; then the status and the reason that are logged.
REFUSALS = {
    "a wrong key": (CHAT, {"json": HELLO, "headers": {"Authorization": f"Bearer {SECRET}"}}, 401, "invalid_api_key"),
    "bad JSON": (CHAT, {"content": f'{{"{SECRET}'}, 400, "invalid_json"),
    "a bad field": (CHAT, {"json": HELLO | {"logit_bias": {SECRET: SECRET}}}, 400, "invalid_field"),
    "a bad tool": (CHAT, {"json": HELLO | {"tools": [TOOL], "tool_choice": SECRET}}, 400, "invalid_field"),
    "a bad regex": (CHAT, {"json": HELLO | {"guided_regex": f"({SECRET}"}}, 400, "invalid_request"),
    "another model": (CHAT, {"json": HELLO | {"model": SECRET}}, 404, "model_not_found"),
    "too large": (CHAT, {"content": b" " * (33 << 20)}, 413, "too_large"),
    "an encoding": (CHAT, {"json": HELLO, "headers": {"Content-Encoding": SECRET}}, 415, "unsupported_encoding"),
    "a wrong method": ("/v1/models", {}, 405, "method_not_allowed"),
    "no such object": ("/v1/responses/{response_id}/cancel", {}, 404, "not_found"),
}


@pytest.fixture
def scripted(scripted_with):
    return scripted_with(api_key="the-key")


class Lines:
    def __init__(self, caplog):
        self.caplog = caplog
        self.id = uuid.uuid4().hex

    def formatted(self, style):
        records = [record for record in self.caplog.records if record.name == "latentserve.requests"]
        return [LineFormatter("ingress", style).format(record) for record in records if self.id in record.fields["id"]]

    def wait(self, count=1):
        wait_for(lambda: len(self.formatted("json")) >= count, 20, pause=0.01)
        return [json.loads(line) for line in self.formatted("json")]

    def send(self, server, method, path, headers=(), **options):
        return server.http.request(method, path, headers={"X-Request-ID": self.id, **dict(headers)}, **options)


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "latentserve")
    yield (lines := Lines(caplog))
    assert SECRET not in "".join(lines.formatted("json") + lines.formatted("text"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_has_one_line_with_its_route_model_group_and_sizes(scripted, lines, stream):
    scripted.say(f"{SECRET}!")
    lines.send(scripted, "POST", f"/chat/completions/?q={SECRET}", json=HELLO | {"stream": stream})
    [line] = lines.wait()
    expected = {"level": "info", "method": "POST", "route": CHAT, "status": 200, "model": "model", "group": "group0"}
    assert line.items() >= (expected | {"outcome": "finished", "finish_reasons": ["stop"]}).items()
    assert line["prompt_tokens"] == len(scripted.submit.prompt) and "reason" not in line
    assert {"duration_ms", "queue_ms", "prefill_ms", "decode_ms"} <= line.keys()


@pytest.mark.parametrize("case", REFUSALS)
def test_a_refusal_has_one_line_with_a_reason_that_quotes_nothing(scripted, lines, case):
    route, options, status, reason = REFUSALS[case]
    assert lines.send(scripted, "POST", route.format(response_id=SECRET), **options).status_code == status
    [line] = lines.wait()
    assert (line["level"], line["status"], line["reason"]) == ("warning", status, reason)
    assert line["route"].split("{")[0] == route.split("{")[0]


def test_a_404_is_logged_with_its_path_but_not_its_query_or_a_method_that_is_not_ours(scripted, lines):
    lines.send(scripted, "PROPFIND", f"/api/em%0Abeddings?key={SECRET}")
    [line] = lines.wait()
    assert (line["method"], line.get("route"), line["status"]) == ("OTHER", None, 404)
    assert line["path"] == "/api/em%0Abeddings" and "OTHER /api/em%0Abeddings 404" in line["message"]


def test_a_bad_field_is_named_and_its_request_is_put_under_its_model(scripted, lines):
    lines.send(scripted, "POST", CHAT, json=HELLO | {"temperature": SECRET})
    [line] = lines.wait()
    assert line["detail"].startswith("temperature: ") and line["model"] == "model"


def test_a_refusal_that_names_no_model_is_put_under_the_one_that_it_went_to(scripted, lines):
    lines.send(scripted, "POST", "/v1/completions", json={"prompt": ""})
    [line] = lines.wait()
    assert (line["status"], line["model"]) == (400, "model")


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_that_fails_before_the_engine_says_why_once(scripted, lines, stream):
    assistant = scripted.client.beta.assistants.create(model="model")
    thread = {"messages": [{"role": "user", "content": f"{SECRET} " * 9000}]}
    body = {"assistant_id": assistant.id, "thread": thread, "stream": stream}
    assert lines.send(scripted, "POST", "/v1/threads/runs", json=body).status_code == 200
    [line] = wait_for(lambda: [line for line in lines.wait() if "reason" in line], 20, pause=0.01)
    assert (line["level"], line["reason"], line["model"]) == ("warning", "context_length_exceeded", "model")
    assert line["event"] == ("request" if stream else "failure")


@pytest.mark.parametrize(("mode", "event"), [("stream", "request"), ("background", "failure")])
def test_a_response_that_fails_outside_the_engine_says_why(scripted, lines, monkeypatch, mode, event):
    def add(turn, delta):
        if delta.finish:
            raise KeyError(SECRET)

    monkeypatch.setattr(ResponseTurn, "_add", add)
    scripted.say("word " * 300)
    assert lines.send(scripted, "POST", "/v1/responses", json={"input": SECRET, mode: True}).status_code == 200
    [line] = wait_for(lambda: [line for line in lines.wait() if "reason" in line], 20, pause=0.01)
    assert (line["event"], line["level"], line["detail"]) == (event, "error", "KeyError in test_request_log.add")


def test_a_background_response_that_the_engine_fails_says_why_once(scripted, lines):
    scripted.say(RuntimeError("No group came back."))
    response = lines.send(scripted, "POST", "/v1/responses", json={"input": SECRET, "background": True}).json()
    wait_for(lambda: scripted.client.responses.retrieve(response["id"]).status == "failed", pause=0.01)
    assert [line["detail"] for line in lines.wait() if "reason" in line] == ["No group came back."]


def test_a_joined_stream_that_breaks_off_says_why(scripted, lines):
    scripted.say(LONG)
    name = scripted.client.responses.create(input=SECRET, background=True).id
    headers = {"X-Request-ID": lines.id}
    with scripted.http.stream("GET", f"/v1/responses/{name}?stream=true", headers=headers) as joined:
        scripted.client.responses.delete(name)
        joined.read()
    [line] = lines.wait()
    assert (line["status"], line["reason"]) == (200, "not_found")


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/v1/responses"])
def test_a_stream_that_fails_after_its_200_says_why(scripted, lines, path):
    scripted.say(RuntimeError("No group came back."))
    body = {"model": "model", "input": SECRET} if "responses" in path else HELLO | {"max_tokens": 9}
    lines.send(scripted, "POST", path, json=body | {"stream": True})
    [line] = lines.wait()
    assert (line["status"], line["outcome"], line["reason"]) == (200, "failed", "unavailable")
    assert line["detail"] == "No group came back."


@pytest.mark.parametrize(("missing", "status"), [(0, 200), (5, 499)], ids=["during its reply", "during its body"])
def test_a_client_that_leaves_has_one_line(scripted, lines, missing, status):
    scripted.say(LONG)
    body = json.dumps(HELLO | {"stream": True})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nx-api-key: the-key\r\nX-Request-ID: {lines.id}\r\n"
    with socket.create_connection(scripted.socket.getsockname()) as client:
        client.sendall(f"{head}Content-Length: {len(body) + missing}\r\n\r\n{body}".encode())
        if not missing:
            client.recv(1)
    [line] = lines.wait()
    assert (line["level"], line["status"], line["reason"]) == ("info", status, "client_disconnected")


def test_a_client_that_hangs_up_on_a_whole_file_has_not_left_early(scripted, lines, monkeypatch):
    async def slow_to_end(store, name):
        yield b"{}\n"
        await asyncio.sleep(60)

    name = scripted.client.files.create(file=("in.jsonl", b"{}\n"), purpose="batch").id
    monkeypatch.setattr(batch_routes, "read_file", slow_to_end)
    headers = {"X-Request-ID": lines.id, "Connection": "close"}
    assert scripted.http.get(f"/v1/files/{name}/content", headers=headers).content == b"{}\n"
    [line] = lines.wait()
    assert (line["status"], line.get("reason")) == (200, None)


def test_a_bug_is_logged_by_its_type_and_place_without_its_message(scripted, lines, monkeypatch):
    def admit(tenant):
        raise KeyError(SECRET)

    monkeypatch.setattr(scripted.router, "admit", admit)
    lines.send(scripted, "POST", CHAT, {"Connection": "close"}, json=HELLO)
    [line] = lines.wait()
    assert (line["level"], line["status"], line["detail"]) == ("error", 500, "KeyError in test_request_log.admit")


def test_generation_that_outlives_its_request_has_a_line_of_its_own(scripted, lines):
    scripted.say(LONG)
    response = lines.send(scripted, "POST", "/v1/responses", json={"input": SECRET, "background": True}).json()
    lines.wait()
    scripted.client.responses.cancel(response["id"])
    request, generation = lines.wait(2)
    assert (request["event"], request["status"], request.get("outcome")) == ("request", 200, None)
    assert (generation["event"], generation["outcome"], generation["model"]) == ("generation", "aborted", "model")


async def generate_row(scripted, request_id):
    generator = Generator(scripted.settings, scripted.language, scripted.router)
    with contextlib.ExitStack() as cleanup:
        context = RequestContext(request_id, cleanup, Caller("red"), in_batch=True)
        await generator.reply(Job([[5, 6]], "prompt"), Parameters(), context).whole()


@pytest.mark.parametrize(
    ("error", "expected"), [(SHUTTING_DOWN, ("info", "aborted")), ("No group came back.", ("warning", "failed"))]
)
def test_a_row_that_a_drain_leaves_to_the_next_server_is_no_failure(scripted, lines, error, expected):
    scripted.say(RuntimeError(error))
    with pytest.raises(ApiError, match=error):
        asyncio.run(generate_row(scripted, lines.id))
    [line] = lines.wait()
    assert (line["level"], line["outcome"]) == expected


def test_generation_with_no_request_has_a_line_with_its_keys_name(scripted, lines):
    asyncio.run(generate_row(scripted, lines.id))
    [line] = lines.wait()
    assert (line["event"], line["key"], line["outcome"], line["prompt_tokens"]) == ("generation", "red", "finished", 2)


def test_probes_and_scrapes_are_at_debug_until_they_fail_and_health_fails_while_draining(scripted, lines, monkeypatch):
    for path in ("/health", "/v1/", "/metrics"):
        lines.send(scripted, "GET", path)
    monkeypatch.setattr(scripted.router, "news", type(scripted.router.news)([], draining=True))
    for path in ("/health", "/v1/"):
        lines.send(scripted, "HEAD", path)
    assert [(line["level"], line["status"]) for line in lines.wait(5)] == [("debug", 200)] * 3 + [("warning", 503)] * 2


def test_a_clients_id_is_cut_short_and_cannot_forge_a_line_or_move_a_terminal(scripted, lines):
    async def ignore(message):
        pass

    headers = [(b"x-request-id", f'{lines.id}\n\x1b[2J\x9b"{"a" * 9000}'.encode("latin-1"))]
    scope = {"type": "http", "method": "GET", "path": "/v1/models", "query_string": b"", "headers": headers}
    asyncio.run(Api(scripted.settings)(scope, None, ignore))
    for [line] in (lines.formatted("text"), lines.formatted("json")):
        assert line.isprintable() and line.isascii() and len(line) < 1000
