"""The ingress's end of the relay: it calls the app with each request that a proxy sends."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Scope

from latentserve.cluster.errors import ApiError
from latentserve.cluster.serve.relay.exchange import Exchange
from latentserve.cluster.serve.relay.frames import Body, Close, Frame, Hello, RequestHead, ResponseHead
from latentserve.workers.protocol.channel import Channel
from latentserve.workers.protocol.connection import Connection, Listener
from latentserve.workers.protocol.messages import Address

RELAY = "latentserve.relay"  # The key of a request's RelayedRequest in the ASGI scope.
MAX_BACKLOG_BYTES = 8 << 20
GRACE_SECONDS = 2  # One event can be larger than the backlog, and a quick client must get it.
SILENCE_SECONDS = 60
REDIAL_SECONDS = 5  # A proxy that has not dialled again by then is gone, and so are its clients.
TOO_SLOW = ApiError(f"The client has fallen over {MAX_BACKLOG_BYTES >> 20} MiB behind.", code="slow_reader")
Count = Callable[[Scope], AbstractContextManager[object]]
log = logging.getLogger(__name__)


class RelayServer:
    def __init__(self, app: ASGIApp, count: Count = contextlib.nullcontext) -> None:
        """A request stays inside `count` until the proxy has written all of its response."""
        self.app = app
        self.count = count
        self.listener = Listener(self._serve)
        self.sessions: dict[str, Session] = {}

    async def open(self, host: str) -> Address:
        return await self.listener.open(host)

    async def _serve(self, connection: Connection) -> None:
        hello = await connection.receive(Hello, SILENCE_SECONDS)
        if hello.received is None:
            self.sessions[hello.session] = Session(self.app, self.count)
        session = self.sessions.get(hello.session)
        if not session:
            return await connection.send(Hello(hello.session, None))
        with contextlib.suppress(OSError), contextlib.closing(connection):
            await session.serve(connection, hello)
        asyncio.get_running_loop().call_later(REDIAL_SECONDS, self._expire, hello.session, connection)

    def _expire(self, name: str, broken: Connection) -> None:
        if name in self.sessions and self.sessions[name].channel.connection is broken:
            self.sessions.pop(name).close()


class Session:
    """The requests of one proxy. They outlast a reset of its connection."""

    def __init__(self, app: ASGIApp, count: Count) -> None:
        self.app = app
        self.count = count
        self.channel: Channel[Frame] = Channel(Frame, self._accept)
        self.requests: dict[int, RelayedRequest] = {}

    async def serve(self, connection: Connection, hello: Hello) -> None:
        async with self.channel.switching_to(connection):
            await connection.send(Hello(hello.session, self.channel.received))
            await self.channel.run(connection, hello.received or 0, SILENCE_SECONDS)

    def close(self) -> None:
        for request in self.requests.values():
            request.close()

    def _accept(self, frame: Frame) -> None:
        if isinstance(frame, RequestHead):
            request = self.requests[frame.number] = RelayedRequest(frame.number, self.channel.outbox)
            request.handler = asyncio.create_task(self._handle(request, scope_of(frame, request)))
            request.handler.add_done_callback(lambda _: self.requests.pop(frame.number))
        elif frame.number in self.requests:
            self.requests[frame.number].accept(frame)

    async def _handle(self, request: "RelayedRequest", scope: Scope) -> None:
        try:
            with self.count(scope):
                await request.answer(self.app, scope)
        except Exception:
            log.exception("A request failed.")


class RelayedRequest(Exchange):
    """Gives the app ASGI's `receive` and `send`. As under Serve, the handler is cancelled when its client leaves."""

    handler: asyncio.Task[None] | None = None
    is_answered = False

    async def answer(self, app: ASGIApp, scope: Scope) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                await app(scope, self.receive, self.send)
        finally:
            if not (self.is_answered or self.closed):
                self.outbox.put([Close(self.number)])
        while await self.read():
            pass

    async def receive(self) -> Message:
        frame = await self.read()
        if isinstance(frame, Body):
            return {"type": "http.request", "body": frame.data, "more_body": frame.more}
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        """The last part of a body never waits, so that a client that is far behind can be told so."""
        if message["type"] == "http.response.start":
            return self.outbox.put([ResponseHead(self.number, message["status"], list(message.get("headers", ())))])
        more = message.get("more_body", False)
        if more:
            await self.drain(MAX_BACKLOG_BYTES)
        self.is_answered = not more
        self.write(message.get("body", b""), more)

    async def client_keeps_up(self) -> bool:
        return await self.drain(MAX_BACKLOG_BYTES, GRACE_SECONDS)

    def close(self) -> None:
        super().close()
        if self.handler and not self.is_answered:
            # The cancel is deferred, because a task that is cancelled before its first step would leave no log line.
            asyncio.get_running_loop().call_soon(self.handler.cancel)
        self.handler = None


def scope_of(head: RequestHead, request: RelayedRequest) -> Scope:
    return {
        "type": "http",
        "method": head.method,
        "scheme": head.scheme,
        "root_path": head.root_path,
        "path": head.path,
        "query_string": head.query_string,
        "headers": head.headers,
        RELAY: request,
    }
