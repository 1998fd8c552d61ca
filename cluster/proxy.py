"""A stream's bytes go from its ingress to Serve's proxy over a socket of their own.

Serve would make each chunk a Ray object: over a millisecond of work, and no bound on what a slow client leaves unread.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.workers.line import OFFER_SECONDS, Address, Line, dial, offer

ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}
RELAY = "latentserve.relay"  # In a request's scope, it says that the proxy can; in a response's start, where to.
MAX_BACKLOG_BYTES = 8 << 20
TOO_SLOW = (
    b'data: {"error":{"message":"The client has fallen over 8 MiB behind.","type":"invalid_request_error",'
    b'"param":null,"code":"slow_reader"}}\n\n'
)


async def pour(events: AsyncIterator[str], host: str, start: Message, send: Send) -> None:
    """The ingress's half."""
    dialled, ended = asyncio.Future[Line](), asyncio.Event()

    async def hold(line: Line) -> None:
        if not dialled.cancelled():
            dialled.set_result(line)
            await ended.wait()

    try:
        await send({**start, RELAY: await offer(host, hold)})
        async for text in events:
            writer = (dialled.result() if dialled.done() else await asyncio.wait_for(dialled, OFFER_SECONDS)).writer
            behind = writer.transport.get_write_buffer_size() > MAX_BACKLOG_BYTES
            writer.write(TOO_SLOW if behind else text.encode())
            if behind or writer.is_closing():
                break
    finally:
        ended.set()
    await send({"type": "http.response.body"})


def middleware() -> list[Middleware]:
    return [Middleware(Relay)]


class Relay:
    """The proxy's half."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        copying: asyncio.Task[None] | None = None

        async def pass_on(message: Message) -> None:
            nonlocal copying
            if copying:
                await copying
            address = message.pop(RELAY, None)
            await send(message)
            if address:
                copying = asyncio.create_task(copy(address, send))

        try:
            await self.app({**scope, RELAY: True}, receive, pass_on)
        finally:
            if copying:
                copying.cancel()


async def copy(address: Address, send: Send) -> None:
    with contextlib.suppress(OSError):  # Serve hears of a dead ingress too, and ends the response.
        async with dial(address, OFFER_SECONDS) as line:
            while data := await line.reader.read(1 << 16):
                await send({"type": "http.response.body", "body": data, "more_body": True})
