"""Runs in Serve's proxy, and bounds what a slow reader costs.

A replica cannot be told to wait, so what a client has not read would pile up in the object store, an object a step.
"""

import asyncio

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

ENVIRONMENT = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.middleware"}
MAX_BACKLOG_BYTES = 8 << 20
TOO_SLOW = (
    b'data: {"error":{"message":"The client has fallen over 8 MiB behind.","type":"invalid_request_error",'
    b'"param":null,"code":"slow_reader"}}\n\n'
)


def middleware() -> list[Middleware]:
    return [Middleware(BoundedStreams)]


class Backlog:
    """Takes an event stream as fast as it comes, and passes it on as fast as it is read."""

    def __init__(self, send: Send) -> None:
        self.downstream, self.streaming, self.ended = send, False, False
        self.bytes = bytearray()
        self.writer: asyncio.Task[None] | None = None
        self.overflowed: asyncio.Future[Message] = asyncio.Future()

    async def send(self, message: Message) -> None:
        if not self.streaming:
            self.streaming = any(value.startswith(b"text/event-stream") for _, value in message.get("headers", []))
            await self.downstream(message)
        elif not self.ended:
            overflow = len(self.bytes) > MAX_BACKLOG_BYTES
            self.bytes += TOO_SLOW if overflow else message.get("body", b"")
            self.ended = overflow or not message.get("more_body")
            if overflow:
                self.overflowed.set_result({"type": "http.disconnect"})  # Which makes Serve cancel the request.
            if not self.writer or self.writer.done():
                self.writer = asyncio.create_task(self._write())

    async def _write(self) -> None:
        more = True
        while more and (self.bytes or self.ended):
            body, self.bytes, more = bytes(self.bytes), bytearray(), not self.ended
            await self.downstream({"type": "http.response.body", "body": body, "more_body": more})


class BoundedStreams:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        backlog = Backlog(send)

        async def receive_or_overflow() -> Message:
            next_message = asyncio.ensure_future(receive())
            try:
                done, _ = await asyncio.wait([next_message, backlog.overflowed], return_when=asyncio.FIRST_COMPLETED)
                return done.pop().result()
            finally:
                next_message.cancel()

        await self.app(scope, receive_or_overflow, backlog.send)
        if backlog.writer:
            await backlog.writer
