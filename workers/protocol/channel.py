"""Items in both directions, each delivered once and in order, over one connection after another."""

import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from latentserve.workers.protocol.connection import Connection
from latentserve.workers.protocol.messages import HEARTBEAT
from latentserve.workers.protocol.outbox import Outbox
from latentserve.workers.protocol.tasks import forever, together

ITEMS_PER_MESSAGE = 256  # A message must arrive whole within the silence that its reader allows.
T = TypeVar("T")


class Channel(Generic[T]):
    """One end. On each new connection, the two ends first tell each other their `received`."""

    def __init__(self, kind: Any, accept: Callable[[T], None]) -> None:
        self.message_type: Any = tuple[int, list[kind]]
        self.accept = accept
        self.outbox: Outbox[T] = Outbox()
        self.received = 0  # Items, since the first.
        self.heard_at = time.monotonic()

    async def run(self, connection: Connection, peer_received: int, silence_seconds: float) -> None:
        """Raises OSError when the connection breaks or falls silent."""

        async def send() -> None:
            items = await self.outbox.take(HEARTBEAT)
            for start in range(0, len(items) or 1, ITEMS_PER_MESSAGE):
                await connection.send_batch(
                    items[start : start + ITEMS_PER_MESSAGE], lambda part: (self.received, part)
                )

        async def receive() -> None:
            confirmed, items = await connection.receive(self.message_type, silence_seconds)
            self.heard_at = time.monotonic()
            self.outbox.confirm(confirmed)
            self.received += len(items)
            for item in items:
                self.accept(item)

        self.outbox.rewind(peer_received)
        await together(forever(send), forever(receive))
