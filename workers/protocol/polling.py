"""Repeats a call from another thread while a block runs. The command and the ranks report a start's progress so."""

import contextlib
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def polling(call: Callable[[], object], interval: float) -> Iterator[None]:
    """Make the call every `interval` seconds, for as long as the block runs and no longer."""
    done = threading.Event()

    def poll() -> None:
        while not done.wait(interval):
            call()

    thread = threading.Thread(target=poll, name="progress", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
