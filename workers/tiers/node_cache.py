"""One node's tiers: host memory over a disk. The disk has threads of its own, so a stuck one costs only its hits."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

from latentserve.workers.tiers.disk import DiskTier
from latentserve.workers.tiers.host import ENTRY_BYTES, HostTier
from latentserve.workers.tiers.store import Bytes, Found, Sealed, Tier

LOOKUP_SECONDS = 0.5  # How long a caller waits for the disk's index.
DISK_SECONDS = 2.0  # How long it waits for the disk's data.
BACKLOG_BYTES = 256 << 20  # Writes that wait for the disk. Any more are dropped.
READERS = 4
T = TypeVar("T")
log = logging.getLogger(__name__)


class DiskThreads:
    """Runs calls on a disk, and waits only so long for each."""

    def __init__(self, count: int) -> None:
        self.threads = ThreadPoolExecutor(count, "disk")
        self.backlog = 0  # The bytes of the calls that have not ended.
        self.overdue: Future[Any] | None = None
        self.lock = threading.Lock()

    def run(self, call: Callable[[], T], size: int, seconds: float) -> T | None:
        """Return None if the call is dropped, fails, or is still running after `seconds`."""
        with self.lock:
            if self.backlog and self.backlog + size > BACKLOG_BYTES:
                return None
            self.backlog += size
        future = self.threads.submit(self._run, call, size)
        if not seconds or self.is_stuck:
            return None
        if wait([future], seconds).done:
            return future.result()
        self.overdue = future
        return None

    @property
    def is_stuck(self) -> bool:
        return bool(self.overdue and not self.overdue.done())

    def _run(self, call: Callable[[], T], size: int) -> T | None:
        try:
            return call()
        except Exception:
            log.exception("A call on the disk tier failed.")
            return None
        finally:
            with self.lock:
                self.backlog -= size


class NodeCache:
    """A `PageStore` in this process. A `CacheServer` offers one to other processes."""

    def __init__(self, host: HostTier, disk: DiskTier | None = None) -> None:
        self.host = host
        self.disk = disk
        self.readers = DiskThreads(READERS)
        self.writer = DiskThreads(1)

    def contains(self, keys: list[bytes]) -> list[bool]:
        in_memory = self.host.contains(keys)
        absent = [key for key, is_there in zip(keys, in_memory, strict=True) if not is_there]
        on_disk = self._ask_disk(lambda disk: disk.contains(absent), absent, LOOKUP_SECONDS)
        return [is_there or key in on_disk for key, is_there in zip(keys, in_memory, strict=True)]

    def get(self, keys: list[bytes]) -> list[Found | None]:
        return [
            Found(memoryview(bytearray(hit[0].value)), hit[1]) if hit and hit[0].is_intact(key) else None
            for key, hit in zip(keys, self.read(keys), strict=True)
        ]

    def put(
        self, items: list[tuple[bytes, Bytes]], replicate: bool = False, returns: bool = False, transient: bool = False
    ) -> None:
        self.write([(key, Sealed.of(key, bytes(value))) for key, value in items], returns, transient)

    def discard(self, keys: list[bytes]) -> None:
        self.host.discard(keys)

    def read(self, keys: list[bytes]) -> list[tuple[Sealed, Tier] | None]:
        """What comes from the disk stays in memory for the next reader."""
        in_memory = self.host.get(keys)
        absent = [key for key, sealed in zip(keys, in_memory, strict=True) if not sealed]
        values = self._ask_disk(lambda disk: disk.get(absent), absent, DISK_SECONDS)
        on_disk = {key: Sealed.of(key, value) for key, value in values.items()}
        self.host.put(list(on_disk.items()))
        return [
            (sealed, "host") if sealed else (on_disk[key], "disk") if key in on_disk else None
            for key, sealed in zip(keys, in_memory, strict=True)
        ]

    def write(self, items: list[tuple[bytes, Sealed]], returns: bool, transient: bool) -> None:
        self.host.put(items, returns)
        if (disk := self.disk) and not transient:
            values = [(key, sealed.value) for key, sealed in items]
            seconds = 0 if self.host.size else DISK_SECONDS  # With no memory above it, the disk sets the writer's pace.
            self.writer.run(lambda: disk.put(values), sum(len(value) for _, value in values), seconds)

    def mark_used(self, prefixes: list[list[bytes]], returns: bool = False) -> list[bytes]:
        gone = list(dict.fromkeys(key for prefix in prefixes for key in self.host.mark_used(prefix, returns)))
        if disk := self.disk:
            size = len({key for prefix in prefixes for key in prefix}) * ENTRY_BYTES
            gone = self.writer.run(lambda: self._mark_on_disk(disk, prefixes), size, LOOKUP_SECONDS) or []
        return [key for key, is_there in zip(gone, self.host.contains(gone), strict=True) if not is_there]

    def _mark_on_disk(self, disk: DiskTier, prefixes: list[list[bytes]]) -> list[bytes]:
        """Also write what the disk has lost, or was too busy to take, if memory still has it."""
        gone = disk.mark_used(prefixes)
        held = [(key, self.host.entries.get(key)) for key in gone]
        if values := [(key, sealed.value) for key, sealed in held if sealed and sealed.is_intact(key)]:
            disk.put(values)
        return gone

    def _ask_disk(self, call: Callable[[DiskTier], list[Any]], keys: list[bytes], seconds: float) -> dict[bytes, Any]:
        """Return the disk's answer for each key that it has."""
        disk = self.disk
        if not (disk and keys) or self.readers.is_stuck:
            return {}
        answers = self.readers.run(lambda: call(disk), 0, seconds) or []
        return {key: answer for key, answer in zip(keys, answers, strict=False) if answer}
