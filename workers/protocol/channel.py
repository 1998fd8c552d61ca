"""Delivers items in both directions, each once and in order, over one connection after another.

Each end keeps what it has sent until the other confirms it, so a reset loses nothing.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, TypeVar

from latentserve.workers.protocol.connection import Connection
from latentserve.workers.protocol.messages import HEARTBEAT
from latentserve.workers.protocol.tasks import Mailbox, forever, together

ITEMS_PER_MESSAGE = 256  # A message must arrive whole within the silence that its reader allows.
T = TypeVar("T")


class Channel(Generic[T]):
    """One end of a channel. On each new connection, the two ends first tell each other their `received`."""

    def __init__(self, kind: Any, accept: Callable[[Any], None], pack: Callable[[list[T]], list] = list) -> None:
        """`pack` turns a message's items into the values that are sent. `accept` gets each value, of type `kind`."""
        self.message_type: Any = tuple[int, int, list[kind]]  # Items confirmed, items in this message, and its values.
        self.accept = accept
        self.pack = pack
        self.connection: Connection | None = None  # The latest one that the other end has dialled.
        self.in_use = asyncio.Lock()
        self.heard_at = time.monotonic()
        self.clear()

    def clear(self) -> None:
        """Forgets everything that was sent and received. The other end must do the same."""
        self.outbox: Mailbox[T] = Mailbox()
        self.unconfirmed: deque[T] = deque()
        self.confirmed = 0
        self.received = 0

    @contextlib.asynccontextmanager
    async def switching_to(self, connection: Connection) -> AsyncIterator[None]:
        """Replace the listening end's connection. That end may not have noticed that the previous one is broken."""
        if self.connection:
            self.connection.close()
        self.connection = connection
        async with self.in_use:
            yield

    async def run(self, connection: Connection, peer_received: int, silence_seconds: float | None) -> None:
        """Exchange items over a connection. Raise OSError when it breaks or falls silent."""

        async def send() -> None:
            items = await self.next_items(connection)
            self.unconfirmed += items
            for start in range(0, len(items) or 1, ITEMS_PER_MESSAGE):
                await connection.send_batch(items[start : start + ITEMS_PER_MESSAGE], self.message)

        async def receive() -> None:
            confirmed, count, values = await connection.receive(self.message_type, silence_seconds)
            self.heard_at = time.monotonic()
            self._confirm(confirmed)
            self.received += count
            for value in values:
                self.accept(value)

        self._confirm(peer_received)
        self.outbox.items[:0] = self.unconfirmed
        self.unconfirmed.clear()
        self.outbox.put()
        await together(forever(send), forever(receive))

    async def next_items(self, connection: Connection) -> list[T]:
        return await self.outbox.take(HEARTBEAT)  # A firewall may forget an idle connection.

    def message(self, items: list[T]) -> tuple[int, int, list]:
        return self.received, len(items), self.pack(items)

    def _confirm(self, received: int) -> None:
        while self.confirmed < received:
            self.unconfirmed.popleft()
            self.confirmed += 1
