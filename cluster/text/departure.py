"""Work in a thread cannot be cancelled, so it polls whether its client has disconnected."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar

from latentserve.cluster.errors import ApiError

# `asyncio.to_thread` copies this variable to the thread.
LEFT: ContextVar[threading.Event | None] = ContextVar("left", default=None)


@contextlib.contextmanager
def stopping_threads_on_failure() -> Iterator[None]:
    """If the block is cancelled or fails, `check_client` raises in the threads that it has started."""
    left = threading.Event()
    previous = LEFT.set(left)
    try:
        yield
    except BaseException:
        left.set()
        raise
    finally:
        LEFT.reset(previous)


def check_client() -> None:
    left = LEFT.get()
    if left and left.is_set():
        raise ApiError("The client has left.", status=499)
