"""Items in both directions, each delivered once and in order, over one connection after another."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from latentserve.workers.protocol.connection import Connection
from latentserve.workers.protocol.messages import HEARTBEAT
from latentserve.workers.protocol.outbox import Outbox
from latentserve.workers.protocol.tasks import forever, together

T = TypeVar("T")


class Channel(Generic[T]):
    """One end. On each new connection, the two ends first tell each other their `received`."""

    def __init__(self, kind: Any, accept: Callable[[T], None]) -> None:
        self.message_type: Any = tuple[int, list[kind]]
        self.accept = accept
        self.outbox: Outbox[T] = Outbox()
        self.received = 0  # Items, since the first.

    async def run(self, connection: Connection, peer_received: int, silence_seconds: float) -> None:
        """Raises OSError when the connection breaks or falls silent."""

        async def send() -> None:
            await connection.send_batch(await self.outbox.take(HEARTBEAT), lambda items: (self.received, items))

        async def receive() -> None:
            confirmed, items = await connection.receive(self.message_type, silence_seconds)
            self.outbox.confirm(confirmed)
            self.received += len(items)
            for item in items:
                self.accept(item)

        self.outbox.rewind(peer_received)
        await together(forever(send), forever(receive))
