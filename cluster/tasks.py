"""Loops that live and die together."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any


async def forever(action: Callable[[], Awaitable[None]]) -> None:
    while True:
        await action()


async def together(*jobs: Coroutine[Any, Any, None]) -> None:
    """Run all until one raises, and raise what it did."""
    try:
        async with asyncio.TaskGroup() as tasks:
            for job in jobs:
                tasks.create_task(job)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
