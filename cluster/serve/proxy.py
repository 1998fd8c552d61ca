"""The half of the relay that runs in Serve's proxy. relay.py says what it is for."""

import asyncio
import itertools

import ray
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.draining import FailWhileDraining
from latentserve.cluster.serve.health import RecentHealth
from latentserve.cluster.serve.settings import APP_NAME
from latentserve.cluster.serve.upgrades import DecliningProtocol
from latentserve.workers.protocol.connection import Connection, Listener
from latentserve.workers.protocol.messages import HEARTBEAT, VERSION, Address, Piece, Receipt, RelayTarget
from latentserve.workers.protocol.tasks import Mailbox, forever, together

# In a request's scope, its RelayTarget; in a response's start, that the body comes that way.
# A proxy outlives an upgrade of the app, whose streams then go through Serve.
RELAY = f"latentserve.relay.{VERSION}"
RECEIPT_BYTES = 64 << 10  # Most streams end before they need a receipt.
SILENCE_SECONDS = 60


def middleware() -> list[Middleware]:
    ray_private.set_proxy_protocol(DecliningProtocol)
    return [  # Serve wraps each around those before it.
        Middleware(RecentHealth),
        Middleware(FailWhileDraining, ray_private.KeyValueStore(APP_NAME), APP_NAME),
        Middleware(RelayMiddleware, ray.util.get_node_ip_address()),
    ]


class RelayMiddleware:
    def __init__(self, app: ASGIApp, host: str) -> None:
        self.app = app
        self.host = host
        self.bodies: dict[int, Body] = {}
        self.numbers = itertools.count()
        self.address: asyncio.Task[Address] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.address = self.address or asyncio.create_task(Listener(self._serve).open(self.host))
        target = RelayTarget(await asyncio.shield(self.address), next(self.numbers))
        body = self.bodies[target.stream] = Body(target.stream, send)
        try:
            await self.app({**scope, RELAY: target}, receive, body.pass_on)
        finally:
            del self.bodies[target.stream]
            if body.copying:
                body.copying.cancel()

    async def _serve(self, connection: Connection) -> None:
        receipts: Mailbox[Receipt] = Mailbox()

        async def receive() -> None:
            for piece in await connection.receive(list[Piece], SILENCE_SECONDS):
                if body := self.bodies.get(piece.stream):
                    body.accept(piece, receipts)
                if piece.last or not body:
                    receipts.put([Receipt(piece.stream, piece.offset, last=True)])

        async def confirm() -> None:
            await connection.send(await receipts.take(HEARTBEAT))

        await together(forever(receive), forever(confirm))


class Body:
    """One response on its way to its client."""

    def __init__(self, number: int, send: Send) -> None:
        self.number = number
        self.send = send
        self.chunks: Mailbox[bytes] = Mailbox()
        self.received = 0  # Bytes, as are the next two.
        self.written = 0
        self.confirmed = 0
        self.complete = False
        self.receipts: Mailbox[Receipt] = Mailbox()  # Of the connection that brought the latest piece.
        self.copying: asyncio.Task[None] | None = None

    async def pass_on(self, message: Message) -> None:
        """For what comes through Serve. When this raises, the client's connection is dropped."""
        if self.copying:
            if not self.complete:  # The client must not take a part for the whole.
                raise ConnectionResetError("The stream's ingress is gone.")
            await self.copying
        relayed = message.pop(RELAY, False)
        await self.send(message)
        if relayed:
            self.copying = asyncio.create_task(self._copy())

    def accept(self, piece: Piece, receipts: Mailbox[Receipt]) -> None:
        if receipts is not self.receipts:
            self.receipts = receipts
            if self.written:  # The last receipt may have been lost with the last connection.
                self._confirm()
        if piece.offset == self.received:  # Any other has been sent twice.
            self.received += len(piece.data)
            self.complete |= piece.last
            self.chunks.put([piece.data])

    async def _copy(self) -> None:
        while not self.complete or self.written < self.received:
            for data in batches(await self.chunks.take()):
                await self.send({"type": "http.response.body", "body": data, "more_body": True})
                self.written += len(data)
                if self.written - self.confirmed >= RECEIPT_BYTES:
                    self._confirm()

    def _confirm(self) -> None:
        self.confirmed = self.written
        self.receipts.put([Receipt(self.number, self.written, last=False)])


def batches(chunks: list[bytes]) -> list[bytes]:
    """Small chunks go in one write. The server buffers any write whole, so large ones must wait for the client."""
    return [b"".join(chunks)] if sum(map(len, chunks)) <= RECEIPT_BYTES else chunks
