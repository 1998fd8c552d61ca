"""A channel to which another thread writes by itself, while the event loop has nothing to send.

Waking the loop costs the engine's thread two handovers of the GIL, and the token's way to its client then overlaps the
next step's kernels. Written at once, the token travels while the engine plans that step and the other cores are idle.
"""

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from latentserve.workers.protocol.channel import ITEMS_PER_MESSAGE, Channel
from latentserve.workers.protocol.connection import Connection, ProtocolError, encode, framed

T = TypeVar("T")


class ThreadChannel(Channel[T]):
    def __init__(self, kind: Any, accept: Callable[[Any], None], pack: Callable[[list[T]], list] = list) -> None:
        super().__init__(kind, accept, pack)
        self.lock = threading.Lock()
        self.lent: int | None = None  # The socket's descriptor, while the thread may write to it.
        self.unwritten = b""  # The end of a message that the socket had no room for.
        self.deferred: deque[list[T]] = deque()  # Items on their way from the thread to the outbox.

    def put_from_thread(self, loop: asyncio.AbstractEventLoop, items: list[T]) -> None:
        """Sends the items. It never waits for the other end, and only one thread may call it."""
        with self.lock:
            left = items if self.lent is None or self.deferred else self._write(self.lent, items)
        if left is not None:
            self.deferred.append(left)
            loop.call_soon_threadsafe(self._put_deferred)

    async def next_items(self, connection: Connection) -> list[T]:
        """Lends the socket for as long as the outbox stays empty."""
        if self.outbox.items or not connection.is_flushed:
            return await super().next_items(connection)
        descriptor = self.lent = connection.duplicate_socket()  # The loop may close its own at any time.
        try:
            items = await super().next_items(connection)
        finally:
            self._take_back()
            os.close(descriptor)
            unwritten, self.unwritten = self.unwritten, b""
        with contextlib.suppress(OSError):  # The caller finds the connection closed once it has noted these items.
            connection.write(unwritten)
        return items

    def _write(self, descriptor: int, items: list[T]) -> list[T] | None:
        """Returns None if all is written, and otherwise the items that are left for the loop."""
        if len(items) > ITEMS_PER_MESSAGE:
            return items
        try:
            data = framed(encode(self.message(items)))
        except ProtocolError:
            return items
        self.unconfirmed += items
        written = 0
        with contextlib.suppress(OSError):  # The socket is full, or the loop will find that it is broken.
            written = os.write(descriptor, data)
        if written == len(data):
            return None
        self.unwritten = data[written:]
        return []

    def _put_deferred(self) -> None:
        self._take_back()
        self.outbox.put(self.deferred[0])
        self.deferred.popleft()  # This comes last, or the thread's next items could overtake these.

    def _take_back(self) -> None:
        with self.lock:
            self.lent = None
