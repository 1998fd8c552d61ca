"""One request and its response, at either end of the relay. Each end writes one body and reads the other."""

import asyncio
import contextlib
from collections import deque

from latentserve.cluster.serve.relay.frames import Body, Close, Frame, Receipt, ResponseHead
from latentserve.workers.protocol.tasks import Mailbox

RECEIPT_BYTES = 64 << 10  # Most bodies end before they need a receipt.
FRAME_BYTES = 1 << 20  # The proxy's server buffers any write whole, so a large one must wait for the client in parts.


class Exchange:
    def __init__(self, number: int, outbox: Mailbox[Frame]) -> None:
        self.number = number
        self.outbox = outbox
        self.closed = False  # Nothing more will arrive.
        self.unread: deque[ResponseHead | Body] = deque()
        self.arrival = asyncio.Event()
        self.read_bytes = 0
        self.reported_bytes = 0
        self.written_bytes = 0
        self.confirmed_bytes = 0
        self.confirmation = asyncio.Event()

    @property
    def backlog(self) -> int:
        """Bytes that the other end has yet to finish with."""
        return self.written_bytes - self.confirmed_bytes

    def accept(self, frame: Frame) -> None:
        if isinstance(frame, Receipt):
            self.confirmed_bytes = frame.offset
            self.confirmation.set()
        elif isinstance(frame, Close):
            self.close()
        elif isinstance(frame, Body | ResponseHead):
            self.unread.append(frame)
            self.arrival.set()

    def close(self) -> None:
        self.closed = True
        self.arrival.set()
        self.confirmation.set()

    def write(self, data: bytes, more: bool) -> None:
        self.written_bytes += len(data)
        for start in range(0, len(data) or 1, FRAME_BYTES):
            end = start + FRAME_BYTES
            self.outbox.put([Body(self.number, data[start:end], more or end < len(data))])

    async def drain(self, backlog: int, timeout: float | None = None) -> bool:
        """Wait until the other end is at most `backlog` bytes behind. False if the time runs out first."""
        if self.backlog > backlog:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    while self.backlog > backlog and not self.closed:
                        self.confirmation.clear()
                        await self.confirmation.wait()
        return self.backlog <= backlog or self.closed

    async def read(self) -> ResponseHead | Body | None:
        """Returns the next frame, or None once closed and drained. A call acknowledges what earlier calls returned."""
        if self.read_bytes - self.reported_bytes >= RECEIPT_BYTES:
            self.reported_bytes = self.read_bytes
            self.outbox.put([Receipt(self.number, self.read_bytes)])
        while not self.unread:
            if self.closed:
                return None
            self.arrival.clear()
            await self.arrival.wait()
        frame = self.unread.popleft()
        if isinstance(frame, Body):
            self._merge_into(frame)
            self.read_bytes += len(frame.data)
        return frame

    def _merge_into(self, body: Body) -> None:
        """Merges the chunks that follow into `body`, so that small chunks go to the client in one write."""
        while self.unread and len(body.data) < RECEIPT_BYTES:
            following = self.unread.popleft()
            assert isinstance(following, Body)
            body.data += following.data
            body.more = following.more
