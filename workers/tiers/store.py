"""What rank 0 sees of the tiers, and the checksum that goes with each value."""

import zlib
from typing import Literal, NamedTuple, Protocol

import numpy as np

KEY_BYTES = 20
BLOCK_WORDS = 512
Bytes = bytes | bytearray | memoryview
Tier = Literal["host", "disk", "remote"]


class Found(NamedTuple):
    value: memoryview  # It is writable, and the caller's to keep.
    tier: Tier


class PageStore(Protocol):
    """Any thread may call these but the engine's, since they block for up to a few seconds. A failure is a miss."""

    def contains(self, keys: list[bytes]) -> list[bool]: ...

    def get(self, keys: list[bytes]) -> list[Found | None]: ...

    def put(
        self, items: list[tuple[bytes, Bytes]], replicate: bool = False, returns: bool = False, transient: bool = False
    ) -> None:
        """Store pages of a prefix, given from its start. The values' memory may be reused afterwards.

        With `replicate`, a second node gets them too. `returns` says that their conversation is likely to go on.
        What is `transient` never goes to a disk.
        """

    def discard(self, keys: list[bytes]) -> None:
        """Free transient values, and their second copies."""

    def mark_used(self, prefixes: list[list[bytes]], returns: bool = False) -> list[bytes]:
        """Mark these pages as lately used, and return those that are gone and worth storing again."""


class Sealed(NamedTuple):
    """A value with its checksum. The writer computes that and the reader checks it, so it covers all between them."""

    value: Bytes
    checksum: int

    @classmethod
    def of(cls, key: bytes, value: Bytes) -> "Sealed":
        """A CRC of the value itself would take longer than its transfer, so the CRC covers the sums of its blocks."""
        view = memoryview(value).cast("B")
        words = np.frombuffer(view, np.uint64, len(view) // 8)
        sums = np.add.reduceat(words, np.arange(0, len(words), BLOCK_WORDS))
        return cls(view, zlib.crc32(key + sums.tobytes() + view[words.nbytes :]))

    def is_intact(self, key: bytes) -> bool:
        return Sealed.of(key, self.value).checksum == self.checksum
