"""The bytes of files, in numbered pieces: an upload's chunks, or a batch's results by their lines in its input."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa

from latentserve.cluster.store.tables import contents

READ_BYTES = 256 << 10
ERASED_BYTES = 4 << 20  # SQLite has one writer at a time, and streams wait for it.
MAX_PIECES = 1024  # The most pieces that are read or erased at once.
row = contents.c


class Piece(NamedTuple):
    id: str  # The file's ID.
    number: int  # Numbers may have gaps, and pieces may be added in any order.
    body: bytes


class Contents:
    """Reads and writes files' pieces. It does not check tenants, so look the file up first."""

    def __init__(self, connection: sa.Connection) -> None:
        self.execute = connection.execute

    def add(self, pieces: Iterable[Piece]) -> None:
        if rows := [piece._asdict() for piece in pieces]:
            self.execute(contents.insert(), rows)

    def read(self, name: str, start: int) -> list[Piece]:
        """Returns the next few pieces from number `start` on, or none at the end of the file."""
        span = self._span(name, start, READ_BYTES)
        return [Piece(*each) for each in self.execute(sa.select(contents).where(span).order_by(row.number))]

    def numbers(self, names: Iterable[str]) -> set[int]:
        return set(self.execute(sa.select(row.number).where(row.id.in_(list(names)))).scalars())

    def erase_some(self, name: str) -> bool:
        """Erases the file's first few pieces. Returns whether there were any."""
        return self.execute(contents.delete().where(self._span(name, 0, ERASED_BYTES))).rowcount > 0

    def _span(self, name: str, start: int, most_bytes: int) -> sa.ColumnElement[bool]:
        """Selects the pieces from `start` on that fit in `most_bytes`, and at least one."""
        rest = sa.and_(row.id == name, row.number >= start)
        query = sa.select(row.number, sa.func.length(row.body)).where(rest).order_by(row.number).limit(MAX_PIECES)
        sizes: dict[int, int] = dict(self.execute(query).all())
        totals = zip(sizes, itertools.accumulate(sizes.values()), strict=True)
        fitting = [number for number, total in totals if total <= most_bytes]
        return sa.and_(rest, row.number <= max(fitting, default=min(sizes, default=start)))
