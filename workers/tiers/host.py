"""Pages in host memory. Memory is taken as they come, and the least recently used ones make room."""

import threading
from collections import OrderedDict

from latentserve.workers.tiers.store import Sealed

ENTRY_BYTES = 700  # The Python objects that go with each value.


class HostTier:
    """Methods take a prefix from its start, and go through it backwards: its start, which the rest needs, goes last."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self.freed = 0  # The count of values that have been let go.
        self.entries: OrderedDict[bytes, Sealed] = OrderedDict()  # The next to be evicted is the first.
        self.second_chances: set[bytes] = set()
        self.lock = threading.Lock()

    def contains(self, keys: list[bytes]) -> list[bool]:
        return [key in self.entries for key in keys]

    def get(self, keys: list[bytes], returns: bool = False) -> list[Sealed | None]:
        """Return the values, and mark them as used. With `returns`, eviction passes each over once."""
        with self.lock:
            for key in reversed(keys):
                if key in self.entries:
                    self._mark_used(key, returns)
            return [self.entries.get(key) for key in keys]

    def put(self, items: list[tuple[bytes, Sealed]], returns: bool = False) -> None:
        """A value replaces the key's last one, which may be damaged."""
        with self.lock:
            for key, sealed in reversed(items):
                if cost(sealed) <= self.size:
                    keeps_chance = returns or key in self.second_chances
                    self._remove(key)
                    self.held += cost(sealed)
                    self.entries[key] = sealed
                    self._mark_used(key, keeps_chance)
            self._evict()

    def mark_used(self, prefix: list[bytes], returns: bool) -> list[bytes]:
        """Return the prefix's first keys, as many as can fit. Storing the rest again would only evict these."""
        held = next(filter(None, self.get(prefix, returns)), None)
        return prefix[: self.size // (cost(held) if held else ENTRY_BYTES)]

    def discard(self, keys: list[bytes]) -> None:
        with self.lock:
            for key in keys:
                self._remove(key)

    def resize(self, size: int) -> None:
        with self.lock:
            self.size = size
            self._evict()

    def _mark_used(self, key: bytes, returns: bool) -> None:
        self.entries.move_to_end(key)
        if returns:
            self.second_chances.add(key)

    def _evict(self) -> None:
        while self.held > self.size:
            key = next(iter(self.entries))
            if key in self.second_chances:
                self.second_chances.remove(key)
                self.entries.move_to_end(key)
            else:
                self._remove(key)

    def _remove(self, key: bytes) -> None:
        if sealed := self.entries.pop(key, None):
            self.second_chances.discard(key)
            self.held -= cost(sealed)
            self.freed += 1


def cost(sealed: Sealed) -> int:
    return len(sealed.value) + ENTRY_BYTES
