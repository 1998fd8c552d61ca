"""Reads a stored file back, in chunks."""

import functools
from collections.abc import AsyncIterator

from latentserve.cluster.store.contents import Piece
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.records import Records


async def read_file(store: TenantStore, name: str) -> AsyncIterator[bytes]:
    """Yields the file's bytes. The caller must have checked that the file belongs to this tenant."""
    start = 0
    while pieces := await store.read(functools.partial(pieces_from, name, start)):
        yield b"".join(piece.body for piece in pieces)
        start = pieces[-1].number + 1


def pieces_from(name: str, start: int, records: Records) -> list[Piece]:
    return records.contents.read(name, start)
