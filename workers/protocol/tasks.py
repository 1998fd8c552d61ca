"""Asyncio helpers for the tasks at either end of a connection."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextvars import Context
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Deadline:
    """A timeout for a wait that recurs with every token. Moving it costs far less than a new timer would."""

    def __init__(self, expire: Callable[[], None]) -> None:
        self.expire = expire
        self.when = math.inf
        self.timer: asyncio.TimerHandle | None = None
        self.timer_at = math.inf

    def set(self, seconds: float | None) -> None:
        """Calls `expire` after that long, unless this is called again first. None stands for never."""
        if seconds is None:
            self.when = math.inf
            return
        self.when = asyncio.get_running_loop().time() + seconds
        if self.when < self.timer_at:
            self._start_timer()

    def _start_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer_at = self.when
        self.timer = asyncio.get_running_loop().call_at(self.when, self._check, context=Context())

    def _check(self) -> None:
        is_due = self.when <= self.timer_at
        self.timer, self.timer_at = None, math.inf
        if is_due:
            self.expire()
        elif self.when < math.inf:
            self._start_timer()


class Mailbox(Generic[T]):
    """A queue whose one reader takes everything at once, so that steps merge when it is behind."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self.woken = asyncio.Event()
        self.deadline = Deadline(self.woken.set)

    def put(self, items: Iterable[T] = ()) -> None:
        """Add items and wake the reader. With no items, this only wakes it."""
        self.items += items
        self.woken.set()

    async def take(self, timeout: float | None = None) -> list[T]:
        """Take all items, or return an empty list if none came within `timeout` seconds."""
        if not self.woken.is_set():
            self.deadline.set(timeout)
            try:
                await self.woken.wait()
            finally:
                self.deadline.set(None)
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
