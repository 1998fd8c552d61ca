"""Times work in a device's queue, without waiting for it."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch


class HostEvent:
    """What `torch.cuda.Event` is to a GPU, for a device whose work is done when its call returns."""

    def __init__(self) -> None:
        self.seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "HostEvent") -> float:
        return 1e3 * (end.seconds - self.seconds)


class DeviceTimer:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pending: deque[tuple[Any, Any, Callable[[float], None]]] = deque()

    def mark(self) -> Any:
        """Return an event at the end of the device's queue."""
        if self.device.type != "cuda":
            return HostEvent()
        return torch.cuda.current_stream(self.device).record_event(torch.cuda.Event(enable_timing=True))

    def stop(self, began: Any, record: Callable[[float], None]) -> None:
        """Have `record` called with the seconds since a mark: now or in a later call, once the device is past here."""
        self.pending.append((began, self.mark(), record))
        while self.pending and self.pending[0][1].query():
            began, ended, record = self.pending.popleft()
            record(began.elapsed_time(ended) / 1e3)

    @contextlib.contextmanager
    def measuring(self, record: Callable[[float], None]) -> Iterator[None]:
        began = self.mark()
        yield
        self.stop(began, record)
