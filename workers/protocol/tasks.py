"""Asyncio helpers for the tasks at either end of a connection."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Mailbox(Generic[T]):
    """A queue whose one reader takes everything at once, so that steps merge when it is behind."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.woken = asyncio.Event()

    def put(self, items: Iterable[T] = ()) -> None:
        """Add items and wake the reader. With no items, this only wakes it."""
        self.items += items
        self.woken.set()

    async def take(self, timeout: float | None = None) -> list[T]:
        """Take all items, or return an empty list if none came within `timeout` seconds."""
        if not self.woken.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self.woken.wait()
        items, self.items = self.items, []
        self.woken.clear()
        return items


def spawn(work: Coroutine[Any, Any, T], running: set[asyncio.Task[Any]]) -> asyncio.Task[T]:
    """Starts a task, and keeps it in `running` until it ends."""
    task = asyncio.create_task(work)
    running.add(task)
    task.add_done_callback(running.discard)
    return task


async def forever(action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await action()


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run all the jobs until one raises, and then raise its exception.

    A TaskGroup would leave its caller marked as cancelled. In Python 3.11.2, the caller's next timeout then ends it.
    """
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in tasks:
        if task in done:
            task.result()
