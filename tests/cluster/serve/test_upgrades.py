"""uvicorn with our protocol, fed as a socket would feed it."""

import asyncio
from unittest import mock

import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import Response
from uvicorn.server import ServerState

from latentserve.cluster.serve.upgrades import DecliningProtocol

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"
SIZED = b"Content-Length: 5\r\n\r\nhello"
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n3\r\nllo\r\n0\r\n\r\n"


def post(*parts, version=b"1.1"):
    return b"POST /a?b=c HTTP/%s\r\nHost: here\r\n" % version + b"".join(parts)


def served(data, packet_bytes):
    """The query and the body of each request that reaches the app."""
    heard = []

    async def app(scope, receive, send):
        heard.append((scope["query_string"], await Request(scope, receive).body()))
        await Response()(scope, receive, send)

    async def feed():
        state = ServerState()
        protocol = DecliningProtocol(uvicorn.Config(app, log_config=None), state, {})
        protocol.connection_made(mock.Mock(get_extra_info=lambda name: None, is_closing=lambda: False))
        for start in range(0, len(data), packet_bytes):
            protocol.data_received(data[start : start + packet_bytes])
            await asyncio.sleep(0)
        while state.tasks:
            await asyncio.wait_for(asyncio.gather(*state.tasks), 10)
            await asyncio.sleep(0)

    asyncio.run(feed())
    return heard


@pytest.mark.parametrize("packet_bytes", [1, 7, 10_000])
@pytest.mark.parametrize(
    "requests",
    [
        [post(OFFER, SIZED), post(OFFER, CHUNKED), post(SIZED), post(OFFER, SIZED)],
        [post(b"Connection: close, upgrade\r\nUpgrade: TLS/1.2\r\n", SIZED)],
        [post(OFFER, SIZED, version=b"1.0")],
    ],
    ids=["kept alive", "closing", "1.0"],
)
def test_a_request_that_offers_an_upgrade_keeps_its_body_however_it_arrives(requests, packet_bytes):
    assert served(b"".join(requests), packet_bytes) == [(b"b=c", b"hello")] * len(requests)


def test_a_body_that_looks_like_a_request_is_not_served_as_one():
    inner = post(SIZED)
    assert served(post(OFFER, b"Content-Length: %d\r\n\r\n" % len(inner), inner), 10_000) == [(b"b=c", inner)]
