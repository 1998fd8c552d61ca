"""The proxy's end of the relay: it sends each request to one of the ingress replicas that Serve says are running."""

import asyncio
import contextlib
import itertools
import random
import secrets
import time
from collections.abc import Callable, Iterator

import msgspec
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from latentserve.cluster.serve.ray_private import ServeProxy, ServeRoute
from latentserve.cluster.serve.relay.exchange import RECEIPT_BYTES, Exchange
from latentserve.cluster.serve.relay.frames import LISTED, Close, Frame, Hello, RequestHead, ResponseHead
from latentserve.workers.protocol.channel import Channel
from latentserve.workers.protocol.connection import Connection, ProtocolError, dial
from latentserve.workers.protocol.messages import HEARTBEAT, Address

UPLOAD_WINDOW_BYTES = 1 << 20
FIRST_DIAL_SECONDS = 2  # Requests wait this long for a new replica's connection, and then go through Serve.
STALLED_SECONDS = 2 * HEARTBEAT  # After this long without a word from a replica, others are preferred.
SILENCE_SECONDS = 15  # After this long without a word, the replica is dialled again.
DIAL_SECONDS = 10
GIVE_UP_SECONDS = 60  # The requests at a replica that cannot be reached for this long are cut.
RETRY_SECONDS = 0.1


class RelayClient:
    """Relays requests to an ingress. Other apps' requests, and ours while no ingress runs, go through Serve."""

    def __init__(self, serve: ServeProxy) -> None:
        self.serve = serve
        self.upstreams: dict[str, Upstream] = {}  # The key is the replica's ID.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self.serve.route_of(scope)
        upstream = await self._choose(route) if route else None
        if not (route and upstream):
            return await self.serve.app(scope, receive, send)
        scope["root_path"] += route.prefix.removesuffix("/")
        request = ProxiedRequest(next(upstream.numbers), upstream.channel.outbox)
        with self.serve.count(route, scope, lambda: request.status), upstream.carrying(request):
            await request.forward(scope, receive, send, self.serve.timeout_of(scope))

    async def _choose(self, route: ServeRoute) -> "Upstream | None":
        upstreams = [self.upstreams.get(replica) or self._add(route, replica) for replica in route.replicas()]
        if not any(upstream.session for upstream in upstreams):
            for upstream in upstreams:
                await upstream.tried.wait()
        usable = [upstream for upstream in upstreams if upstream.session]
        return min(usable, key=lambda each: (each.is_stalled, len(each.requests), random.random()), default=None)

    def _add(self, route: ServeRoute, replica: str) -> "Upstream":
        upstream = self.upstreams[replica] = Upstream(
            lambda: route.store.get(LISTED + replica), lambda: replica in route.replicas()
        )
        upstream.task.add_done_callback(lambda _: self.upstreams.pop(replica))
        return upstream


class Upstream:
    """The connection to one replica, for as long as Serve has it running or it has requests to finish."""

    def __init__(self, read_address: Callable[[], bytes | None], is_running: Callable[[], bool]) -> None:
        self.is_running = is_running
        self.session = ""  # The session's name, while the replica keeps one for this proxy.
        self.is_connected = False
        self.channel: Channel[Frame] = Channel(Frame, self._accept)
        self.requests: dict[int, ProxiedRequest] = {}
        self.numbers = itertools.count()
        self.tried = asyncio.Event()
        self.task = asyncio.create_task(self._keep_open(read_address))
        self.task.add_done_callback(lambda _: self._end_session())  # If the task fails, its requests must not hang.
        asyncio.get_running_loop().call_later(FIRST_DIAL_SECONDS, self.tried.set)

    @property
    def is_stalled(self) -> bool:
        return not self.is_connected or time.monotonic() - self.channel.heard_at > STALLED_SECONDS

    @contextlib.contextmanager
    def carrying(self, request: "ProxiedRequest") -> Iterator[None]:
        self.requests[request.number] = request
        try:
            yield
        finally:
            del self.requests[request.number]
            request.outbox.put([Close(request.number)])

    async def _keep_open(self, read_address: Callable[[], bytes | None]) -> None:
        listed = await asyncio.to_thread(read_address)
        while self.session or self.is_running():
            if listed:  # The replicas of another app, or of another version of ours, list no address.
                await self._dial(msgspec.msgpack.decode(listed, type=Address))
            self.tried.set()
            if self.is_connected:  # The connection has only just broken, so dial again at once.
                self.is_connected = False
            else:
                await asyncio.sleep(RETRY_SECONDS if self.session else HEARTBEAT)

    async def _dial(self, address: Address) -> None:
        try:
            async with dial(address, DIAL_SECONDS) as connection:
                await self._exchange(connection)
        except ProtocolError:  # The replica would send the same message again, ahead of every other.
            self._end_session()
        except OSError as error:
            is_dead = isinstance(error.__cause__, ConnectionRefusedError) or not self.is_running()
            if not self.is_connected and (is_dead or time.monotonic() - self.channel.heard_at > GIVE_UP_SECONDS):
                self._end_session()

    async def _exchange(self, connection: Connection) -> None:
        name = self.session or secrets.token_hex(8)
        await connection.send(Hello(name, self.channel.received if self.session else None))
        answer = await connection.receive(Hello, DIAL_SECONDS)
        if answer.received is None:
            return self._end_session()
        self.session = name
        self.is_connected = True
        self.tried.set()
        await self.channel.run(connection, answer.received, SILENCE_SECONDS)

    def _end_session(self) -> None:
        self.session = ""
        self.channel.clear()
        for request in self.requests.values():
            request.close()

    def _accept(self, frame: Frame) -> None:
        if request := self.requests.get(frame.number):
            request.accept(frame)


class ProxiedRequest(Exchange):
    status = 0  # This stays 0 until a response has begun.

    async def forward(self, scope: Scope, receive: Receive, send: Send, timeout: float | None) -> None:
        """Relays the request. If this raises, the server answers 500, or drops the connection mid-response."""
        fields = (scope[name] for name in RequestHead.__struct_fields__[1:])
        reading = asyncio.create_task(self._read_request(receive))
        self.outbox.put([RequestHead(self.number, *fields)])
        try:
            async with asyncio.timeout(timeout):
                is_whole = await self._write_response(send)
        except TimeoutError:
            if self.status:
                raise
            self.status = 408
            return await PlainTextResponse(f"The request timed out after {timeout:g} s.", 408)(scope, receive, send)
        finally:
            reading.cancel()
        has_left = reading.done()
        self.status = self.status or (499 if has_left else 500)
        if not (is_whole or has_left):  # The client must not take a part for the whole.
            raise ConnectionResetError("The request's ingress is gone.")

    async def _read_request(self, receive: Receive) -> None:
        """Forwards the body. Little is sent before the ingress reads it, as it may be queued or have a wrong key."""
        while (message := await receive())["type"] == "http.request":
            more = message.get("more_body", False)
            self.write(message.get("body", b""), more)
            if more:
                await self.drain(UPLOAD_WINDOW_BYTES if self.confirmed_bytes else RECEIPT_BYTES)
        self.close()

    async def _write_response(self, send: Send) -> bool:
        while frame := await self.read():
            if isinstance(frame, ResponseHead):
                self.status = frame.status
                await send({"type": "http.response.start", "status": frame.status, "headers": frame.headers})
                continue
            await send({"type": "http.response.body", "body": frame.data, "more_body": frame.more})
            if not frame.more:
                return True
        return False
