"""The interface of a place that keeps pages beneath the ranks' own memory."""

from typing import Protocol

from torch import Tensor


class KvConnector(Protocol):
    """Stores pages as bytes, keyed by their hashes. A lost page is a cache miss, never an error."""

    def lookup(self, page_hash: bytes) -> bool:
        """Whether the page is probably here. It must not block, since the engine's thread asks."""

    def load(self, page_hash: bytes) -> Tensor | None: ...

    def save(self, page_hash: bytes, rows: Tensor) -> None:
        """Only one thread calls this and `mark_used`."""

    def mark_used(self, prefixes: list[list[bytes]]) -> list[bytes]:
        """Mark these pages as lately used, and return those that are gone and worth saving again."""
