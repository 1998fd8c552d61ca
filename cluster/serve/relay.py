"""The streams' bytes go from an ingress to Serve's proxy over one connection of their own. This is the ingress's half.

Serve would make each chunk a Ray object: over a millisecond of work, and no bound on what a slow client leaves unread.

The ingress keeps a stream's bytes until the proxy confirms that it has written them. So it knows how far behind each
client is, and when the connection is reset, it dials again and sends what is unconfirmed.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable

from starlette.types import Message, Send

from latentserve.cluster.errors import ApiError
from latentserve.workers.protocol.connection import Connection, dial
from latentserve.workers.protocol.messages import HEARTBEAT, Address, Piece, Receipt, RelayTarget
from latentserve.workers.protocol.tasks import Mailbox, forever, together

MAX_BACKLOG_BYTES = 8 << 20
GRACE_SECONDS = 2  # One event can be larger than the backlog, and a quick client must get it.
SILENCE_SECONDS = 10  # After this long without a word from the proxy, the connection is dialled again.
GIVE_UP_SECONDS = 60  # A proxy that cannot be reached for this long is gone.
RETRY_SECONDS = 0.1
TOO_SLOW = ApiError(f"The client has fallen over {MAX_BACKLOG_BYTES >> 20} MiB behind.", code="slow_reader")


class Relay:
    """One for each ingress replica."""

    def __init__(self) -> None:
        self.channels: dict[Address, Channel] = {}

    async def stream(
        self, events: AsyncGenerator[str], too_slow: Callable[[], str], target: RelayTarget, start: Message, send: Send
    ) -> None:
        """Send a whole response: its start and its end through Serve, and its body past Serve.

        `too_slow` gives the last event for a client that does not keep up.
        """
        channel = self._channel(target.address)
        stream = channel.streams[target.stream] = Stream(target.stream, channel)
        try:
            await send(start)
            async with contextlib.aclosing(events):
                await stream.write_all(events, too_slow)
            await stream.ended.wait()
        finally:
            del channel.streams[target.stream]
        await send({"type": "http.response.body"})

    def _channel(self, address: Address) -> "Channel":
        if address not in self.channels:
            self.channels[address] = Channel(address)
            self.channels[address].task.add_done_callback(lambda _: self.channels.pop(address))
        return self.channels[address]


class Stream:
    def __init__(self, number: int, channel: "Channel") -> None:
        self.number = number
        self.channel = channel
        self.written = 0  # Bytes.
        self.unconfirmed: deque[Piece] = deque()
        self.caught_up = asyncio.Event()
        self.ended = asyncio.Event()  # The proxy has all of it, or is gone.

    @property
    def backlog(self) -> int:
        return self.written - self.unconfirmed[0].offset if self.unconfirmed else 0

    async def write_all(self, events: AsyncGenerator[str], too_slow: Callable[[], str]) -> None:
        async for text in events:
            if self.ended.is_set():
                return
            if not await self._keeps_up():
                self._write(too_slow().encode())
                break
            self._write(text.encode())
        self._write(b"", last=True)

    def confirm(self, receipt: Receipt) -> None:
        while self.unconfirmed and self.unconfirmed[0].offset < receipt.offset:
            self.unconfirmed.popleft()
        if self.backlog <= MAX_BACKLOG_BYTES:
            self.caught_up.set()
        if receipt.last:
            self.ended.set()

    def _write(self, data: bytes, last: bool = False) -> None:
        piece = Piece(self.number, self.written, data, last)
        self.written += len(data)
        self.unconfirmed.append(piece)
        self.channel.outbox.put([piece])

    async def _keeps_up(self) -> bool:
        if self.backlog <= MAX_BACKLOG_BYTES:
            return True
        self.caught_up.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.caught_up.wait(), GRACE_SECONDS)
        return self.caught_up.is_set()


class Channel:
    """The connection to one proxy, for as long as that proxy lives."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.streams: dict[int, Stream] = {}
        self.outbox: Mailbox[Piece] = Mailbox()
        self.heard = time.monotonic()
        self.task = asyncio.create_task(self._keep_open())

    async def _keep_open(self) -> None:
        while time.monotonic() - self.heard < GIVE_UP_SECONDS:
            with contextlib.suppress(OSError):
                async with dial(self.address, SILENCE_SECONDS) as connection:
                    await self._exchange(connection)
            await asyncio.sleep(RETRY_SECONDS)
        for stream in self.streams.values():
            stream.ended.set()

    async def _exchange(self, connection: Connection) -> None:
        async def send() -> None:
            await connection.send_batch(await self.outbox.take(HEARTBEAT), list)

        async def receive() -> None:
            receipts = await connection.receive(list[Receipt], SILENCE_SECONDS)
            self.heard = time.monotonic()
            for receipt in receipts:
                if stream := self.streams.get(receipt.stream):
                    stream.confirm(receipt)

        self.outbox = Mailbox()
        self.outbox.put(piece for stream in self.streams.values() for piece in stream.unconfirmed)
        await together(forever(send), forever(receive))
