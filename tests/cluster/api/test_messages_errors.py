"""Refusals and failures on Anthropic's routes."""

import asyncio
import re
from unittest import mock

import anthropic
import httpx2
import pytest
from anthropic.types.shared import ErrorResponse
from messaging import ASKED, HI, WEATHER, client_of, sdk, streamed, user, whole
from relays import StandInProxy
from scripted import api_of

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.serve.relay import ingress as relay


@pytest.fixture
def small(scripted_with):
    return scripted_with(max_context=256, api_key="secret")


def error_of(response):
    body = ErrorResponse.model_validate(response.json())
    assert body.request_id == response.headers["request-id"]
    return body.error


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "Hi"}]}, "messages.0.role"),
        ({"messages": [user({"type": "text", "text": 7})]}, "messages.0.content.0"),
        ({"messages": [{"role": "user", "content": 7}]}, "messages.0.content"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"stop_sequences": [7]}, "stop_sequences.0"),
        ({"thinking": {"type": "sometimes"}}, "thinking"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "needs a name"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "clock"}}, "'clock'"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"n": 2}, "n is not supported"),
        ({"mcp_servers": [{"type": "url", "name": "s", "url": "https://mcp.example"}]}, "mcp_servers"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
        ({"context_management": {"edits": [{"type": "compact_20260112", "trigger": {"value": 2}}]}}, "compact_2026"),
        ({"context_management": {"edits": [{"type": "clear_everything"}]}}, "clear_everything"),
    ],
)
def test_a_bad_request_is_refused_by_its_cause(scripted, path, fields, cause):
    response = scripted.http.post(path, json=ASKED | fields)
    error = error_of(response)
    assert (response.status_code, error.type) == (400, "invalid_request_error") and cause in error.message


def test_errors_before_the_route_have_anthropics_shape_too(scripted):
    assert "Invalid JSON" in error_of(scripted.http.post("/v1/messages", content="{")).message
    assert error_of(scripted.http.post("/v1/messages/batches", json={})).type == "not_found_error"
    too_large = scripted.http.post("/v1/messages", content=b" " * ((32 << 20) + 1))
    assert (too_large.status_code, too_large.json()["error"]["type"]) == (413, "request_too_large")


def test_only_anthropics_routes_take_a_claude_for_the_served_model(scripted):
    for ask in (lambda: whole(scripted, model="gpt-5"), lambda: sdk(scripted).models.retrieve("gpt-5")):
        with pytest.raises(anthropic.NotFoundError, match="gpt-5") as caught:
            ask()
        assert error_of(caught.value.response).type == "not_found_error"
    assert scripted.http.post("/v1/chat/completions", json=ASKED).json()["error"]["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"x-api-key": "secret"}, 200),
        ({"Authorization": "Bearer secret"}, 200),
        ({"Authorization": "Bearer secret", "x-api-key": "another"}, 200),
        ({"Authorization": "Bearer another", "x-api-key": "secret"}, 200),
        ({"x-api-key": "sécret".encode()}, 401),
        ({"x-api-key": ""}, 401),
        ({}, 401),
    ],
)
def test_the_key_comes_in_either_header(small, headers, status):
    request = httpx2.Request("POST", f"{small.url}/v1/messages", json=ASKED, headers=headers)
    assert small.http.send(request).status_code == status


def test_a_wrong_key_is_an_authentication_error(small):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        client_of(small.url, "wrong").models.list()
    assert error_of(caught.value.response).type == "authentication_error"


def test_a_prompt_that_is_too_long_is_counted_and_refused_in_anthropics_words(small):
    messages = [{"role": "user", "content": "word " * 1100}]
    tokens = sdk(small).messages.count_tokens(model="model", messages=messages).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        streamed(small, messages=messages)
    assert error_of(caught.value.response).message == f"prompt is too long: {tokens} tokens > 256 maximum"


@pytest.mark.parametrize(
    ("status", "raised", "kind"),
    [(429, anthropic.RateLimitError, "rate_limit_error"), (503, anthropic.OverloadedError, "overloaded_error")],
)
def test_a_busy_server_says_when_to_try_again(scripted, monkeypatch, status, raised, kind):
    monkeypatch.setattr(scripted.router, "admit", mock.Mock(side_effect=ApiError("Busy.", status=status)))
    with pytest.raises(raised) as caught:
        whole(scripted)
    assert error_of(caught.value.response).type == kind and caught.value.response.headers["retry-after"] == "1"


def test_a_surprise_is_a_500_in_each_protocols_shape(scripted, monkeypatch):
    monkeypatch.setattr(scripted.router, "admit", mock.Mock(side_effect=KeyError("private")))
    closing = {"Connection": "close"}  # The server drops the connection after a failure.
    response = scripted.http.post("/v1/messages", json=ASKED, headers=closing)
    assert (response.status_code, error_of(response).type) == (500, "api_error") and "private" not in response.text
    response = scripted.http.post("/v1/chat/completions", json={"messages": HI}, headers=closing)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")


def test_a_failure_in_a_stream_is_its_last_event(scripted):
    scripted.say(RuntimeError("The group is lost."))
    with pytest.raises(anthropic.APIStatusError) as caught:
        streamed(scripted)
    error = ErrorResponse.model_validate(caught.value.body).error
    assert (error.type, error.message) == ("overloaded_error", "The group is lost.")


@pytest.mark.parametrize(
    ("path", "last"),
    [
        ("/v1/messages", r'event: error\ndata: \{"type":"error","error":\{"type":"invalid_request_error",.*behind'),
        ("/v1/chat/completions", r'data: \{"error":\{"message":.*behind.*"code":"slow_reader"'),
    ],
)
def test_a_slow_reader_is_told_so_in_its_own_protocol(scripted, monkeypatch, path, last):
    monkeypatch.setattr(relay, "MAX_BACKLOG_BYTES", 1)
    monkeypatch.setattr(relay, "GRACE_SECONDS", 0)
    scripted.say("word " * 100)

    async def read():
        api = api_of(Generator(scripted.settings, scripted.language, scripted.router))
        proxy = await StandInProxy.in_front_of(api)
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(proxy.client)) as client:
            return await client.post(f"http://127.0.0.1{path}", json={"messages": HI, "stream": True})

    assert re.match(last, asyncio.run(read()).text.split("\n\n")[-2])
