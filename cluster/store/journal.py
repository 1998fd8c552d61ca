"""Numbered entries that a run or a response adds to and never changes: its checkpoints, or its events."""

from collections.abc import Iterable
from typing import NamedTuple

import sqlalchemy as sa


class Entry(NamedTuple):
    id: str  # The ID of the run or the response.
    number: int  # Entries are numbered from 0, with no gaps.
    body: str


class Journal:
    def __init__(self, connection: sa.Connection, table: sa.Table) -> None:
        self.execute = connection.execute
        self.table = table
        self.row = table.c
        self.has_erased = False

    def add(self, entries: Iterable[Entry]) -> None:
        if rows := [entry._asdict() for entry in entries]:
            self.execute(self.table.insert(), rows)

    def read(self, name: str, start: int = 0, limit: int | None = None) -> list[str]:
        query = sa.select(self.row.body).where(self.row.id == name, self.row.number >= start)
        return list(self.execute(query.order_by(self.row.number).limit(limit)).scalars())

    def length(self, name: str) -> int:
        last = self.execute(sa.select(sa.func.max(self.row.number)).where(self.row.id == name)).scalar()
        return 0 if last is None else last + 1

    def erase(self, name: str) -> None:
        self.execute(self.table.delete().where(self.row.id == name))
        self.has_erased = True
